"""Running operators on real tensors, without lasting effects and within a budget."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any

import torch

from runcast.sources.tracing.recorder.describing import flat_operands
from runcast.sources.tracing.recorder.dispatch_mode import Invocation, Recorder
from runcast.sources.tracing.recorder.shapes import infer
from runcast.sources.workloads.tensors import tensors_in
from runcast.trace.counting import work_of
from runcast.trace.trace import Call

# A modest core. Effort is estimated rather than timed, so that the same workload is always traced the same way.
_MACS_PER_SECOND = 4e10
_HALF_PRECISION_SLOWDOWN = 20
_BYTES_PER_SECOND = 1e10
_OPERATOR_SECONDS = 3e-5
_UNCHECKED_ELEMENTS = 2**12  # inputs this small are not worth a look at the output's size


class Guard:
    """Undoes what a trace does to tensors that existed before it."""

    def __init__(self) -> None:
        self._contents: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._gradients: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}

    def protect(self, invocation: Invocation) -> None:
        for tensor, block in zip(invocation.tensors, invocation.blocks, strict=False):
            if block.role == "input" and tensor.requires_grad:  # perhaps a parameter held in a closure
                self.keep_gradient(tensor if tensor._base is None else tensor._base)
        if invocation.schema.mutated:
            bound = invocation.schema.bind(invocation.args, invocation.kwargs)
            targets = {id(target) for target in tensors_in([bound[name] for name in invocation.schema.mutated])}
            for tensor, block in zip(invocation.tensors, invocation.blocks, strict=False):
                if id(tensor) in targets and block.foreign and not tensor.is_meta and tensor.layout is torch.strided:
                    storage = tensor.untyped_storage()
                    if storage._cdata not in self._contents:
                        self._contents[storage._cdata] = (storage, storage.clone())

    def keep_gradient(self, tensor: torch.Tensor) -> None:
        if tensor.is_leaf and id(tensor) not in self._gradients:
            self._gradients[id(tensor)], tensor.grad = (tensor, tensor.grad), None

    @contextmanager
    def restoring(self) -> Iterator["Guard"]:
        try:
            yield self
        finally:
            for storage, contents in self._contents.values():
                if storage.nbytes() == contents.nbytes():
                    storage.copy_(contents)
            for tensor, gradient in self._gradients.values():
                tensor.grad = gradient
            self._contents.clear()
            self._gradients.clear()


class OverBudget(BaseException):
    """A real run has cost too much. This is not an `Exception`, so that no handler in the model can catch it."""


@dataclass(frozen=True, slots=True)
class Allowance:
    memory_bytes: float
    seconds: float


@lru_cache(maxsize=4096)
def _effort_seconds(call: Call) -> float:
    work = work_of(call)
    slowdown = _HALF_PRECISION_SLOWDOWN if any(out.dtype in ("fp16", "bf16") for out in call.outputs) else 1
    moved = work.read_bytes + work.written_bytes
    return _OPERATOR_SECONDS + slowdown * work.macs / _MACS_PER_SECOND + moved / _BYTES_PER_SECOND


class Real:
    def __init__(self, guard: Guard, budget: Allowance | None) -> None:
        self._guard = guard
        self._budget = budget
        self._output_bytes: dict[Any, int] = {}
        self._seconds = 0.0

    def __call__(self, invocation: Invocation, recorder: Recorder) -> Any:
        self._guard.protect(invocation)
        if self._budget is not None and not invocation.schema.mutated:
            if invocation.key not in self._output_bytes:
                self._output_bytes[invocation.key] = _output_bytes(invocation)
            self.reserve(self._output_bytes[invocation.key], recorder)
        return invocation.run()

    def reserve(self, size_bytes: int, recorder: Recorder) -> None:
        if self._budget is not None and recorder.storages.made_bytes + size_bytes > self._budget.memory_bytes:
            raise OverBudget

    def spend(self, call: Call) -> None:
        self._seconds += _effort_seconds(call)
        if self._budget is not None and self._seconds > self._budget.seconds:
            raise OverBudget


def _output_bytes(invocation: Invocation) -> int:
    takes_sizes = not invocation.tensors or {"size", "repeats", "output_size"} & set(invocation.schema.arguments)
    if not takes_sizes and all(tensor.numel() <= _UNCHECKED_ELEMENTS for tensor in invocation.tensors):
        return 0
    try:
        return sum(prod(each.shape) * each.dtype.itemsize for each in flat_operands(infer(invocation)))
    except Exception:  # there is no meta kernel, or the call is wrong and the real kernel will say so
        return 0
