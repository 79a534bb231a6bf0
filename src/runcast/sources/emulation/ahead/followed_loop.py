"""One run of a loop in the script, and its drift: how far its iterations move things on."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple

from runcast.sources.emulation.ahead.conditions import Sides
from runcast.sources.emulation.ahead.counters import ScriptCounter
from runcast.sources.emulation.ahead.growth import Holding, Kept
from runcast.sources.emulation.ahead.iterators import length_of
from runcast.sources.emulation.ahead.probes import LoopSite


class Snapshot(NamedTuple):
    """How things stood at the start of an iteration that follows a step. A period lies between two of these."""

    iteration: int
    position: int
    changes: int  # how often a step had differed from the one before
    conditions: dict[int, Sides]
    counters: dict[Hashable, ScriptCounter]
    kept: Kept


class Drift(NamedTuple):
    """What one period adds."""

    iterations: int
    steps: int  # 0 in an evaluation
    slopes: dict[int, Sides]
    counters: dict[Hashable, int]
    compounds: bool  # some counter is multiplied, and so cannot be moved on


@dataclass(eq=False)
class FollowedLoop:
    site: LoopSite
    iterator: Iterator[Any]
    length: int | None
    is_counting: bool  # its items are only numbers, or it has none
    snapshots: list[Snapshot] = field(default_factory=list)
    iterations: int = 0  # begun or skipped
    iteration_start: int = 0  # the position at which the latest began
    progress: int = 0  # the calls and passes that had run by then
    has_steps: bool = False
    has_skipped: bool = False  # at its latest snapshot
    is_behind: bool = False  # its iterator may have more items left than it has iterations
    is_over: bool = False  # it has run out of items, or is to get no more
    pulls_steps: bool = False  # they run inside its iterator
    stop: int | None = None  # the condition at whose change its latest skip ended
    model: str | None = None  # the path of the one that its latest iteration called
    aims: dict[int, int] = field(default_factory=dict)  # how often it has skipped to each condition

    @property
    def history(self) -> list[Holding]:
        return [Holding(snapshot.iteration, snapshot.position, snapshot.kept) for snapshot in self.snapshots]

    @classmethod
    def over(cls, site: LoopSite, items: Iterable[Any] | None) -> "FollowedLoop":
        """`items` is None for a `while` loop."""
        if items is None:
            return cls(site, repeat(None), None, is_counting=True)
        iterator = iter(items)
        return cls(site, iterator, length_of(items, iterator), is_counting=isinstance(items, range))


class Iterations:
    """What the script iterates over. Python drops it the moment that the loop is left, in whatever way."""

    def __init__(
        self,
        loop: FollowedLoop,
        next_item: Callable[[FollowedLoop], Any],
        on_leave: Callable[[FollowedLoop], None],
    ) -> None:
        self._loop, self._next_item, self._on_leave = loop, next_item, on_leave

    def __iter__(self) -> "Iterations":
        return self

    def __next__(self) -> Any:
        return self._next_item(self._loop)

    def __del__(self) -> None:
        self._on_leave(self._loop)
        self._loop.iterator = iter(())
