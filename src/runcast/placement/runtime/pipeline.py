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
from runcast.placement.capture.flat_graph import FlatGraph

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


class Pipeline:
    def __init__(self, graph: FlatGraph, stages: Sequence[CompiledStage], roster: Roster, threads: int) -> None:
        self._graph = graph
        self._steps = []
        for stage in stages:
            segment = graph.segment(stage.start, stage.stop)
            try:
                program = compile_segment(roster.present[stage.backend], segment, threads)
            except Exception as error:
                raise BackendError(stage.backend, error) from error
            spent = [value for value in segment.inputs if graph.last_use[value] < stage.stop]
            self._steps.append((stage.backend, program, segment.inputs, segment.outputs, spent))
        # A program that keeps buffers between calls may also hand them to the next stage, so the lock covers all.
        self._lock = nullcontext() if all(step[1].is_reentrant for step in self._steps) else threading.Lock()

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        known = dict(zip(self._graph.inputs, tensors, strict=True))
        with self._lock:
            for backend, program, inputs, outputs, spent in self._steps:
                try:
                    known.update(zip(outputs, program(*[known[value] for value in inputs]), strict=True))
                except Exception as error:
                    raise BackendError(backend, error) from error
                for value in spent:
                    del known[value]
        constants = self._graph.constants
        return [known[value] if value in known else constants[value].clone() for value in self._graph.outputs]
