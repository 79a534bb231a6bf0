"""Three streams: the host launches kernels, the device runs them, and some collectives run behind the rest.

Predictions and the fit both follow this one timeline. Once its critical path is known, a time is linear in all costs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runcast.runtimes.kernels import Kernel
from runcast.runtimes.layout import Layout
from runcast.runtimes.lower import Lowered
from runcast.runtimes.schedule import Indices, Schedule
from runcast.step.costs.cost_model import Array, HostCosts

Flags = NDArray[np.bool_]


class Waits(NamedTuple):
    """For each run of collectives behind the launches: how long the device waits for it, and what makes that up."""

    seconds: Array
    awaited: Flags  # of each collective: the wait is their time,
    meanwhile: tuple[Indices, Indices]  # less that of the launches from the first of these up to the second
    hidden: Array  # of each schedule: the collectives' time that nothing waits for


@dataclass(frozen=True, slots=True)
class Path:
    """The critical path through one run of each schedule."""

    device: Array  # seconds of each launch
    launch: Array  # the same on the host
    on_device: Flags
    on_host: Flags
    waits: Waits
    seconds: Array  # of each schedule
    repeats: Array  # of each schedule: how often it lies on its step's critical path
    bubble: Array  # the part of those repeats during which the slowest stage of a pipeline idles


class Timeline:
    """The launches of any number of steps, end to end."""

    def __init__(self, steps: Sequence[Lowered]) -> None:
        self.steps = steps
        numbers: dict[Kernel, int] = {}
        own = [np.array([numbers.setdefault(each, len(numbers)) for each in step.kernels], np.int64) for step in steps]
        self.kernels = tuple(numbers)
        self.schedules: list[Schedule] = [schedule for step in steps for schedule in step.schedules]
        self.step_of = np.repeat(np.arange(len(steps)), [len(step.schedules) for step in steps])
        sizes = [len(schedule.kernel) for schedule in self.schedules]
        self.starts = np.concatenate(([0], np.cumsum(sizes)))
        self.schedule_of = np.repeat(np.arange(len(sizes)), sizes)
        placed = list(zip(self.schedules, self.step_of, self.starts, strict=False))
        self.kernel = np.concatenate([own[step][each.kernel] for each, step, _ in placed])
        self.ends = np.concatenate([start + each.waits for each, _, start in placed])
        overlaps = [
            (
                np.full(len(each.kernel), number),
                own[step][each.kernel],
                start + each.after,
                np.full(len(each.kernel), start + each.until),
            )
            for number, (schedule, step, start) in enumerate(placed)
            for each in schedule.overlaps
        ]
        # One entry for each collective behind the launches. `runs` has the first of each run.
        columns = [np.concatenate(column) for column in zip(*overlaps, strict=True)] or [np.zeros(0, np.int64)] * 4
        self.behind_schedule, self.behind_kernel, self._after, self._until = columns
        self._sizes = np.array([len(each[0]) for each in overlaps], np.int64)
        self.runs = np.cumsum(self._sizes) - self._sizes
        self._pipelines = [
            (step.target.layout, np.flatnonzero(self.step_of == number))
            for number, step in enumerate(steps)
            if step.target.layout.pp > 1 and step.schedules[0].phase == "train"
        ]
        # For each launch: whether it pays its kernel's own host time, and how often it pays the first of HostCosts.
        work = np.concatenate([each.host_work for each in self.schedules], axis=1)
        self.dispatched, self.host_work = work[0], work[1:]
        self.idle_work = np.array(
            [[each.idle.count(name) for name in HostCosts._fields] for each in self.schedules], dtype=float
        )

    def follow(self, seconds: Array, host_seconds: Array, host: HostCosts, factors: Array | None = None) -> Path:
        """`seconds` and `host_seconds` are those of `kernels`. `factors` multiply the time of each launch."""
        device = seconds[self.kernel] if factors is None else seconds[self.kernel] * factors
        launch = self.dispatched * host_seconds[self.kernel]
        for work, cost in zip(self.host_work, host, strict=False):
            launch += work * cost
        on_device, on_host = critical_path(launch, device, self.ends)
        critical = device * on_device + launch * on_host
        waits, count = self._waits(seconds[self.behind_kernel], critical), len(self.schedules)
        total = self.idle_work @ np.array(host) + np.bincount(self.schedule_of, critical, count)
        total += np.bincount(self.behind_schedule[self.runs], waits.seconds, count) + host.overlap_share * waits.hidden
        repeats, bubble = np.array([schedule.repeats for schedule in self.schedules], float), np.zeros(count)
        for layout, own in self._pipelines:
            repeats[own], bubble[own] = pipeline_repeats(layout, [self.schedules[each] for each in own], total[own])
        return Path(device, launch, on_device, on_host, waits, total, repeats, bubble)

    def _waits(self, seconds: Array, critical: Array) -> Waits:
        """Each collective starts when its launch is done and the one before it has ended."""
        if not len(seconds):
            return Waits(seconds, seconds > 0, (self.runs, self.runs), np.zeros(len(self.schedules)))
        done, sent, positions = np.cumsum(critical), np.cumsum(seconds), np.arange(len(seconds))
        remaining = np.repeat(sent[self.runs + self._sizes - 1], self._sizes) - sent + seconds
        late = done[self._after] + remaining - done[self._until]
        latest = np.maximum.reduceat(late, self.runs)
        first = np.maximum.reduceat(positions * (late == np.repeat(latest, self._sizes)), self.runs)
        awaited = positions >= np.repeat(np.where(latest > 0, first, len(seconds)), self._sizes)
        stop = self._until[first] + 1
        waited, count = latest.clip(0), len(self.schedules)
        hidden = np.bincount(self.behind_schedule[self.runs], remaining[self.runs] - waited, count)
        return Waits(waited, awaited, (np.where(latest > 0, self._after[first] + 1, stop), stop), hidden.astype(float))


def pipeline_repeats(layout: Layout, schedules: Sequence[Schedule], seconds: Array) -> tuple[Array, Array]:
    """The slowest stage runs every micro-batch, and waits for one to go through all the others and back.

    Interleaving cuts that wait. The schedules come in pairs: a stage's last pass, then one of its earlier ones.
    """
    passes, updates = seconds[1::2], seconds[0::2] - seconds[1::2]
    slowest, last = 2 * int(passes.argmax()) + 1, 2 * int(updates.argmax())
    bubble = np.array([len(each.ranks) * (not each.updates) for each in schedules], float)
    bubble[slowest] -= 1
    repeats = bubble / layout.virtual_stages
    repeats[slowest] += layout.accumulate
    repeats[last : last + 2] += (1, -1)
    return repeats, bubble / layout.virtual_stages


def critical_path(launch: Array, device: Array, ends: Indices) -> tuple[Flags, Flags]:
    """Which launches' device time, and which launches' host time, add up to the whole. The host waits after `ends`.

    Between two waits, the path follows the host up to the last launch that finds the device idle, then the device.
    """
    if not len(ends):
        return np.zeros(0, bool), np.zeros(0, bool)
    lead = np.cumsum(launch - device) + device
    starts, positions = np.concatenate(([0], ends[:-1] + 1)), np.arange(len(lead))
    finds_idle = lead == np.repeat(np.maximum.reduceat(lead, starts), ends - starts + 1)
    last_idle = np.repeat(np.maximum.reduceat(positions * finds_idle, starts), ends - starts + 1)
    return positions >= last_idle, positions <= last_idle
