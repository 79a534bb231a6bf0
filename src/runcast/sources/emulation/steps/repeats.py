"""Skipping the model calls of long evaluations and of preprocessing, until the first steps are recorded."""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from runcast.sources.emulation.cuda.device_recorder import DeviceRecorder
from runcast.sources.emulation.cuda.places import GPU, META, natively, place_of, stand_in_for, switched_on
from runcast.sources.emulation.user_code import UserCode
from runcast.sources.tracing.recorder.storages import Allocation, local_part
from runcast.sources.tracing.step_finding import ModelCall
from runcast.sources.workloads.tensors import tensors_in

_SEEN_ENOUGH = 4
_LONG_OPS = 18_000  # without a backward pass. Fewer may well be a part of a step
_PLAIN = (type(None), bool, int, float, str)


class _Result(NamedTuple):
    leaves: list[Any]
    structure: Any
    learns: list[bool]  # of each leaf
    graph_bytes: int  # that the call kept for its backward pass
    call: ModelCall


class _Unrun(torch.autograd.Function):
    """Stands for a call's graph, and holds as much memory for as long."""

    @staticmethod
    def forward(context: Any, result: _Result, graph: torch.Tensor, *weights: torch.Tensor) -> Any:
        context.graph, context.weights = graph, weights
        return tuple(_like(leaf, GPU) for leaf, learns in zip(result.leaves, result.learns, strict=True) if learns)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        context.graph = None
        return None, None, *map(torch.zeros_like, context.weights)


class Repeats:
    """A call from the same place, on a new batch whose shapes have been seen, gets the earlier call's shapes back."""

    def __init__(self, recorder: DeviceRecorder, code: UserCode, calls: list[ModelCall], pass_ends: list[int]) -> None:
        self._recorder, self._code, self._calls, self._pass_ends = recorder, code, calls, pass_ends
        self._seen: Counter[Any] = Counter()  # since the latest backward pass
        self._passes = 0
        self._before_training: set[Any] = set()  # the places that called a model then. Each step may need them
        self._results: dict[Any, _Result] = {}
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
        if self._passes != len(self._pass_ends):
            self._passes = len(self._pass_ends)
            self._seen.clear()
        key = self._key(module, args, kwargs) if is_new else None
        self._seen[key] += 1
        earlier = self._results.get(key) if self._seen[key] > _SEEN_ENOUGH else None
        if earlier is not None and not self._pass_ends and not any(earlier.learns):
            result = self._repeat(earlier, module)
        elif earlier is not None and self._recorder.position() - (self._pass_ends or [0])[-1] > _LONG_OPS:
            result = self._repeat_as_a_call(earlier, module, tensors_in((args, kwargs)))
        else:
            result = self._run(run, module, args, kwargs, key)
        self._derived.update(map(self._block, tensors_in(result)))
        self._followed = self._recorder.position()
        return result

    def _run(self, run: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any, key: Any) -> Any:
        storages, calls = self._recorder.storages, len(self._calls)
        held_bytes, self.busy = storages.made_bytes, True
        try:
            result = run(module, *args, **kwargs)
        finally:
            self.busy = False
        leaves, structure = tree_flatten(result)
        if kwargs.get("labels") is not None:  # whoever asks for a loss has no use for a cache of keys and values
            leaves = [None if type(each).__name__.endswith("Cache") else each for each in leaves]
        if key is not None and len(self._calls) > calls and all(map(_is_replaceable, leaves)):
            learns = [isinstance(each, torch.Tensor) and each.requires_grad for each in leaves]
            graph_bytes = storages.made_bytes - held_bytes - sum(each.nbytes for each in tensors_in(leaves))
            likes = [_like(each, "meta") for each in leaves]
            self._results[key] = _Result(likes, structure, learns, max(graph_bytes, 0), self._calls[-1])
        return result

    def _repeat(self, earlier: _Result, module: nn.Module) -> Any:
        if self.first_skip is None:
            self.first_skip = self._recorder.position()
        learning: Any = ()
        if any(earlier.learns):
            with natively():
                graph = torch.empty(earlier.graph_bytes, dtype=torch.uint8, device=META)
            self._recorder.storages.find(graph, made=True)
            learning = iter(_Unrun.apply(earlier, graph, *(each for each in module.parameters() if each.requires_grad)))
        pairs = zip(earlier.leaves, earlier.learns, strict=True)
        leaves = [next(learning) if learns else _like(leaf, GPU) for leaf, learns in pairs]
        return tree_unflatten(leaves, earlier.structure)

    def _repeat_as_a_call(self, earlier: _Result, module: nn.Module, inputs: list[torch.Tensor]) -> Any:
        """One op stands for it, so that what comes before and after is known to belong to an evaluation."""
        start, result = self._recorder.position(), self._repeat(earlier, module)
        on_gpu, outputs = [each for each in inputs if place_of(each) == GPU], tensors_in(result)
        self._recorder.record_logical("empty", {"inputs": on_gpu}, outputs)
        made = list(map(self._block, outputs))
        self._calls.append(replace(earlier.call, start=start, end=self._recorder.position(), outputs=made))
        return result

    def _block(self, tensor: torch.Tensor) -> Allocation:
        return self._recorder.storages.find(local_part(tensor))

    def _key(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        place = tuple((frame.f_code, frame.f_lineno) for frame in self._code.frames())
        if not self._pass_ends:
            self._before_training.add(place)
        elif place in self._before_training:
            return None
        leaves, structure = tree_flatten((args, kwargs))
        tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
        if not all(isinstance(each, (torch.Tensor, *_PLAIN)) for each in leaves):
            return None
        if any(each.is_nested or (each.requires_grad and torch.is_grad_enabled()) for each in tensors):
            return None
        shapes = tuple((each.shape, each.dtype) if isinstance(each, torch.Tensor) else each for each in leaves)
        modes = (module.training, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"))
        return id(module), place, modes, str(structure), shapes


def _is_replaceable(leaf: Any) -> bool:
    if isinstance(leaf, torch.Tensor):  # integers would lose their values
        return type(leaf) is torch.Tensor and place_of(leaf) == GPU and leaf.is_floating_point() and not leaf.is_nested
    return isinstance(leaf, _PLAIN)


def _like(leaf: Any, place: str) -> Any:
    with switched_on("candid"):
        return stand_in_for(leaf, place) if isinstance(leaf, torch.Tensor) else copy.copy(leaf)
