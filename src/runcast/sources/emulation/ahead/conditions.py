"""When a script's conditions will next come out differently, such as `step % 500 == 0` or `epoch >= 3`."""

import operator
from collections.abc import Hashable, Mapping
from math import ceil
from typing import Any, NamedTuple

from runcast.sources.emulation.ahead import probes

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Sides(NamedTuple):
    left: float
    right: Any  # a number, or the members of a collection


def read_conditions() -> dict[int, Sides]:
    """The sides of the conditions that can be foreseen, by their numbers.

    Tests of a collection's length are left out, since it does not grow while iterations are skipped.
    """
    seen, found = probes.SEEN, {}
    for number, left in list(seen.left.items()):
        right, is_scheduled = seen.right.get(number), probes.CONDITIONS[number].is_scheduled
        if left is not None and right is not None and is_scheduled and number not in seen.measured:
            found[number] = Sides(left - (seen.remainders.get(number) or 0), right)
    return found


def slopes_between(before: Mapping[int, Sides], after: Mapping[int, Sides]) -> dict[int, Sides]:
    """How far each side has moved, for the conditions that did."""
    slopes = {}
    for number in before.keys() & after.keys():
        condition, old, new = probes.CONDITIONS[number], before[number], after[number]
        slope = Sides(new.left - old.left, 0 if condition.operator == "in" else new.right - old.right)
        ends_by_a_measure = condition.leaves is not None and any(each and isinstance(each, float) for each in slope)
        if any(slope) and not ends_by_a_measure:
            slopes[number] = slope
    return slopes


def stance(number: int, sides: Sides) -> Hashable:
    """A value that changes once the condition has come out the other way."""
    sign = probes.CONDITIONS[number].operator
    if sign == "in":
        return None
    if sign == "%":
        return sides.left // sides.right if sides.right else None
    if sign in _ORDERINGS:
        return bool(_ORDERINGS[sign](*sides))
    return sides.left < sides.right, sides.left > sides.right


def periods_until_change(number: int, sides: Sides, slope: Sides) -> int | None:
    """In how many periods the condition changes: 1 for the next period, and None if it never does."""
    sign = probes.CONDITIONS[number].operator
    try:
        if sign == "%":
            is_regular = slope.left > 0 and sides.right > 0 and not slope.right
            return ceil((sides.right - sides.left % sides.right) / slope.left) if is_regular else None
        if sign == "in":
            ahead = [ceil((member - sides.left) / slope.left) for member in sides.right]
            return min((periods for periods in ahead if periods > 0), default=None)
        meeting = ceil((sides.right - sides.left) / (slope.left - slope.right))
    except (ArithmeticError, ValueError):  # they keep their distance, or one is infinite
        return None
    if sign not in _ORDERINGS:
        return meeting if meeting > 0 else None
    for periods in (meeting, meeting + 1):
        later = Sides(sides.left + periods * slope.left, sides.right + periods * slope.right)
        if periods > 0 and stance(number, later) != stance(number, sides):
            return periods
    return None
