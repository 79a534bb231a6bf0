"""The solver of every fit: Levenberg-Marquardt on logarithms, with priors, ranges and a loss that forgives outliers.

An unknown is the logarithm of a factor on what was believed before any measurement, so its prior is centred on 0.
A fit states its `Unknowns` and gives a `Linearisation` at any point. `solve` finds the most probable point.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from scipy.linalg import cho_factor, cho_solve, inv

from runcast.step.costs.cost_model import Array

_TAILS = 3  # the degrees of freedom of a heavy-tailed prior, which is Student's
_LONGEST_MOVE = 1.0
_REWEIGHTINGS = 4
_MOST_DAMPING = 30_000
# A number's range is a steep wall, which starts a little inside it.
_WALL, _WALL_MARGIN = 1e5, 0.01
_NUDGE = 0.02  # of a logarithm, for slopes by finite differences


class Range(NamedTuple):
    """What physics allows the sum of some unknowns, such as a shared factor and one device's own."""

    unknowns: tuple[int, ...]
    low: float
    high: float


class Belief(NamedTuple):
    """A positive number before any measurement."""

    value: float
    least: float
    most: float
    spread: float  # the standard deviation of its logarithm

    def range_of(self, *unknowns: int) -> Range:
        return Range(unknowns, math.log(self.least / self.value), math.log(self.most / self.value))


class Residuals(NamedTuple):
    """Some rows' errors in units of noise, and how they move with the logarithms of the numbers that they read."""

    errors: Array
    weights: Array  # how many independent measurements each row is worth
    slopes: Array  # numbers by rows
    unknowns: Sequence[int]  # those that are a factor on one of the numbers
    number_of: Sequence[int]  # for each of those unknowns, its number's position in `slopes`


class Linearisation(NamedTuple):
    """A fit's rows at one point."""

    residuals: Sequence[Residuals]
    errors_near: Callable[[Array], Sequence[Array]]  # the same rows' errors at a point nearby


class Unknowns:
    """The priors and the ranges of a fit's unknowns."""

    def __init__(self, spreads: ArrayLike, ranges: Iterable[Range], heavy_tailed: ArrayLike = False) -> None:
        self.precision: Array = 1 / np.asarray(spreads, float) ** 2
        self.heavy_tailed: NDArray[np.bool_] = np.asarray(heavy_tailed, bool)
        distinct = sorted(set(ranges))
        rows = [row for row, each in enumerate(distinct) for _ in each.unknowns]
        columns = [unknown for each in distinct for unknown in each.unknowns]
        self.sums = sparse.csr_array((np.ones(len(rows)), (rows, columns)), (len(distinct), len(self.precision)))
        self.lows = np.array([each.low + _WALL_MARGIN for each in distinct])
        self.highs = np.array([each.high - _WALL_MARGIN for each in distinct])

    def overshoot(self, point: Array) -> Array:
        """How far each range's sum lies above it, or below it if negative."""
        sums = self.sums @ point
        return np.asarray(sums - sums.clip(self.lows, self.highs))

    def loss(self, point: Array) -> float:
        squares = self.precision * point**2
        priors = np.where(self.heavy_tailed, (_TAILS + 1) * np.log1p(squares / _TAILS), squares)
        return float(priors.sum() + _WALL * (self.overshoot(point) ** 2).sum()) / 2

    def pull(self, point: Array) -> Array:
        """Each prior's precision at the point. A heavy-tailed one lets go of an unknown that is far out."""
        squares = self.precision * point**2
        return self.precision * np.where(self.heavy_tailed, (_TAILS + 1) / (_TAILS + squares), 1)


def solve(
    unknowns: Unknowns,
    linearise: Callable[[Array], Linearisation],
    start: Array | None = None,
    *,
    rounds: int = 50,
    settled: float = 1e-6,
    least_damping: float = 0.03,
) -> Array:
    """The most probable point. The search ends with the first round that saves at most `settled` of the loss."""
    point = np.zeros(len(unknowns.precision)) if start is None else start
    for _ in range(rounds):
        point, gain = _improved(unknowns, point, linearise(point), least_damping)
        if gain <= settled:
            break
    return point


