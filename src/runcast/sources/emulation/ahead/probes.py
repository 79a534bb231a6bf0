"""What the rewritten code of a script calls. A probe notes a value, and hands it back as it is.

Workers of the script import this module with its functions, so it needs no torch and works with no one listening.
"""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple

_MOST_MEMBERS = 64


@dataclass(frozen=True, slots=True, eq=False)
class LoopSite:
    file: str
    line: int
    end_line: int
    reads_its_item: bool = True
    acts: bool = False  # it steps an environment, or an optimizer
    simulates: bool = False  # it steps an environment
    precedes_update: bool = False  # it steps no optimizer, and the code after it does


class Condition(NamedTuple):
    """Two numbers that the script holds against each other."""

    operator: str  # a comparison's sign, "in", "%", or "cap" for the arguments of min() and max()
    literals: tuple[bool, bool] = (False, False)  # whether each side is written as a number
    is_scheduled: bool = True  # it depends neither on the clock nor on how well the model learns
    leaves: LoopSite | None = None  # the loop that it may end
    comes_first: bool = False  # it is a `while` loop's own test
    reads_a_counter: bool = False
    may_start_late: bool = False  # it is periodic, and joined to a test of size
    accumulates: bool = False  # it guards a change that builds on the last, such as `batch *= 2`
    may_bring_update: bool = False  # it is periodic, and may say when the optimizer steps


class CounterUpdate(NamedTuple):
    """A statement that makes a value from its last one."""

    is_linear: bool
    is_item: bool  # of a mapping, and not an attribute


@dataclass(slots=True)
class Sightings:
    """The latest values, by the number of their condition or update."""

    left: dict[int, Any] = field(default_factory=dict)
    right: dict[int, Any] = field(default_factory=dict)
    remainders: dict[int, Any] = field(default_factory=dict)  # that a "%" is compared with
    measured: dict[int, int] = field(default_factory=dict)  # the id of the collection whose length a condition limits
    owners: dict[int, tuple[Any, str]] = field(default_factory=dict)  # with the name of the counter that they hold
    compared: int | None = None  # the latest condition
    left_on_schedule: bool = True  # whether the latest test that may end a loop was a matter of counting


LOOPS: list[LoopSite] = []
CONDITIONS: list[Condition] = []
UPDATES: list[CounterUpdate] = []
COUNTED_NAMES: dict[str, dict[str, bool]] = {}  # by file, its variables that count, and whether each does so linearly
SEEN = Sightings()


def follow_nothing(site: LoopSite, items: Iterable[Any] | None) -> Iterable[Any] | None:
    return None


follow: Callable[[LoopSite, Iterable[Any] | None], Iterable[Any] | None] = follow_nothing


def loop(number: int, items: Iterable[Any]) -> Iterable[Any]:
    followed = follow(LOOPS[number], items) if LOOPS and items is not None else None
    return items if followed is None else followed


def iterations(number: int) -> Iterable[Any]:
    """An endless supply of iterations, which stands for a `while` loop's."""
    followed = follow(LOOPS[number], None) if LOOPS else None
    return repeat(None) if followed is None else followed


def _number(value: Any) -> int | float | None:
    if type(value) in (int, float):
        return value
    numpy = sys.modules.get("numpy")  # the script's environment may lack it
    return value.item() if numpy and isinstance(value, numpy.integer | numpy.floating) else None


def left(number: int, value: Any) -> Any:
    SEEN.left[number] = _number(value)
    return value


def right(number: int, value: Any) -> Any:
    SEEN.right[number] = _number(value)
    SEEN.compared = number
    return value


def remainder(number: int, value: Any) -> Any:
    SEEN.remainders[number] = _number(value)
    return value


def members(number: int, value: Any) -> Any:
    is_short = type(value) in (list, tuple, set, frozenset, dict) and len(value) <= _MOST_MEMBERS
    if is_short and SEEN.left[number] is not None:
        SEEN.right[number] = [each for each in value if type(each) is int]
    return value


def measured(number: int, collection: Any) -> Any:
    SEEN.measured[number] = id(collection)
    return collection


def counted(number: int, owner: Any, name: str, value: Any) -> None:
    if type(value) is int:
        SEEN.owners[number] = (owner, name)


def accumulation_counter(name: str) -> Callable[[Any, int], None]:
    """For a library that counts micro-batches in an attribute of this name, and updates at each multiple of a period.

    Call the result with the attribute's owner and the period, whenever it has counted.
    """
    CONDITIONS.append(Condition("%", may_bring_update=True))
    UPDATES.append(CounterUpdate(is_linear=True, is_item=False))
    condition, update = len(CONDITIONS) - 1, len(UPDATES) - 1

    def report(owner: Any, period: int) -> None:
        if period > 1:
            SEEN.left[condition], SEEN.right[condition] = getattr(owner, name), period
            SEEN.owners[update] = (owner, name)

    return report


def before_test() -> None:
    SEEN.compared = None


def after_test(_: None, outcome: Any, is_scheduled: bool) -> Any:
    """The last comparison in a test is the one that decided it."""
    if SEEN.compared is not None and CONDITIONS:
        condition = CONDITIONS[SEEN.compared]
        values = (SEEN.left.get(SEEN.compared), SEEN.right[SEEN.compared])
        counts = any(
            type(each) is int and not literal for each, literal in zip(values, condition.literals, strict=True)
        )
        is_scheduled = condition.is_scheduled and counts
    SEEN.left_on_schedule = is_scheduled
    return outcome
