"""Three streams: the host launches kernels, the device runs them, and some collectives run behind the rest.

Predictions and the fit both follow this one timeline. Once its critical path is known, a time is linear in all costs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runcast.runtimes.kernels import DTYPE_BYTES, Collective, ExpertExchange, Kernel
from runcast.runtimes.layout import Layout
from runcast.runtimes.lower import Lowered
from runcast.runtimes.schedule import Indices, KernelIndex, Schedule
from runcast.step.costs.cost_model import Array, HostCosts

Flags = NDArray[np.bool_]


class Waits(NamedTuple):
    """For each run of collectives behind the launches: how long the device waits for it, and what makes that up."""

    seconds: Array
    awaited: Flags  # of each collective: the wait is their time,
    meanwhile: tuple[Indices, Indices]  # less that of the launches from the first of these up to the second
    hidden: Array  # of each schedule: the time of the collectives that nothing waits for,
    hidden_bytes: Array  # and what they send

    def slowing_seconds(self, host: HostCosts) -> Array:
        """Of each schedule: what its launches lose to the collectives beside them."""
        return host.overlap_share * self.hidden + host.overlap_byte * self.hidden_bytes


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
        self.kernels, numbers = _shared_kernels(steps)
        self.schedules: list[Schedule] = [schedule for step in steps for schedule in step.schedules]
        self.step_of = np.repeat(np.arange(len(steps)), [len(step.schedules) for step in steps])
        sizes = [len(schedule.kernel) for schedule in self.schedules]
        self.starts = np.concatenate(([0], np.cumsum(sizes)))
        self.schedule_of = np.repeat(np.arange(len(sizes)), sizes)
        self._numbers = [numbers[step] for step in self.step_of]  # by schedule: its kernels among `kernels`
        self.kernel = np.concatenate(
            [own[each.kernel] for each, own in zip(self.schedules, self._numbers, strict=True)]
        )
        self.ends = np.concatenate(
            [start + each.waits for each, start in zip(self.schedules, self.starts, strict=False)]
        )
        self._list_background()
        self._pipelines = [
            (step.target.layout, np.flatnonzero(self.step_of == number))
            for number, step in enumerate(steps)
            if step.target.layout.pp > 1 and step.schedules[0].phase == "train"
        ]
        # For each launch: whether it pays its kernel's own host time, and how often it pays the first of HostCosts.
        work = np.concatenate([each.host_work for each in self.schedules], axis=1)
        self.dispatched, self.host_work = work[0], work[1:]
        self.idle_work = np.zeros((len(self.schedules), len(HostCosts._fields)))
        for number, schedule in enumerate(self.schedules):
            for name in schedule.idle:
                self.idle_work[number, HostCosts._fields.index(name)] += 1

    def _list_background(self) -> None:
        """One entry for each collective behind the launches. `runs` has the first of each run of them."""
        schedule, kernel, after, until, sizes = [], [], [], [], []
        for number, (each, own, start) in enumerate(zip(self.schedules, self._numbers, self.starts, strict=False)):
            for overlap in each.overlaps:
                sizes.append(len(overlap.kernel))
                schedule.append(np.full(sizes[-1], number))
                kernel.append(own[overlap.kernel])
                after.append(start + overlap.after)
                until.append(np.full(sizes[-1], start + overlap.until))
        self.behind_schedule, self.behind_kernel = _joined(schedule), _joined(kernel)
        self._sent_bytes = np.array([*map(sent_bytes, self.kernels)])[self.behind_kernel]
        self._after, self._until = _joined(after), _joined(until)
        self._sizes = np.array(sizes, np.int64)
        self.runs = np.cumsum(self._sizes) - self._sizes

    @cached_property
    def launch_runs(self) -> Array:
        """How often each launch runs in its schedule. In a serving engine's step, one may stand for many."""
        return np.concatenate(
            [each.engine_step.runs if each.engine_step else np.ones(len(each.kernel)) for each in self.schedules]
        )

    def follow(self, seconds: Array, host_seconds: Array, host: HostCosts, factors: Array | None = None) -> Path:
        """`seconds` and `host_seconds` are those of `kernels`. `factors` multiply the time of each launch."""
        device = seconds[self.kernel] if factors is None else seconds[self.kernel] * factors
        launch = self.dispatched * host_seconds[self.kernel]
        for work, cost in zip(self.host_work, host, strict=False):
            launch += work * cost
        on_device, on_host = critical_path(launch, device, self.ends)
        critical = np.where(on_device, device, 0) + np.where(on_host, launch, 0)
        waits, count = self._waits(seconds[self.behind_kernel], critical, host), len(self.schedules)
        total = self.idle_work @ np.array(host) + np.bincount(self.schedule_of, critical, count)
        total += np.bincount(self.behind_schedule[self.runs], waits.seconds, count) + waits.slowing_seconds(host)
        repeats, bubble = np.array([schedule.repeats for schedule in self.schedules], float), np.zeros(count)
        for layout, own in self._pipelines:
            repeats[own], bubble[own] = pipeline_repeats(layout, [self.schedules[each] for each in own], total[own])
        return Path(device, launch, on_device, on_host, waits, total, repeats, bubble)

    def _waits(self, seconds: Array, critical: Array, host: HostCosts) -> Waits:
        """Each collective starts when its launch is done and the one before it has ended.

        Those that are awaited slow the launches too, but that only shortens the wait by as much.
        """
        count = len(self.schedules)
        if not len(seconds):
            return Waits(seconds, seconds > 0, (self.runs, self.runs), np.zeros(count), np.zeros(count))
        launches_done, positions = np.cumsum(critical), np.arange(len(seconds))
        # How late the run would end if the link were never idle from this collective on.
        lateness = launches_done[self._after] + self._remaining(seconds) - launches_done[self._until]
        slowing = host.overlap_share * seconds + host.overlap_byte * self._sent_bytes
        past_slowed = lateness - self._remaining(slowing)
        latest = np.maximum.reduceat(past_slowed, self.runs)
        decides = past_slowed == np.repeat(latest, self._sizes)
        first_awaited = np.maximum.reduceat(np.where(decides, positions, 0), self.runs)
        is_late = latest > 0
        awaited = positions >= np.repeat(np.where(is_late, first_awaited, len(seconds)), self._sizes)
        stop = self._until[first_awaited] + 1
        start = np.where(is_late, self._after[first_awaited] + 1, stop)
        hidden, hidden_bytes = (
            np.bincount(self.behind_schedule, np.where(awaited, 0, each), count).astype(float)
            for each in (seconds, self._sent_bytes)
        )
        return Waits(np.where(is_late, lateness[first_awaited], 0), awaited, (start, stop), hidden, hidden_bytes)

    def _remaining(self, amounts: Array) -> Array:
        """For each collective behind the launches: its amount, and those of the later ones in its run."""
        so_far = np.cumsum(amounts)
        return np.asarray(np.repeat(so_far[self.runs + self._sizes - 1], self._sizes) - so_far + amounts)


