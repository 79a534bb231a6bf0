"""Skipping the iterations of a script's own loop that only add to the gradients, up to the one that updates."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from time import perf_counter

from runcast.sources.emulation.ahead import probes
from runcast.sources.emulation.ahead.conditions import Sides, periods_until_change, read_conditions, slopes_between
from runcast.sources.emulation.ahead.counters import ScriptCounter, advance_counters, read_counters
from runcast.sources.emulation.ahead.followed_loop import FollowedLoop
from runcast.sources.emulation.ahead.iterators import skip
from runcast.sources.emulation.ahead.micro_batches import MicroBatches, PassLog
from runcast.sources.emulation.ahead.probes import LoopSite
from runcast.sources.emulation.ahead.step_log import Skip, StepLog

# A loop's first skip starts later than the others. An update that comes by a count of its own cannot meet both.
_BEFORE_FIRST_SKIP = 6
_SECONDS_OF_DATA = 0.25  # that one skip may spend on passing over items


@dataclass(eq=False)
class _Accumulation:
    """One loop's part in the current step."""

    micro_batches: MicroBatches
    conditions: dict[int, Sides] = field(default_factory=dict)
    counters: dict[Hashable, ScriptCounter] = field(default_factory=dict)
    slopes: dict[int, Sides] = field(default_factory=dict)  # by iteration
    moved: dict[Hashable, int] = field(default_factory=dict)
    visited: set[int] = field(default_factory=set)  # periodic conditions that came round, and brought no update
    expects_update: bool = True  # in the iteration that is running


class AccumulatingLoops:
    def __init__(self, passes: PassLog, steps: StepLog) -> None:
        self._passes, self._steps = passes, steps
        self.reset()

    def reset(self) -> None:
        self._running: dict[FollowedLoop, _Accumulation] = {}
        self._inner: set[LoopSite] = set()  # an update was seen to follow their end
        self._foreseen: Counter[LoopSite] = Counter()  # how many updates came where they were expected
        self._unforeseen: set[LoopSite] = set()  # an early one came elsewhere, so these run in full
        self._left: tuple[LoopSite, int] | None = None  # the latest that ended, and the passes by then
        # For each step with a skip: where it ended, and how many passes it was taken to have.
        self._shortened: dict[LoopSite, list[tuple[int, int]]] = defaultdict(list)

    def on_enter(self, loop: FollowedLoop) -> None:
        self._running[loop] = _Accumulation(MicroBatches(self._passes))

    def on_leave(self, loop: FollowedLoop) -> None:
        own = self._running.pop(loop, None)
        if own is not None and own.micro_batches.is_current and own.micro_batches.run == loop.iterations > 1:
            self._left = (loop.site, len(self._passes.passes))

    def on_update(self) -> None:
        """Call it before the log of passes is told."""
        passes = self._passes.passes[self._passes.since_update :]
        if self._left is not None and self._left[1] == len(self._passes.passes):
            self._inner.add(self._left[0])
        for site in self._unforeseen if passes else ():  # this step ran in full, and shows how many were skipped
            for position, taken in self._shortened.pop(site, ()):
                self._steps.skips.append(Skip(position, max(0, round(taken / len(passes)) - 1), True))
        for loop, own in self._running.items():
            if not own.micro_batches.is_current or own.micro_batches.run < 2:
                continue
            if own.micro_batches.skipped:
                taken = round(sum(each.times for each in passes))
                self._shortened[loop.site].append((self._passes.recorder.position(), taken))
            if own.expects_update:
                self._foreseen[loop.site] += 1
            elif self._foreseen[loop.site] < 2:
                self._unforeseen.add(loop.site)
                own.micro_batches.take_back()

    def on_iteration(self, loop: FollowedLoop) -> None:
        """Call it between two iterations."""
        own = self._running.get(loop)
        if own is None or not own.micro_batches.is_current:
            self.on_enter(loop)
        elif loop.site not in self._unforeseen and own.micro_batches.end_one():
            self._measure(own)
            if own.micro_batches.run > 1:
                self._skip_ahead(loop, own)

    def _measure(self, own: _Accumulation) -> None:
        conditions, counters = read_conditions(), read_counters()
        if not own.micro_batches.skipped:
            own.slopes = slopes_between(own.conditions, conditions)
            linear = (key for key in counters.keys() & own.counters.keys() if counters[key].is_linear)
            own.moved = {key: counters[key].value - own.counters[key].value for key in linear}
        own.conditions, own.counters = conditions, counters

    def _skip_ahead(self, loop: FollowedLoop, own: _Accumulation) -> None:
        changes = _changes(own)
        deciding = [changes[number] for number in changes if probes.CONDITIONS[number].may_bring_update]
        stops = [*changes.values(), *([] if loop.length is None else [loop.length - loop.iterations])]
        own.expects_update = 1 in deciding or loop.iterations + 1 == loop.length
        is_inner = loop.site.precedes_update or loop.site in self._inner
        is_known = is_inner or loop.site in self._foreseen
        has_run_enough = own.micro_batches.are_sampled and (is_known or own.micro_batches.run >= _BEFORE_FIRST_SKIP)
        if not has_run_enough or not stops or not (is_inner or deciding):
            return
        next_stop = min(stops)
        if next_stop > 2:
            self._pass_over(loop, own, next_stop - 1)
            own.expects_update = next_stop in deciding or loop.iterations + 1 == loop.length
        elif next_stop == 2:
            return
        own.visited.update(each for each in changes if changes[each] == next_stop and _is_periodic(each))

    def _pass_over(self, loop: FollowedLoop, own: _Accumulation, count: int) -> None:
        with self._passes.recorder.discarding():
            loop.iterator, found = skip(loop.iterator, count, perf_counter() + _SECONDS_OF_DATA)
        if found is not None:
            count, loop.is_over = found, True
        loop.iterations, loop.is_behind = loop.iterations + count, True
        advance_counters({key: amount * count for key, amount in own.moved.items()})
        own.micro_batches.skip(count)


def _is_periodic(number: int) -> bool:
    return probes.CONDITIONS[number].operator == "%"


def _changes(own: _Accumulation) -> dict[int, int]:
    """By condition, the next iteration that has to run for its sake. 1 is the very next."""
    changes = {}
    for number in own.slopes.keys() & own.conditions.keys() - own.visited:
        if iterations := periods_until_change(number, own.conditions[number], own.slopes[number]):
            # A `while` loop's last iteration is the one before its test fails.
            changes[number] = max(1, iterations - 1) if probes.CONDITIONS[number].comes_first else iterations
    return changes
