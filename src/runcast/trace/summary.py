"""A trace's figures: in total, and by module, operator and phase."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from math import prod
from statistics import median
from typing import Any, NamedTuple

from runcast.base.files.writing import StrPath
from runcast.trace.counting import work_of
from runcast.trace.experts import idle_parameters
from runcast.trace.lifetimes import TracedMemory, memory_of
from runcast.trace.steps import call_at, sum_over_steps
from runcast.trace.trace import Call, Trace
from runcast.trace.trace_writing import write_trace


@dataclass(frozen=True, slots=True)
class Figures:
    """`macs` and `flops` include what checkpointing recomputes. The times are None unless they were measured."""

    params: int = 0
    active_params: int = 0  # those that one token uses: fewer than `params` in a mixture of experts
    calls: int = 0
    macs: int = 0
    flops: int = 0
    bytes_moved: int = 0
    recomputed_macs: int = 0
    memory_bytes: int = 0  # held when the workload's memory peaks; for a phase, that phase's own peak
    seconds: float | None = None
    backward_seconds: float | None = None  # the part of `seconds` in the backward pass


def total(parts: Iterable[Figures]) -> Figures:
    columns = zip(*([getattr(part, name) for name in Figures.__slots__] for part in parts), strict=True)
    known: list[list[Any]] = [[value for value in column if value is not None] for column in columns]
    sums: list[Any] = [sum(column) if column else None for column in known]
    return Figures(*sums)


def ancestors(path: str) -> list[str]:
    """The paths from the root's, which is empty, down to `path` itself."""
    names = path.split(".") if path else []
    return [".".join(names[:depth]) for depth in range(len(names) + 1)]


def _figures(call: Call) -> tuple[int, int, int]:
    work = work_of(call)
    return work.macs, work.flops, work.read_bytes + work.written_bytes


class RowKey(NamedTuple):
    module: str
    operator: str
    phase: str


