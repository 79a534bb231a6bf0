"""Cuts a trace into steps, each of which lasts until both the host and the device have finished it."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, nextafter
from operator import attrgetter
from typing import TypeVar

from runcast.base.units import format_seconds
from runcast.sources.profiler.breakdown import Activity
from runcast.sources.profiler.events import is_wait
from runcast.sources.profiler.recorded import ProfiledKernel, ProfiledOperator, ProfiledStep, RuntimeCall
from runcast.sources.profiler.step_ranges import Launches, StepRange, find_step_ranges, is_load

Ranged = TypeVar("Ranged", ProfiledOperator, RuntimeCall)

# An idle device starts a kernel within microseconds of its launch.
_QUEUED_SECONDS = 1e-3
_WARM_UP_RATIO = 3


@dataclass(frozen=True, slots=True)
class FoundSteps:
    steps: tuple[ProfiledStep, ...]
    found_by: str
    notes: tuple[str, ...]


def find_steps(
    kernels: Sequence[ProfiledKernel], operators: Sequence[ProfiledOperator], calls: Sequence[RuntimeCall]
) -> FoundSteps:
    """Each argument is in the order of its starts."""
    launches = _launches(kernels, operators, calls)
    ranges, found_by = find_step_ranges(launches)
    loads = _awaited_loads(launches)
    activity = Activity(kernels, loads)
    steps = []
    finished = _start_of_first(ranges[0], launches)
    for host in ranges:
        own = sorted(launches.between(host.start, host.end), key=attrgetter("start"))
        start = max(finished, host.start)
        finished = max(start, host.end, *(kernel.end for kernel in own))
        steps.append(
            ProfiledStep(
                name=host.name,
                start=start,
                end=finished,
                host_start=host.start,
                host_end=host.end,
                kernels=tuple(own),
                syncs=_within(launches.syncs, host),
                loads=_within(loads, host),
                breakdown=activity.breakdown(start, finished),
            )
        )
    notes = []
    if len(steps) > 2 and steps[0].seconds > _WARM_UP_RATIO * max(step.seconds for step in steps[1:]):
        notes.append(f"The first step took {format_seconds(steps.pop(0).seconds)}, and is left out as a warm-up.")
    return FoundSteps(tuple(steps), found_by, tuple(notes))


def _launches(
    kernels: Sequence[ProfiledKernel], operators: Sequence[ProfiledOperator], calls: Sequence[RuntimeCall]
) -> Launches:
    times = _launch_times(kernels)
    order = sorted(range(len(kernels)), key=times.__getitem__)
    host = operators or calls or kernels
    known = [time for time in times if time > -inf]
    return Launches(
        kernels=[kernels[at] for at in order],
        times=[times[at] for at in order],
        annotations=[operator for operator in operators if operator.is_annotation],
        syncs=_syncs(kernels, calls),
        start=min(host[0].start, min(known)),
        end=nextafter(max(max(each.end for each in host), max(known)), inf),
    )


def _launch_times(kernels: Sequence[ProfiledKernel]) -> list[float]:
    """A kernel whose launch is missing goes with the one before it on its stream.

    With none before it, it was launched before the profiler started, if it ran ahead of some launch that was recorded.
    """
    linked = [kernel for kernel in kernels if kernel.launch or kernel.operator]
    linked_streams = {(kernel.device, kernel.stream) for kernel in linked}
    latest: dict[tuple[int, int], float] = {}
    times = []
    for kernel in kernels:
        stream = (kernel.device, kernel.stream)
        if kernel.launch is not None:
            latest[stream] = kernel.launch.start
        elif kernel.operator is not None:
            latest[stream] = kernel.start if kernel.operator.end >= kernel.start else kernel.operator.start
        elif stream not in linked_streams:
            latest[stream] = -inf if linked and kernel.start < linked[0].start else kernel.start
        times.append(latest.get(stream, -inf))
    return times


def _syncs(kernels: Sequence[ProfiledKernel], calls: Sequence[RuntimeCall]) -> list[RuntimeCall]:
    """A copy to or from memory that is not pinned waits too, whatever its call is named."""
    blocking = {
        kernel.launch
        for kernel in kernels
        if kernel.kind in ("upload", "download") and "Pageable" in kernel.name and _outlasts(kernel.launch, kernel)
    }
    return [call for call in calls if is_wait(call.name) or call in blocking]


def _outlasts(call: RuntimeCall | None, kernel: ProfiledKernel) -> bool:
    return call is not None and call.end >= kernel.start


def _awaited_loads(launches: Launches) -> list[ProfiledOperator]:
    """Leaves out a thread that only fetches batches ahead, since nothing waits for its every fetch."""
    loads = [each for each in launches.annotations if is_load(each)]
    if not loads:
        return []
    working = {kernel.operator.thread for kernel in launches.kernels if kernel.operator and kernel.kind == "compute"}
    working |= {kernel.launch.thread for kernel in launches.kernels if kernel.launch and kernel.kind == "compute"}
    outermost = [each for each in loads if each.parent is None or not any(map(is_load, each.parent.lineage()))]
    return [each for each in outermost if each.thread in working]


def _start_of_first(first: StepRange, launches: Launches) -> float:
    """The device may still be busy with earlier work, which the trace may or may not hold."""
    earlier = launches.between(-inf, first.start)
    start = max([first.start, *(kernel.end for kernel in earlier)])
    own = launches.between(first.start, first.end)
    computing = next((kernel for kernel in own if kernel.kind == "compute"), None)
    if computing is None:
        return start
    # Other streams may run ahead of the one that computes.
    opening = next(kernel for kernel in own if (kernel.device, kernel.stream) == (computing.device, computing.stream))
    if opening.launch is not None:
        queued = opening.launch.start if opening.kind in ("upload", "download") else opening.launch.end
        if not earlier and opening.start > queued + _QUEUED_SECONDS and opening is min(own, key=attrgetter("start")):
            return opening.start
    return min(start, max(opening.start, first.start))


def _within(ranges: Sequence[Ranged], host: StepRange) -> tuple[Ranged, ...]:
    first = bisect_left(ranges, host.start, key=attrgetter("start"))
    return tuple(ranges[first : bisect_left(ranges, host.end, key=attrgetter("start"))])
