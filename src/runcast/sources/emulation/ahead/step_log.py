"""The steps that a script has run, and those that were skipped between them."""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise
from math import log2
from typing import NamedTuple

from runcast.sources.emulation.ahead.growth import Holding
from runcast.trace.trace import Call

USUAL_SPREAD = 1.25  # beyond the sizes seen, where batches vary by chance


class Skip(NamedTuple):
    position: int
    steps: int
    ends_at_a_change: bool  # or with their loop, so they are like the step before. Others lie between two steps


def shapes_of(calls: Iterable[Call]) -> frozenset[Hashable]:
    """What tells steps apart: their results' shapes, and attention's window, roughly since data may move it."""
    distinct = set(calls)
    windows = {
        round(2 * log2(window)) for call in distinct if type(window := call.args.get("window")) is int and window > 0
    }
    return frozenset({each.shape for call in distinct for each in call.outputs} | windows)


def varies_by_chance(sizes: Sequence[float]) -> bool:
    """Whether sizes go up and down as those of padded batches do, unlike a ramp or an epoch's short last batch."""
    rises = [after > before for before, after in pairwise(sizes) if after != before]
    return sum(one != other for one, other in pairwise(rises)) >= 2 and len(rises) > len(sizes) / 4


class StepLog:
    def __init__(self, ends: Callable[[], Sequence[int]]) -> None:
        """`ends` gives the position at which each step that has run ended."""
        self.ends = ends
        self.clear()

    def clear(self) -> None:
        self.skips: list[Skip] = []
        self.sizes: list[int] = []  # the elements that each step's backward passes made
        self.kept: list[Holding] = [Holding(0, 0, {})]  # after each of the first steps
        self.changes = 0  # how many steps were unlike all before them
        self._kinds: set[Hashable] = set()

    @property
    def first_steps(self) -> int:
        """How many steps ran before runcast began to look ahead."""
        return len(self.kept) - 1

    def add(self, shapes: Hashable, size: int) -> None:
        if varies_by_chance(self.sizes):
            is_new = not min(self.sizes) / USUAL_SPREAD <= size <= max(self.sizes) * USUAL_SPREAD
        else:
            is_new = bool(self._kinds) and (shapes, size) not in self._kinds
        if is_new:
            self.changes += 1
        self._kinds.add((shapes, size))
        self.sizes.append(size)

    def run_by(self, position: int) -> int:
        return bisect_right(self.ends(), position)

    def taken_by(self, position: int) -> int:
        """How many steps had been run or skipped by this position."""
        return self.run_by(position) + sum(skip.steps for skip in self.skips if skip.position <= position)
