"""What flex attention's block mask skips, as the sliding window that leaves a kernel as many blocks to visit."""

from collections.abc import Callable
from math import sqrt
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from runcast.sources.tracing.recorder.dispatch_mode import Recorder
from runcast.sources.tracing.recorder.storages import on_meta
from runcast.sources.tracing.weightless.meta_execution import shadow_view
from runcast.sources.workloads.tensors import map_arguments

_SAMPLED_BLOCKS = 64
_USUAL_BLOCK = 128


class Reach(NamedTuple):
    causal: bool
    window: int  # 0: no window


class _OnValues(TorchDispatchMode):
    """A mask may look up tensors, such as each token's document."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._storages = recorder.storages

    def _values(self, tensor: torch.Tensor) -> torch.Tensor:
        if not on_meta(tensor):
            return tensor.cpu()
        block = self._storages.find(tensor)
        if block.shadow_values is None or block.guessed:
            raise LookupError("its values are not known")
        return shadow_view(block.shadow_values, tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_arguments(self._values, (args, kwargs or {}))
        return func(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))


def reach_of(recorder: Recorder, block_mask: tuple[Any, ...], queries: int, keys: int) -> Reach | None:
    """`block_mask` is as flex attention's operator gets it. None if what it skips cannot be told."""
    partial_blocks, full_blocks, (key_block, mask) = block_mask[2], block_mask[4], block_mask[-2:]
    if key_block >= keys:  # as where no mask is given
        return Reach(causal=False, window=0)
    with _disable_current_modes(), _OnValues(recorder):
        try:
            blocks = partial_blocks if full_blocks is None else partial_blocks + full_blocks
            visited = float(blocks.float().mean()) * key_block
        except LookupError:  # the mask was too large to work out
            visited = _sampled(mask, queries, keys)
    if visited is None:
        return None
    # A row of blocks reaches half a block past the window, on either side.
    seen = max(visited - key_block, 1)
    if queries == keys and seen < keys / 2:
        window = keys - sqrt(keys**2 - 2 * keys * seen)
        return Reach(causal=True, window=0 if seen >= keys / 2 - key_block else _rounded(window))
    return Reach(causal=False, window=0 if visited >= keys else _rounded(seen))


def _rounded(window: float) -> int:
    return max(1, round(window / 32)) * 32


def _sampled(mask: Callable[..., torch.Tensor], queries: int, keys: int) -> float | None:
    """The keys in the blocks that a query visits, on average. A block counts if the mask keeps one of its corners."""

    def ends(blocks: torch.Tensor, tokens: int) -> torch.Tensor:
        return torch.stack([blocks * _USUAL_BLOCK, (blocks + 1) * _USUAL_BLOCK - 1], 1).clamp(max=tokens - 1).flatten()

    query_blocks, key_blocks = -(-queries // _USUAL_BLOCK), -(-keys // _USUAL_BLOCK)
    rows = torch.linspace(0, query_blocks - 1, min(query_blocks, _SAMPLED_BLOCKS), device="cpu").round().long()
    query, key = ends(rows, queries), ends(torch.arange(key_blocks, device="cpu"), keys)
    zero = query.new_zeros(())
    try:
        kept = mask(zero, zero, query[:, None], key[None]).expand(len(query), len(key))
    except Exception:  # it was written for one position at a time, and may fail in any way
        return None
    return float(kept.reshape(len(rows), 2, key_blocks, 2).any(3).any(1).sum(1).float().mean()) * _USUAL_BLOCK
