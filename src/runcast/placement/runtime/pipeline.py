"""A graph, running as a chain of compiled stages."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby

import psutil
from torch import Tensor

from runcast.base.errors import describe
from runcast.base.units import format_bytes
from runcast.placement.backends.discovery import Roster
from runcast.placement.backends.protocol import EAGER, Backend, Program
from runcast.placement.capture.flat_graph import FlatGraph, Value

# A runtime holds up to this many copies of the weights while it repacks them.
_COPIES_WHILE_COMPILING = 3


@dataclass(frozen=True, slots=True)
class CompiledStage:
    """The nodes from `start` up to `stop`, on one backend."""

    start: int
    stop: int
    backend: str


class BackendError(Exception):
    """A backend's own exception, with the backend's name."""

    def __init__(self, backend: str, error: Exception) -> None:
        super().__init__(f"{backend} raised {describe(error)}")


def merge(bounds: Sequence[int], backends: Sequence[str]) -> tuple[CompiledStage, ...]:
    """Neighbours on one backend become one stage, which it can optimise as a whole."""
    runs = [(name, list(run)) for name, run in groupby(range(len(backends)), backends.__getitem__)]
    return tuple(CompiledStage(bounds[run[0]], bounds[run[-1] + 1], name) for name, run in runs)


def compile_segment(backend: Backend, segment: FlatGraph, threads: int) -> Program:
    needed = _COPIES_WHILE_COMPILING * sum(tensor.nbytes for tensor in segment.constants.values())
    if backend.name != EAGER and needed > psutil.virtual_memory().available:
        raise MemoryError(f"its copies of the weights need {format_bytes(needed)}, which is more than is free")
    return Program.of(backend.compile(segment, threads))


@dataclass(frozen=True, slots=True)
class _LoadedStage:
    backend: str
    program: Program
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    last_read: Sequence[Value]  # no later stage reads these, so they are freed


class Pipeline:
    def __init__(self, graph: FlatGraph, stages: Sequence[CompiledStage], roster: Roster, threads: int) -> None:
        self._graph = graph
        self._stages: list[_LoadedStage] = []
        for stage in stages:
            segment = graph.segment(stage.start, stage.stop)
            try:
                program = compile_segment(roster.present[stage.backend], segment, threads)
            except Exception as error:
                raise BackendError(stage.backend, error) from error
            last_read = [value for value in segment.inputs if graph.last_use[value] < stage.stop]
            self._stages.append(_LoadedStage(stage.backend, program, segment.inputs, segment.outputs, last_read))
        # A program that keeps buffers between calls may also hand them to the next stage, so the lock covers all.
        self._lock = nullcontext() if all(stage.program.is_reentrant for stage in self._stages) else threading.Lock()

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        known = dict(zip(self._graph.inputs, tensors, strict=True))
        with self._lock:
            for stage in self._stages:
                try:
                    known.update(
                        zip(stage.outputs, stage.program(*[known[value] for value in stage.inputs]), strict=True)
                    )
                except Exception as error:
                    raise BackendError(stage.backend, error) from error
                for value in stage.last_read:
                    del known[value]
        constants = self._graph.constants
        return [known[value] if value in known else constants[value].clone() for value in self._graph.outputs]
