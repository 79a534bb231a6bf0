"""Choosing how far a loop may skip: up to the next iteration that could show something new."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from math import ceil
from typing import NamedTuple

from runcast.sources.emulation.ahead import probes
from runcast.sources.emulation.ahead.conditions import Sides, periods_until_change, stance
from runcast.sources.emulation.ahead.followed_loop import Drift, FollowedLoop

_MOST_AIMS = 2  # in one run of a loop, at a condition that does not change where it should
_REPEATS_TRIED = 2  # of a change that builds on the last, before it is taken to leave the steps alike


class Stop(NamedTuple):
    periods: int  # 1 is the next, so that nothing is skipped
    condition: int | None = None

    @property
    def is_a_change(self) -> bool:
        """Whether things stay as they are until then."""
        if self.condition is None:
            return False
        condition = probes.CONDITIONS[self.condition]
        return condition.accumulates or condition.operator not in ("cap", "%")


class Stops:
    def __init__(self) -> None:
        self._first_stances: dict[int, Hashable] = {}
        self._changed: set[int] = set()  # the conditions that have been seen both ways
        self._visits: Counter[int] = Counter()
        self._changes_at_visit: dict[int, int] = {}

    def observe(self, conditions: Mapping[int, Sides]) -> None:
        for number, sides in conditions.items():
            now = stance(number, sides)
            if self._first_stances.setdefault(number, now) != now:
                self._changed.add(number)

    def visit(self, loop: FollowedLoop, stop: Stop) -> None:
        if stop.condition is None:
            return
        self._visits[stop.condition] += 1
        self._changes_at_visit[stop.condition] = loop.snapshots[-1].changes
        if probes.CONDITIONS[stop.condition].operator not in ("%", "in"):
            loop.aims[stop.condition] = loop.aims.get(stop.condition, 0) + 1

    def at_conditions(self, loop: FollowedLoop, drift: Drift) -> Iterator[Stop]:
        for number, periods in _changes(loop, drift):
            condition = probes.CONDITIONS[number]
            may_end_it = condition.leaves is not None or (loop.length is None and condition.operator != "%")
            is_wanted = may_end_it or number not in self._changed or self._still_builds_up(number, loop)
            if is_wanted and loop.aims.get(number, 0) < _MOST_AIMS:
                yield Stop(periods, number)
            elif condition.may_start_late and loop.length is not None:
                interval = loop.snapshots[-1].conditions[number].right / drift.slopes[number].left
                if (to_spare := (loop.length - loop.iterations) // drift.iterations - periods) >= 0:
                    yield Stop(ceil(periods + to_spare // interval * interval))  # its last iteration

    def _still_builds_up(self, number: int, loop: FollowedLoop) -> bool:
        if not probes.CONDITIONS[number].accumulates:
            return False
        return self._visits[number] < _REPEATS_TRIED or self._changes_at_visit[number] < loop.snapshots[-1].changes

    def for_a_sample(self, loop: FollowedLoop, drift: Drift, periods: int) -> Stop:
        """A stop about so many periods on, at a multiple of the longest interval, where the script does the most."""
        intervals = intervals_of(loop, drift)
        rare = [first for interval, first in intervals if interval > periods and first <= periods]
        due = [(interval, first) for interval, first in intervals if first <= periods]
        if rare or not due:
            return Stop(min(rare, default=periods))
        interval, first = max(due)
        return Stop(ceil(first + (periods - first) // interval * interval))


def intervals_of(loop: FollowedLoop, drift: Drift) -> list[tuple[float, int]]:
    """For each periodic condition, the periods between two of its iterations, and those until the next."""
    sides = loop.snapshots[-1].conditions
    periodic = (pair for pair in _changes(loop, drift) if probes.CONDITIONS[pair[0]].operator == "%")
    return [(sides[number].right / drift.slopes[number].left, first) for number, first in periodic]


def _changes(loop: FollowedLoop, drift: Drift) -> Iterator[tuple[int, int]]:
    """Each condition that will change, and in how many periods."""
    conditions = loop.snapshots[-1].conditions
    for number in sorted(drift.slopes.keys() & conditions.keys()):
        if periods := periods_until_change(number, conditions[number], drift.slopes[number]):
            yield number, periods
