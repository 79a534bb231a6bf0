"""Replays a trace's launches and waits with other times for the device's work.

The host does the same work in the same time, but for its waits. A kernel starts once it is launched, its stream is
free, and what it waited for on another stream has ended. With the measured times, the replay is the trace.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from runcast.sources.profiler.recorded import ProfiledKernel, ProfiledStep, ProfilerTrace, RuntimeCall

ADDED_STREAM = -1  # of the collectives that the trace does not have

_LAUNCH_SECONDS = 5e-6  # from a launch to the start of its kernel on an idle device, and the least that a wait takes
_GAP_SECONDS = 1e-6  # between two kernels that are both ready
_CLOCKS_APART_SECONDS = 2e-5  # the host's and the device's
# A launch that takes this long, with this many kernels waiting, waits for room in the queue.
_BLOCKED_SECONDS, _FULL_QUEUE = 3e-5, 200


class _Moment(NamedTuple):
    measured: float
    replayed: float


class _Condition(NamedTuple):
    """Something that must come first, and the least time that then passes."""

    moment: _Moment
    least_seconds: float


@dataclass
class AddedWork:
    """Collectives that the trace does not have."""

    by_step: Mapping[ProfiledStep, Sequence[ProfiledKernel]] = field(default_factory=dict)
    awaited_by: Mapping[ProfiledKernel, ProfiledKernel] = field(default_factory=dict)  # a kernel -> what it needs


def replayed_step_seconds(
    trace: ProfilerTrace, seconds: Mapping[ProfiledKernel, float], added: AddedWork | None = None
) -> float:
    """The mean step, if the kernels in `seconds` took so long."""
    replay = _Replay(trace.steps[0].start, seconds, added or AddedWork())
    total = host_total = 0.0
    finished = trace.steps[0].start
    for step in trace.steps:
        start = max(finished, step.start if step is trace.steps[0] else step.host_start + replay.host_delay)
        delay = replay.host_delay
        finished = max(start, replay.run(step))
        total += finished - start
        host_total += step.host_end - step.host_start + replay.host_delay - delay
    # The host may have been ahead when the trace began. A long run cannot live on that lead.
    measured_host = sum(step.host_end - step.host_start for step in trace.steps)
    share = min(1.0, trace.step_seconds * len(trace.steps) / measured_host) if measured_host else 0.0
    return max(total, share * host_total) / len(trace.steps)


def _follows(measured: float, conditions: Sequence[_Condition]) -> float:
    """When something happens that was `measured` after these conditions. The last of them explains all of its delay."""
    last = max(conditions).moment
    times = (each.replayed + min(measured - each.measured, least) for each, least in conditions)
    return max(last.replayed + measured - last.measured, *times)


class _Replay:
    def __init__(self, start: float, seconds: Mapping[ProfiledKernel, float], added: AddedWork) -> None:
        self.host_delay = 0.0
        self._seconds, self._added = seconds, added
        self._origin = _Moment(start, start)
        self._ends: dict[tuple[int, int], list[_Moment]] = defaultdict(list)  # by stream
        self._added_ends: dict[ProfiledKernel, float] = {}
        self._computed = self._origin  # the end of the latest kernel that computes
        self._opens_step = True

    def run(self, step: ProfiledStep) -> float:
        """Gives the time at which both the host and the device have finished it."""
        self._opens_step = True
        finished, previous_launch = self._origin.replayed, None
        for event in self._in_host_order(step):
            if isinstance(event, RuntimeCall):
                self._wait(event)
                continue
            launched = None
            if launch := event.launch:
                launched = _Moment(launch.start, launch.start + self.host_delay)
                if launch is not previous_launch and self._is_blocked(event, launch):
                    self._wait(launch)
                    launched = _Moment(launch.end, launch.end + self.host_delay)
                previous_launch = launch
            finished = max(finished, self._launch(event, launched))
        return max(finished, step.host_end + self.host_delay)

    def _in_host_order(self, step: ProfiledStep) -> Iterable[ProfiledKernel | RuntimeCall]:
        events: list[tuple[float, ProfiledKernel | RuntimeCall]] = []
        latest: dict[int, float] = {}
        for kernel in (*step.kernels, *self._added.by_step.get(step, ())):
            launched = kernel.launch.start if kernel.launch else min(kernel.start, step.host_end)
            # Two threads may launch to one stream, which runs in an order of its own.
            latest[kernel.stream] = max(launched, latest.get(kernel.stream, launched))
            events.append((latest[kernel.stream], kernel))
        # Nothing that launches kernels stands still for a wait of the loader's or a watchdog's thread.
        working = {kernel.launch.thread for kernel in step.kernels if kernel.launch and kernel.kind == "compute"}
        events += [(call.start, call) for call in step.syncs if call.thread in working]
        return [event for _, event in sorted(events, key=itemgetter(0))]

    def _launch(self, kernel: ProfiledKernel, launched: _Moment | None) -> float:
        ends = self._ends[kernel.device, kernel.stream]
        conditions = [_Condition(ends[-1] if ends else self._origin, _GAP_SECONDS)]
        if launched:
            conditions.append(_Condition(launched, _LAUNCH_SECONDS))
        if kernel.kind == "collective" and self._computed.measured <= kernel.start:
            conditions.append(_Condition(self._computed, _GAP_SECONDS))
        ready = max(conditions).moment.measured
        if kernel.start - ready > _CLOCKS_APART_SECONDS:  # it may have waited for another stream
            conditions += [
                _Condition(end, _GAP_SECONDS) for end in self._ended_by(kernel.start) if end.measured > ready
            ]
        if self._opens_step and kernel.kind == "compute":
            conditions += [_Condition(end, _GAP_SECONDS) for end in self._ended_by(kernel.start)]
            self._opens_step = False
        start = _follows(kernel.start, conditions)
        if needed := self._added.awaited_by.get(kernel):
            start = max(start, self._added_ends.get(needed, start))
        end = _Moment(kernel.end, start + self._seconds.get(kernel, kernel.seconds))
        ends.append(end)
        if kernel.kind == "compute":
            self._computed = end
        elif kernel.kind == "collective":
            self._added_ends[kernel] = end.replayed
        return end.replayed

    def _wait(self, call: RuntimeCall) -> None:
        conditions = [_Condition(_Moment(call.start, call.start + self.host_delay), _LAUNCH_SECONDS)]
        conditions += [_Condition(end, _LAUNCH_SECONDS) for end in self._ended_by(call.end + _CLOCKS_APART_SECONDS)]
        self.host_delay = _follows(call.end, conditions) - call.end

    def _ended_by(self, time: float) -> list[_Moment]:
        """On each stream of the trace, the last work that had ended by then."""
        found = []
        for (_, stream), ends in self._ends.items():
            if stream != ADDED_STREAM and (count := bisect_right(ends, time, key=itemgetter(0))):
                found.append(ends[count - 1])
        return found

    def _is_blocked(self, kernel: ProfiledKernel, launch: RuntimeCall) -> bool:
        if launch.end - launch.start < _BLOCKED_SECONDS or kernel.start < launch.end:
            return False
        ends = self._ends[kernel.device, kernel.stream]
        return len(ends) > _FULL_QUEUE and ends[-_FULL_QUEUE].measured > launch.end
