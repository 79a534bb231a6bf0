"""Skipping the long evaluations that scripts run before they train."""

import copy
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from runcast.sources.emulation.cuda.device_recorder import DeviceRecorder
from runcast.sources.emulation.cuda.places import GPU, place_of, stand_in_for, switched_on
from runcast.sources.tracing.recorder.storages import Allocation, local_part
from runcast.sources.workloads.tensors import tensors_in

_SEEN_ENOUGH = 4
_PLAIN = (type(None), bool, int, float, str)


class Repeats:
    """A call without gradients, on a new batch whose shapes have been seen, gets the earlier call's shapes back."""

    def __init__(self, recorder: DeviceRecorder) -> None:
        self._recorder = recorder
        self._seen: Counter[Any] = Counter()
        self._results: dict[Any, Any] = {}
        self._derived: set[Allocation] = set()  # from some model's output
        self._followed = 0
        self.busy = False
        self.first_skip: int | None = None  # its position

    def is_new_batch(self, args: Any, kwargs: Any) -> bool:
        """Whether none of a call's inputs comes from an earlier call, as a generated token or a denoised image does."""
        for op in self._recorder.ops_since(self._followed):
            if not self._derived.isdisjoint(op.reads):
                self._derived.update(op.writes)
        return self._derived.isdisjoint(map(self._block, tensors_in((args, kwargs))))

    def call(self, run: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any, *, is_new: bool) -> Any:
        recorder, key = self._recorder, self._key(module, args, kwargs) if is_new else None
        self._seen[key] += 1
        if key is not None and key in self._results and self._seen[key] > _SEEN_ENOUGH:
            self.first_skip = recorder.position() if self.first_skip is None else self.first_skip
            leaves, structure = self._results[key]
            result = tree_unflatten([_like(each, GPU) for each in leaves], structure)
        else:
            self.busy = True
            try:
                result = run(module, *args, **kwargs)
            finally:
                self.busy = False
            leaves, structure = tree_flatten(result)
            if key is not None and all(map(_is_replaceable, leaves)):
                self._results[key] = ([_like(each, "meta") for each in leaves], structure)
        self._derived.update(map(self._block, tensors_in(result)))
        self._followed = recorder.position()
        return result

    def _block(self, tensor: torch.Tensor) -> Allocation:
        return self._recorder.storages.find(local_part(tensor))

    def _key(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
        if torch.is_grad_enabled() or not all(isinstance(each, (torch.Tensor, *_PLAIN)) for each in leaves):
            return None
        if any(each.is_nested for each in tensors):
            return None
        shapes = tuple((each.shape, each.dtype) if isinstance(each, torch.Tensor) else each for each in leaves)
        return id(module), module.training, torch.is_autocast_enabled("cpu"), str(structure), shapes


def _is_replaceable(leaf: Any) -> bool:
    if isinstance(leaf, torch.Tensor):  # integers would lose their values
        return type(leaf) is torch.Tensor and place_of(leaf) == GPU and leaf.is_floating_point() and not leaf.is_nested
    return isinstance(leaf, _PLAIN)


def _like(leaf: Any, place: str) -> Any:
    with switched_on("candid"):
        return stand_in_for(leaf, place) if isinstance(leaf, torch.Tensor) else copy.copy(leaf)
