"""Finds the ranges of the host's time in which it launched each step."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from statistics import median

from runcast.sources.profiler.recorded import ProfiledKernel, ProfiledOperator, RuntimeCall

_LOAD = re.compile(r"enumerate\(Data|data[ _-]?load|load[ _-]?(data|batch)|(get|next|fetch)[ _-]?batch", re.IGNORECASE)
# vLLM's and SGLang's own annotations, whose names change with the batch.
_ENGINE_STEP = re.compile(r"execute_(\d+_)?(context|new)_|execute_model|step\[")


@dataclass(frozen=True, slots=True)
class StepRange:
    name: str
    start: float
    end: float


@dataclass(frozen=True, slots=True)
class Launches:
    """What the host did, in the order in which it did it."""

    kernels: Sequence[ProfiledKernel]
    times: Sequence[float]  # at which each kernel was launched
    annotations: Sequence[ProfiledOperator]
    syncs: Sequence[RuntimeCall]
    start: float
    end: float

    def between(self, start: float, end: float) -> Sequence[ProfiledKernel]:
        return self.kernels[bisect_left(self.times, start) : bisect_left(self.times, end)]

    def count(self, start: float, end: float) -> int:
        return bisect_left(self.times, end) - bisect_left(self.times, start)


def is_load(operator: ProfiledOperator) -> bool:
    return operator.is_annotation and _names_a_load(operator.name)


@lru_cache(maxsize=2**12)
def _names_a_load(name: str) -> bool:
    return bool(_LOAD.search(name))


def find_step_ranges(launches: Launches) -> tuple[list[StepRange], str]:
    """Gives the ranges and what marked them. With no mark at all, the whole trace is one step."""
    finders: dict[str, Callable[[Launches], list[StepRange]]] = {
        "ProfilerStep ranges": _profiler_steps,
        "the optimizer's steps": _optimizer_steps,
        "the serving engine's annotations": _engine_steps,
    }
    # Whatever repeats beside a single step of an optimizer is a micro-batch of that step.
    if not any(each.name.startswith("Optimizer.step#") for each in launches.annotations):
        finders |= {
            "the data loader's batches": _loader_steps,
            "an annotation that repeats": _repeated_annotation,
            "kernels that repeat": _repeated_kernels,
        }
    for mark, find in finders.items():
        ranges = _without_stubs(find(launches), launches)
        if ranges:
            return ranges, mark
    return [StepRange("the whole trace", launches.start, launches.end)], ""


def _without_stubs(ranges: list[StepRange], launches: Launches) -> list[StepRange]:
    """A profiler that stops just after `step()` leaves a last range with next to nothing in it."""
    counts = [launches.count(each.start, each.end) for each in ranges]
    if not any(counts):
        return []
    first = next(at for at, count in enumerate(counts) if count)
    last = max(at for at, count in enumerate(counts) if count)
    if last > first and counts[last] < 0.1 * min(count for count in counts[first:last] if count):
        last -= 1
    return ranges[first : last + 1]


def _outermost(annotations: Sequence[ProfiledOperator]) -> list[StepRange]:
    ranges: list[StepRange] = []
    for each in annotations:
        if not ranges or each.start >= ranges[-1].end or each.end - ranges[-1].end > ranges[-1].end - each.start:
            ranges.append(StepRange(each.name, each.start, each.end))
    return ranges


def _joined(ranges: list[StepRange]) -> list[StepRange]:
    """What the host does between two marked ranges belongs to the first."""
    return [StepRange(each.name, each.start, later.start) for each, later in pairwise(ranges)] + ranges[-1:]


def _numbered(edges: Sequence[float]) -> list[StepRange]:
    return [StepRange(f"step {number}", start, end) for number, (start, end) in enumerate(pairwise(edges), 1)]


def _profiler_steps(launches: Launches) -> list[StepRange]:
    return _outermost([each for each in launches.annotations if each.name.startswith("ProfilerStep#")])


def _optimizer_steps(launches: Launches) -> list[StepRange]:
    """A step ends with the last optimizer, of which there may be several."""
    calls = _outermost([each for each in launches.annotations if each.name.startswith("Optimizer.step#")])
    sizes = [launches.count(before.end, after.start) for before, after in pairwise(calls)]
    # Between two optimizers of one step, next to nothing runs.
    least = 0.25 * max(sizes, default=0)
    if not least or least < 0.05 * launches.count(launches.start, calls[0].start) / len(calls):
        return []
    ends = [call.end for call, size in zip(calls, sizes, strict=False) if size > least] + [calls[-1].end]
    return _whole_ones(_numbered([launches.start, *ends]), launches, doubtful=0)


def _whole_ones(ranges: list[StepRange], launches: Launches, doubtful: int) -> list[StepRange]:
    """The range at an edge of the trace may be a part of a step, or hold more than one."""
    counts = [launches.count(each.start, each.end) for each in ranges]
    count = counts.pop(doubtful)
    if counts and not 0.9 <= count / max(median(counts), 1) <= 1.1:
        del ranges[doubtful]
    return ranges


def _engine_steps(launches: Launches) -> list[StepRange]:
    return _joined(_outermost([each for each in launches.annotations if _ENGINE_STEP.match(each.name)]))


def _loader_steps(launches: Launches) -> list[StepRange]:
    loads = _outermost([each for each in launches.annotations if each.name.startswith("enumerate(DataLoader)")])
    if len(loads) < 2:
        return []
    ranges = _numbered([*(each.start for each in loads), launches.end])
    return _whole_ones([each for each in ranges if launches.count(each.start, each.end)] or ranges, launches, -1)


def _repeated_annotation(launches: Launches) -> list[StepRange]:
    """Ranges of one name, but for a number, that hold nearly all the work in equal parts."""
    by_name = defaultdict(list)
    for each in launches.annotations:
        if each.parent is None and not each.name.startswith("## Call CompiledFxGraph"):
            by_name[re.sub(r"\d+", "", each.name)].append(each)
    for name, annotations in by_name.items():
        ranges = _joined(_outermost(annotations))
        if len(ranges) < 2 or re.search("layer|block", name, re.IGNORECASE):
            continue
        counts = [launches.count(each.start, each.end) for each in ranges]
        last = StepRange(ranges[-1].name, ranges[-1].start, launches.end)
        if counts[-1] < counts[-2]:  # the annotation marks only the start of each step
            ranges[-1] = last
            counts[-1] = launches.count(last.start, last.end)
        if sum(counts) >= 0.95 * len(launches.kernels) and min(counts) >= 0.8 * median(counts):
            return ranges
    return []


def _repeated_kernels(launches: Launches) -> list[StepRange]:
    """A model's layers repeat too. So each repeat must also read a result, take an input or replay a graph."""
    names = [kernel.name for kernel in launches.kernels]
    most = min(Counter(names).values(), default=0)
    for repeats in range(most, 1, -1):
        period, rest = divmod(len(names), repeats)
        if rest or names[period:] != names[:-period]:
            continue
        ranges = _numbered([launches.start, *launches.times[period::period], launches.end])
        sync_times = [sync.start for sync in launches.syncs]
        if all(_meets_the_host(each, launches, sync_times) for each in ranges):
            return ranges
    return []


def _meets_the_host(step: StepRange, launches: Launches, sync_times: Sequence[float]) -> bool:
    kernels = launches.between(step.start, step.end)
    if not kernels:
        return False
    waits = bisect_left(sync_times, step.end) > bisect_left(sync_times, step.start)
    return waits or any(kernel.from_graph or kernel.kind in ("upload", "download") for kernel in kernels)