def solve_numbers(
    beliefs: Mapping[str, Belief], errors_of: Callable[[dict[str, float]], Array], weights: Array
) -> dict[str, float]:
    """The most probable values of a few numbers, for a fit that has errors, in units of noise, but no slopes."""
    positions = range(len(beliefs))

    def values_at(point: Array) -> dict[str, float]:
        return {name: beliefs[name].value * math.exp(move) for name, move in zip(beliefs, point, strict=True)}

    def linearise(point: Array) -> Linearisation:
        errors = errors_of(values_at(point))
        nudged = np.array([errors_of(values_at(point + nudge)) for nudge in _NUDGE * np.eye(len(point))])
        residuals = Residuals(errors, weights, (nudged - errors) / _NUDGE, positions, positions)
        return Linearisation([residuals], lambda near: [errors_of(values_at(near))])

    spreads = [belief.spread for belief in beliefs.values()]
    ranges = [belief.range_of(position) for position, belief in enumerate(beliefs.values())]
    return values_at(solve(Unknowns(spreads, ranges), linearise))


def standard_errors(unknowns: Unknowns, residuals: Sequence[Residuals]) -> Array:
    """How well the rows and the priors together pin down each unknown."""
    curvature = np.diag(unknowns.precision)
    for rows in residuals:
        _add_curvature(curvature, rows, _weighted_slopes(rows, rows.errors))
    return np.sqrt(np.diag(inv(curvature)))


def _improved(unknowns: Unknowns, start: Array, here: Linearisation, damping: float) -> tuple[Array, float]:
    """The best of a few ever shorter moves, and the share of the loss that it saves."""

    def loss(point: Array, errors: Sequence[Array]) -> float:
        # Pseudo-Huber: an error well beyond the noise counts by its size, and not by its square.
        misfits = (rows.weights @ (np.sqrt(1 + of**2) - 1) for rows, of in zip(here.residuals, errors, strict=True))
        return unknowns.loss(point) + float(sum(misfits))

    before = loss(start, [rows.errors for rows in here.residuals])
    best, least = start, before
    while damping <= _MOST_DAMPING:
        moved = start + _move(unknowns, start, here.residuals, damping)
        tried = loss(moved, here.errors_near(moved))
        if tried < least:
            best, least = moved, tried
        elif least < before:
            break
        damping *= 10
    return best, 1 - least / before if before else 0


def _move(unknowns: Unknowns, point: Array, residuals: Sequence[Residuals], damping: float) -> Array:
    """The best move if the errors were linear. Rows and priors are reweighted by how far off they would then be."""
    move, pressed = np.zeros_like(point), np.zeros(len(unknowns.lows))
    for _ in range(_REWEIGHTINGS):
        pull = unknowns.pull(point + move)
        pressed = np.where(pressed, pressed, unknowns.overshoot(point + move))
        walls = unknowns.sums[np.flatnonzero(pressed)]
        past = walls @ point - np.where(pressed > 0, unknowns.highs, unknowns.lows)[pressed != 0]
        curvature = np.diag(pull + damping) + _WALL * (walls.T @ walls).toarray()
        gradient = pull * point + _WALL * (walls.T @ past)
        for rows in residuals:
            if rows.unknowns:
                moves_of_numbers = np.bincount(rows.number_of, move[rows.unknowns], len(rows.slopes))
                weighted = _weighted_slopes(rows, rows.errors + moves_of_numbers @ rows.slopes)
                _add_curvature(curvature, rows, weighted)
                gradient[rows.unknowns] += (weighted @ rows.errors)[rows.number_of]
        move = -cho_solve(cho_factor(curvature, overwrite_a=True, check_finite=False), gradient)
    return np.clip(move, -_LONGEST_MOVE, _LONGEST_MOVE)


def _weighted_slopes(rows: Residuals, errors: Array) -> Array:
    return rows.slopes * (rows.weights / np.sqrt(1 + errors**2))


def _add_curvature(curvature: Array, rows: Residuals, weighted_slopes: Array) -> None:
    of_numbers = weighted_slopes @ rows.slopes.T
    curvature[np.ix_(rows.unknowns, rows.unknowns)] += of_numbers[np.ix_(rows.number_of, rows.number_of)]
