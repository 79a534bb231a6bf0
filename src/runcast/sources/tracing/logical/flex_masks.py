"""What flex attention's mask hides, judged from a sample of its positions."""

from collections.abc import Callable
from math import sqrt
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from runcast.sources.tracing.recorder.dispatch_mode import Recorder
from runcast.sources.tracing.recorder.storages import on_meta
from runcast.sources.tracing.weightless.meta_execution import shadow_view
from runcast.sources.workloads.tensors import map_arguments

_SAMPLES = 128


class _OnValues(TorchDispatchMode):
    """A mask may look up tensors, such as each token's document."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._storages = recorder.storages

    def _values(self, tensor: torch.Tensor) -> torch.Tensor:
        if not on_meta(tensor):
            return tensor.cpu()
        if (shadow_values := self._storages.find(tensor).shadow_values) is None:
            raise LookupError("the mask depends on the weights")
        return shadow_view(shadow_values, tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_arguments(self._values, (args, kwargs or {}))
        return func(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))


def causal_window(recorder: Recorder, mask: Callable[..., torch.Tensor], tokens: int) -> int | None:
    """The sliding window that keeps as many scores as the mask does: 0 if it keeps all the past. None if not causal."""
    with _disable_current_modes():
        at = torch.linspace(0, tokens - 1, min(tokens, _SAMPLES), device="cpu").long()
        zero = at.new_zeros(())
        try:
            with _OnValues(recorder):
                kept = mask(zero, zero, at[:, None], at[None]).expand(len(at), len(at)).clone()
        except Exception:  # it was written for one position at a time, and may fail in any way
            return None
        if kept.triu(1).any():
            return None
        hidden = 1 - int(kept.sum()) / (len(at) * (len(at) + 1) / 2)
    return max(1, round(tokens * (1 - sqrt(hidden)))) if hidden else 0
