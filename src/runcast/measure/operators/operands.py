"""Real tensors for a trace's operands, in the cache or out of it.

A loop over one weight keeps it in the cache, where a real model has to fetch each weight from memory. Operands that
should be cold are therefore cut from a pool larger than the last-level cache, each call from the next part of it.
"""

from math import prod

import torch

from runcast.hardware.host import describe_host
from runcast.trace.trace import Tensor

TORCH_DTYPES = {
    **{f"fp{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"{kind}{bits}": getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn, "bool": torch.bool},
    **{f"complex{bits}": getattr(torch, f"complex{bits}") for bits in (32, 64, 128)},
}
_ASSUMED_CACHE_BYTES = 32 * 2**20
_ALIGNMENT = 64
_WRITTEN_PIECES = 8  # an optimizer writes four operands, which must not overlap when the pool wraps round


def eviction_bytes(device: torch.device) -> int:
    """How much must pass through the device's caches for nothing earlier to be left in them."""
    if device.type == "cuda":
        cache = torch.cuda.get_device_properties(device).L2_cache_size
    else:
        cache = max(describe_host().cpu.cache_bytes.values(), default=_ASSUMED_CACHE_BYTES)
    return min(max(4 * cache, 2**26), 2**30)


class Operands:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool_bytes = eviction_bytes(device)
        # Positive, so that roots and logarithms stay on their fast paths.
        self._values = torch.empty(2**18 + 3, device=device).uniform_(0.05, 1)
        self._pools: dict[tuple[torch.dtype, bool], torch.Tensor] = {}
        self._cursors: dict[tuple[torch.dtype, bool], int] = {}
        self._written: list[torch.Tensor] = []

    def make(self, tensor: Tensor, *, cold: bool = False, written: bool = False) -> torch.Tensor:
        """Integers are zero, which is a valid index into anything, and flags are true."""
        dtype = TORCH_DTYPES[tensor.dtype]
        stored = [1 if axis in tensor.broadcast_axes else size for axis, size in enumerate(tensor.shape)]
        count = prod(stored)
        if not (dtype.is_floating_point or dtype.is_complex):
            flat = torch.full((count,), dtype == torch.bool, dtype=dtype, device=self.device)
        elif cold and count * dtype.itemsize <= self.pool_bytes // (_WRITTEN_PIECES if written else 2):
            flat = self._cut(dtype, count, written)
        else:
            flat = self._filled(dtype, count)
        order = _memory_order(tensor.layout, len(stored))
        in_memory = flat.view([stored[axis] for axis in order])
        return in_memory.permute([order.index(axis) for axis in range(len(order))]).expand(tensor.shape)

    def restore(self) -> None:
        """Undo in-place updates, which could drift to zero or infinity."""
        while self._written:
            self._written.pop().fill_(0.5)

    def _filled(self, dtype: torch.dtype, count: int) -> torch.Tensor:
        flat, size = torch.empty(count, dtype=dtype, device=self.device), len(self._values)
        whole = count - count % size
        flat[:whole].view(-1, size).copy_(self._values)
        flat[whole:].copy_(self._values[: count - whole])
        return flat

    def _cut(self, dtype: torch.dtype, count: int, written: bool) -> torch.Tensor:
        key = dtype, written
        if key not in self._pools:
            self._pools[key], self._cursors[key] = self._filled(dtype, self.pool_bytes // dtype.itemsize), 0
        start = self._cursors[key] if self._cursors[key] + count <= len(self._pools[key]) else 0
        self._cursors[key] = start + count + -count % _ALIGNMENT
        # `.data` parts the piece from the pool's version counter, so that writing one piece spoils no other's graph.
        piece = self._pools[key][start : start + count].data
        if written:
            self._written.append(piece)
        return piece


def _memory_order(layout: str, rank: int) -> list[int]:
    """Axes from the outermost. A trace gives only the kind of layout, so this is the commonest of each kind."""
    axes = list(range(rank))
    if layout == "channels_last" and rank >= 3:
        return [0, *axes[2:], 1]
    if layout == "transposed" and rank >= 2:
        return [*axes[:-2], axes[-1], axes[-2]]
    if layout == "permuted" and rank >= 2:
        return [0, axes[-1], *axes[1:-1]] if rank > 2 else [1, 0]
    if layout == "strided" and rank >= 3:
        return [*axes[:-3], axes[-2], axes[-3], axes[-1]]
    return axes
