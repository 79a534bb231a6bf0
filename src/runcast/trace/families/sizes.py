"""A workload's size, and how a number in its trace follows from it."""

from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement, product
from math import gcd, prod
from typing import NamedTuple

_OFFSETS = (0, -1, 1, -2, 2, -3, 3)  # as of shifted labels, the last new token or a short convolution's padding


class Size(NamedTuple):
    """A length that the workload does not have is 0."""

    batch: int
    seq: int = 0
    new_tokens: int = 0


class Length(NamedTuple):
    """`seq` times the prompt's length, plus `new_tokens` times the answer's, plus `offset`."""

    seq: int
    new_tokens: int
    offset: int


class Formula(NamedTuple):
    factor: int
    batch_power: int
    lengths: Sequence[Length]  # multiplied together


def value_at(formula: Formula, size: Size) -> int:
    factor, batch_power, lengths = formula
    along_axes = (seq * size.seq + new_tokens * size.new_tokens + offset for seq, new_tokens, offset in lengths)
    return factor * size.batch**batch_power * prod(along_axes)


class FormulaFinder:
    """Finds the formula that gives a number's value at each of some sizes, exactly."""

    def __init__(self, sizes: Sequence[Size], windows: Sequence[int] = ()) -> None:
        """A number may also be how far a length is from one of the `windows`."""
        self._sizes = sizes
        self._by_proportions: dict[tuple[int, ...], Formula] = {}
        for formula in _formulas(windows):
            values = [value_at(formula, size) for size in sizes]
            if min(values) > 0:
                self._by_proportions.setdefault(_proportions(values), formula)

    def through(self, values: Sequence[int]) -> Formula | None:
        if not all(values) or (formula := self._by_proportions.get(_proportions(values))) is None:
            return None
        formula = formula._replace(factor=values[0] // value_at(formula, self._sizes[0]))
        return formula if [value_at(formula, size) for size in self._sizes] == list(values) else None


def _formulas(windows: Sequence[int]) -> Iterator[Formula]:
    """The simplest come first."""
    lengths = [Length(*axis, offset) for offset in _OFFSETS for axis in ((1, 0), (1, 1), (0, 1))]
    for count in range(3):
        for chosen, batch_power in product(combinations_with_replacement(lengths, count), range(3)):
            yield Formula(1, batch_power, chosen)
    for window, length, batch_power in product(windows, lengths, range(2)):
        past = length._replace(offset=length.offset - window)
        yield Formula(1, batch_power, (past,))
        yield Formula(1, batch_power, (Length(*(-part for part in past)),))


def _proportions(values: Sequence[int]) -> tuple[int, ...]:
    common = gcd(*values)
    return tuple(abs(value) // common for value in values)