def sent_bytes(kernel: Kernel) -> float:
    """What one device sends to others. Copies to the host have engines of their own, and do not count."""
    if isinstance(kernel, ExpertExchange):
        return kernel.tokens * kernel.hidden * DTYPE_BYTES[kernel.dtype] * min(kernel.chosen, kernel.devices - 1)
    if not isinstance(kernel, Collective) or kernel.kind in ("offload", "host_update"):
        return 0.0
    if kernel.kind == "send":
        return kernel.size_bytes
    rounds = 2 if kernel.kind == "all_reduce" else 1
    return rounds * kernel.size_bytes * (1 - 1 / max(kernel.devices, 1))


def _shared_kernels(steps: Sequence[Lowered]) -> tuple[tuple[Kernel, ...], list[Indices]]:
    """The distinct kernels of all the steps, and where each step's own are among them."""
    if len(steps) == 1:
        return steps[0].kernels, [np.arange(len(steps[0].kernels))]
    index = KernelIndex(())
    numbers: list[Indices] = [np.array(index.numbers(step.kernels), np.int64) for step in steps]
    return tuple(index.kernels), numbers


def _joined(arrays: Sequence[Indices]) -> Indices:
    return np.concatenate(arrays) if arrays else np.zeros(0, np.int64)


def pipeline_repeats(layout: Layout, schedules: Sequence[Schedule], seconds: Array) -> tuple[Array, Array]:
    """How often each schedule lies on the critical path, and how much of that is the bubble.

    The slowest stage runs every micro-batch, and waits for one to go through all the others and back. Interleaving
    cuts that wait. The schedules come in pairs: a stage's last micro-batch, then one of its earlier ones.
    """
    micro_batch_seconds = seconds[1::2]
    update_seconds = seconds[0::2] - micro_batch_seconds
    slowest, longest_update = 2 * int(micro_batch_seconds.argmax()) + 1, 2 * int(update_seconds.argmax())
    other_stages = np.array([0 if each.updates else len(each.ranks) for each in schedules], float)
    other_stages[slowest] -= 1
    bubble = other_stages / layout.virtual_stages
    repeats = bubble.copy()
    repeats[slowest] += layout.accumulate
    # The update alone is the last micro-batch less an earlier one.
    repeats[longest_update] += 1
    repeats[longest_update + 1] -= 1
    return repeats, bubble


def critical_path(launch: Array, device: Array, ends: Indices) -> tuple[Flags, Flags]:
    """Which launches' device time, and which launches' host time, add up to the whole. The host waits after `ends`.

    Between two waits, the path follows the host up to the last launch that finds the device idle, then the device.
    """
    if not len(ends):
        return np.zeros(0, bool), np.zeros(0, bool)
    lead = np.cumsum(launch - device) + device
    starts, positions = np.concatenate(([0], ends[:-1] + 1)), np.arange(len(lead))
    finds_idle = lead == np.repeat(np.maximum.reduceat(lead, starts), ends - starts + 1)
    last_idle = np.repeat(np.maximum.reduceat(np.where(finds_idle, positions, 0), starts), ends - starts + 1)
    return positions >= last_idle, positions <= last_idle