@dataclass(slots=True)
class _Tally:
    calls: int = 0
    macs: int = 0
    flops: int = 0
    bytes_moved: int = 0
    recomputed_macs: int = 0
    seconds: float | None = None

    def figures(self, phase: str, mean_of: int) -> Figures:
        def mean(count: int) -> int:
            return -(-count // mean_of)

        return Figures(
            calls=mean(self.calls),
            macs=mean(self.macs),
            flops=mean(self.flops),
            bytes_moved=mean(self.bytes_moved),
            recomputed_macs=mean(self.recomputed_macs),
            seconds=self.seconds,
            backward_seconds=self.seconds if phase == "backward" else None,
        )


def rows_of(trace: Trace) -> dict[RowKey, Figures]:
    """The figures of each operator in each phase and module. A module's are without its children's."""

    @cache
    def over_steps(first: Call | None, last: Call, steps: int) -> list[int]:
        if first is None:
            return [steps * figure for figure in _figures(last)]
        return sum_over_steps(lambda step: _figures(call_at(first, last, step, steps)), steps)

    segments, mean_of = trace.segments, 1
    if trace.loop and not trace.loop.summed:
        segments, mean_of = tuple(segment for segment in segments if not segment.aside), trace.loop.steps
    tallies: dict[tuple[str, str, str], _Tally] = defaultdict(_Tally)
    for segment in segments:
        for op in segment.ops:
            tally = tallies[op.module, op.call.name, op.phase]
            macs, flops, bytes_moved = over_steps(op.first_call, op.call, segment.steps)
            tally.calls += segment.steps
            tally.macs += macs
            tally.flops += flops
            tally.bytes_moved += bytes_moved
            if op.recomputed:
                tally.recomputed_macs += macs
            if op.seconds is not None:
                tally.seconds = (tally.seconds or 0.0) + op.seconds * segment.steps
    return {
        RowKey(module, operator, phase): tally.figures(phase, mean_of)
        for (module, operator, phase), tally in tallies.items()
    }


def _with_memory(table: Mapping[str, Figures], sizes: Mapping[str, int]) -> dict[str, Figures]:
    return {name: replace(figures, memory_bytes=sizes.get(name, 0)) for name, figures in table.items()}


class Summary:
    """The figures of one traced workload. Other packages reach the trace through `trace_of`."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    @cached_property
    def _rows(self) -> dict[RowKey, Figures]:
        return rows_of(self._trace)

    def _grouped(self, keys: Callable[[RowKey], Iterable[str]]) -> dict[str, Figures]:
        groups: dict[str, list[Figures]] = defaultdict(list)
        for key, figures in self._rows.items():
            for name in keys(key):
                groups[name].append(figures)
        return {name: total(parts) for name, parts in groups.items()}

    @cached_property
    def _total(self) -> Figures:
        return total(self._rows.values())

    @cached_property
    def _memory(self) -> TracedMemory:
        return memory_of(self._trace)

    @cached_property
    def modules(self) -> Mapping[str, Figures]:
        """The figures of each path, with its children. The root is "". A shared parameter is its first owner's."""
        work = self._grouped(lambda key: ancestors(key.module))
        held: dict[str, int] = defaultdict(int)
        active: dict[str, int] = defaultdict(int)
        idle = idle_parameters(self._trace)
        for parameter in self._trace.parameters:
            for path in ancestors(parameter.name)[:-1]:
                held[path] += prod(parameter.shape)
                active[path] += prod(parameter.shape) - idle.get(parameter.name, 0)
        memory: dict[str, int] = defaultdict(int)
        for module, size_bytes in self._memory.modules.items():
            for path in ancestors(module):
                memory[path] += size_bytes
        nothing = Figures()
        return {
            path: replace(
                work.get(path, nothing), params=held[path], active_params=active[path], memory_bytes=memory[path]
            )
            for path in self._trace.modules
        }

    @cached_property
    def operators(self) -> Mapping[str, Figures]:
        return _with_memory(self._grouped(lambda key: [key.operator]), self._memory.operators)

    @cached_property
    def phases(self) -> Mapping[str, Figures]:
        return _with_memory(self._grouped(lambda key: [key.phase]), self._memory.phases)

    @property
    def name(self) -> str:
        return self._trace.name

    @property
    def macs(self) -> int:
        """Multiply-adds in matrix products, convolutions and dense attention."""
        return self._total.macs

    @property
    def flops(self) -> int:
        """Twice `macs`, plus the remaining arithmetic."""
        return self._total.flops

    @property
    def bytes_moved(self) -> int:
        return self._total.bytes_moved

    @property
    def peak_memory_bytes(self) -> int:
        """The tensors as traced. `predict` adds what a device's kernels and runtime need."""
        return self._memory.peak_bytes

    @property
    def recomputed_macs(self) -> int:
        return self._total.recomputed_macs

    @property
    def params(self) -> int:
        """Resident parameters, frozen ones included and shared ones once."""
        return sum(prod(parameter.shape) for parameter in self._trace.parameters)

    @property
    def trainable_params(self) -> int:
        return sum(prod(parameter.shape) for parameter in self._trace.parameters if parameter.trainable)

    @property
    def active_params(self) -> int:
        return self.params - sum(idle_parameters(self._trace).values())

    @property
    def uncounted(self) -> list[str]:
        """Operators that ran but have no formula. Their arithmetic is missing from the figures."""
        calls = {op.call for segment in self._trace.segments for op in segment.ops}
        return sorted({call.name for call in calls if work_of(call).family == "unknown"})

    @property
    def notes(self) -> list[str]:
        """Whatever was assumed, guessed or extrapolated."""
        return list(self._trace.notes)

    @property
    def measured_seconds(self) -> float | None:
        """The median of uninstrumented runs, if the profile was measured."""
        return median(self._trace.measured.samples_seconds) if self._trace.measured else None

    @property
    def first_token_seconds(self) -> float | None:
        return self._trace.measured.first_token_seconds if self._trace.measured else None

    @property
    def per_token_seconds(self) -> float | None:
        return self._trace.measured.per_token_seconds if self._trace.measured else None

    def to_dict(self) -> dict[str, Any]:
        """The figures as JSON data. `save` stores the trace that they come from."""
        totals = (
            *("macs", "flops", "bytes_moved", "recomputed_macs", "params", "trainable_params", "active_params"),
            *("peak_memory_bytes", "measured_seconds", "first_token_seconds", "per_token_seconds"),
            *("uncounted", "notes"),
        )
        tables = {"phases": self.phases, "operators": self.operators, "modules": self.modules}
        return {
            "name": self.name,
            "options": self._trace.options.to_dict(),
            **{name: getattr(self, name) for name in totals},
            **{name: {key: asdict(figures) for key, figures in table.items()} for name, table in tables.items()},
        }

    def save(self, path: StrPath) -> None:
        totals = {"macs": self.macs, "flops": self.flops, "params": self.params, "uncounted": self.uncounted}
        write_trace(self._trace, path, totals)


def trace_of(summary: Summary) -> Trace:
    return summary._trace
