"""The optimizer's step, as one operator."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from runcast.sources.tracing.recorder.dispatch_mode import Recorder
from runcast.sources.workloads.stepping import OPTIMIZERS, make_optimizer
from runcast.trace.optimizer_kinds import OPTIMIZER_KINDS


def kind_of(optimizer: torch.optim.Optimizer) -> str | None:
    """The optimizer's name in `OPTIMIZER_KINDS`, or None if it has to be recorded operator by operator."""
    step = inspect.unwrap(type(optimizer).step)
    return next((name for name, kind in OPTIMIZERS.items() if _runs_as(optimizer, kind, step)), None)


def _runs_as(optimizer: torch.optim.Optimizer, kind: type[torch.optim.Optimizer], step: Any) -> bool:
    return isinstance(optimizer, kind) and step is inspect.unwrap(kind.step)


def record_step(
    recorder: Recorder, kind: str, parameters: Sequence[torch.Tensor], states: int, marks: Any, *, fused: bool = False
) -> None:
    phase, recorder.phase = recorder.phase, "optimizer"
    fused = fused or OPTIMIZER_KINDS[kind].fused
    args = {"kind": kind, "params": list(parameters), "states": states} | ({"fused": True} if fused else {})
    recorder.record_logical("optimizer_step", args, [], marks, mutated=("params",))
    recorder.phase = phase


def assume_step(recorder: Recorder, kind: str, parameters: Mapping[str, torch.Tensor]) -> None:
    """A step in the middle of training, when the state is already there. It runs only if it is to be timed."""
    trained = {name: parameter for name, parameter in parameters.items() if parameter.grad is not None}
    if kind == "none" or not trained:
        return
    known = OPTIMIZER_KINDS[kind]
    for name, parameter in trained.items():
        for size_bytes in known.state_bytes(tuple(parameter.shape), parameter.element_size()):
            block = recorder.storages.add(size_bytes, parameter.dtype, "optimizer")
            block.born, block.name = -1, name
    marks = None
    if recorder.clock is not None:
        with recorder.unseen():
            optimizer = make_optimizer(kind, trained.values())
            assert optimizer is not None
            optimizer.step()  # the first step also makes the state
            start = recorder.clock.mark()
            optimizer.step()
            marks = (start, recorder.clock.mark())
    record_step(recorder, kind, list(trained.values()), known.states, marks)
