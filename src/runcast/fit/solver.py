"""The most probable parameters: Levenberg-Marquardt on logarithms, with priors and a loss that forgives outliers."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import cho_factor, cho_solve, inv

from runcast.base.progress import progress
from runcast.fit.observations import Evaluation, Observations, evaluate
from runcast.fit.priors import Prior, prior_parameters, priors
from runcast.hardware.catalogue import shipped_devices
from runcast.step.costs.cost_model import Array
from runcast.step.costs.datasheet.parameters import TRAINING_TRAITS, Parameters, traits_of

_NOISE = 0.08  # two runs of one kernel differ by about this much
# Priors on one device or setup have Student's heavy tails, so an odd one keeps its oddity from its relatives.
_TAILS = 3
_LONGEST_MOVE = 1.0
_REWEIGHTINGS = 4
# After so many rounds, a factor that lies within so many standard errors of 1 is dropped.
_PRUNED_AFTER, _SIGNIFICANT = 3, 0.5
_PRUNED = ("device=", "architecture=", "chip=", "memory=", "segment=", "vendor=")
_SETTLED = 0.002  # share of the loss
# A formula that takes the best of several tiles has kinks. Damping holds back the loosely known numbers that would
# leap over one, and lets the well-known ones move all the way.
_DAMPINGS = (3, 30, 300, 3000, 30000)
# A number's range is a steep wall, which starts a little inside it.
_WALL, _WALL_MARGIN = 1e5, 0.01

# How far a parameter's factor for a kind of trait, such as "architecture", may move. 0 holds it.
Freedom = Callable[[Prior, str], float]


def all_that_is_shared(prior: Prior, kind: str) -> float:
    return 0 if kind in TRAINING_TRAITS else prior.spreads.get(kind, 0)


def own_devices_only(prior: Prior, kind: str) -> float:
    """A device takes on the freedom of every group that it is in, and no other device changes."""
    if kind in ("setup", "machine"):
        # One table cannot tell its card from its method, and what goes to the method is in no prediction.
        return 0 if "device" in prior.spreads else prior.spreads.get(kind, 0)
    if kind != "device":
        return 0
    return math.hypot(*(prior.spreads.get(each, 0) for each in ("vendor", "chip", "architecture", "memory", "device")))


def training_only(prior: Prior, kind: str) -> float:
    """What only whole training runs can tell."""
    return prior.spreads.get(kind, 0) if kind in TRAINING_TRAITS else 0


class _Tangent(NamedTuple):
    """Some rows' errors in units of noise, and their slopes along the parameters that they depend on."""

    weights: Array
    errors: Array
    slopes: Array  # parameters by rows
    unknowns: list[int]
    parameter_of: list[int]  # for each of those unknowns, its row in `slopes`


class _Problem:
    """The unknowns are logarithms of factors on a base: one for each parameter and trait that some row reads."""

    def __init__(
        self,
        observations: Sequence[Observations],
        read: Sequence[Evaluation],
        base: Parameters,
        freedom: Freedom,
        held: Container[tuple[str, str]] = (),
    ) -> None:
        self.observations, self.base = observations, base
        spreads = {
            (trait, name): spread
            for seen, result in zip(observations, read, strict=True)
            for name in result.slopes
            for trait in ("all", *seen.all_traits)
            if (spread := freedom(priors()[name], trait.partition("=")[0])) and (trait, name) not in held
        }
        self.index = {unknown: position for position, unknown in enumerate(spreads)}
        self.precision = 1 / np.array(list(spreads.values())) ** 2
        self.lone = np.array([trait.startswith(("device=", "setup=")) for trait, _ in spreads])
        self._build_walls()

    def _build_walls(self) -> None:
        """One for each distinct value that a parameter takes on any device that it will be used for."""
        trained = {seen.traits for seen in self.observations if "training=all" in seen.traits}
        devices = {*shipped_devices(), *(seen.device for seen in self.observations)}
        names, walls = {name for _, name in self.index}, set()
        for traits in {traits_of(device) + extra for device in devices for extra in {(), *trained}}:
            for name, value in self.base.resolve(traits).items():
                if name in names and (
                    unknowns := tuple(self.index[t, name] for t in ("all", *traits) if (t, name) in self.index)
                ):
                    low, high = (math.log(bound / value) for bound in (priors()[name].least, priors()[name].most))
                    walls.add((unknowns, low + _WALL_MARGIN, high - _WALL_MARGIN))
        rows = sorted(walls)
        pairs = np.array([(row, unknown) for row, (unknowns, _, _) in enumerate(rows) for unknown in unknowns]).T
        self.sums = sparse.csr_array((np.ones(pairs.shape[1]), tuple(pairs)), (len(rows), len(self.index)))
        self.lows, self.highs = np.array([row[1:] for row in rows]).T

    def _outside(self, point: Array) -> Array:
        sums = self.sums @ point
        return np.asarray(sums - sums.clip(self.lows, self.highs))

    def parameters(self, point: Array) -> Parameters:
        values, factors = dict(self.base.values), {trait: dict(known) for trait, known in self.base.factors.items()}
        for (trait, name), factor in zip(self.index, np.exp(point).tolist(), strict=True):
            chosen = values if trait == "all" else factors.setdefault(trait, {})
            chosen[name] = chosen.get(name, 1.0) * factor
        return replace(self.base, values=values, factors=factors)

    def point(self, parameters: Parameters) -> Array:
        def number(source: Parameters, trait: str, name: str) -> float:
            return (source.values if trait == "all" else source.factors.get(trait, {})).get(name, 1.0)

        return np.log([number(parameters, *unknown) / number(self.base, *unknown) for unknown in self.index])

    def loss(self, point: Array, results: Sequence[Evaluation]) -> float:
        squares = self.precision * point**2
        total = float(np.where(self.lone, (_TAILS + 1) * np.log1p(squares / _TAILS), squares).sum()) / 2
        for seen, result in zip(self.observations, results, strict=True):
            total += float(seen.weights @ (np.sqrt(1 + (np.log(result.seconds / seen.seconds) / _NOISE) ** 2) - 1))
        return total + _WALL * float((self._outside(point) ** 2).sum()) / 2

    def tangents(self, results: Sequence[Evaluation]) -> list[_Tangent]:
        found = (self._tangent(*pair) for pair in zip(self.observations, results, strict=True))
        return [each for each in found if each.unknowns]

    def _tangent(self, seen: Observations, result: Evaluation) -> _Tangent:
        pairs = [
            (trait, name)
            for name in result.slopes
            for trait in ("all", *seen.all_traits)
            if (trait, name) in self.index
        ]
        rows = {name: row for row, name in enumerate(result.slopes)}
        errors, matrix = np.log(result.seconds / seen.seconds) / _NOISE, np.array([*result.slopes.values()]) / _NOISE
        return _Tangent(
            seen.weights, errors, matrix, [self.index[pair] for pair in pairs], [rows[name] for _, name in pairs]
        )

    def unsupported(self, point: Array, tangents: Sequence[_Tangent]) -> set[tuple[str, str]]:
        """The factors of devices and their kinds that the rows cannot tell from 1."""
        curvature = np.diag(self.precision)
        for weights, errors, slopes, unknowns, of in tangents:
            weighted = slopes * (weights / np.sqrt(1 + errors**2))
            curvature[np.ix_(unknowns, unknowns)] += (weighted @ slopes.T)[np.ix_(of, of)]
        doubtful = np.abs(point) < _SIGNIFICANT * np.sqrt(np.diag(inv(curvature)))
        return {each for each, weak in zip(self.index, doubtful, strict=True) if weak and each[0].startswith(_PRUNED)}

    def step(self, point: Array, tangents: Sequence[_Tangent], damping: float) -> Array:
        """The best move if the model were linear. Rows and priors are reweighted by how far off they would be."""
        move, pressed = np.zeros_like(point), np.zeros(len(self.lows))
        for _ in range(_REWEIGHTINGS):
            squares = self.precision * (point + move) ** 2
            pull = self.precision * np.where(self.lone, (_TAILS + 1) / (_TAILS + squares), 1)
            pressed = np.where(pressed, pressed, self._outside(point + move))
            walls = self.sums[np.flatnonzero(pressed)]
            past = walls @ point - np.where(pressed > 0, self.highs, self.lows)[pressed != 0]
            curvature = np.diag(pull + damping) + _WALL * (walls.T @ walls).toarray()
            gradient = pull * point + _WALL * (walls.T @ past)
            for weights, errors, slopes, unknowns, of in tangents:
                moved = errors + np.bincount(of, move[unknowns], len(slopes)) @ slopes
                weighted = slopes * (weights / np.sqrt(1 + moved**2))
                curvature[np.ix_(unknowns, unknowns)] += (weighted @ slopes.T)[np.ix_(of, of)]
                gradient[unknowns] += (weighted @ errors)[of]
            move = -cho_solve(cho_factor(curvature, overwrite_a=True, check_finite=False), gradient)
        return np.clip(move, -_LONGEST_MOVE, _LONGEST_MOVE)


def _improved(problem: _Problem, start: Array, results: Sequence[Evaluation]) -> tuple[Array, float]:
    """The best of a few moves, and the share of the loss that it saves."""
    tangents, pairs = problem.tangents(results), list(zip(problem.observations, results, strict=True))
    point, loss = start, (before := problem.loss(start, results))
    for damping in _DAMPINGS:
        moved = start + problem.step(start, tangents, damping)
        parameters = problem.parameters(moved)
        tried = problem.loss(moved, [evaluate(seen, parameters, along=was.linear) for seen, was in pairs])
        if tried < loss:
            point, loss = moved, tried
        elif loss < before:
            break
    return point, 1 - loss / before if before else 0


def fit(
    observations: Sequence[Observations],
    *,
    base: Parameters | None = None,
    freedom: Freedom = all_that_is_shared,
    start: Parameters | None = None,
    rounds: int = 20,
) -> Parameters:
    """Moves `base`, or the priors, as far as `freedom` lets it. The same rows always give the same result.

    `start` only shortens the search.
    """
    rows, base = [seen for seen in observations if seen.weights.any()], base or prior_parameters()
    results = [evaluate(seen, start or base, slopes=True) for seen in rows]
    problem = _Problem(rows, results, base, freedom)
    point = problem.point(start or base)
    with progress("fitting", rounds) as advance:
        for turn in range(rounds):
            if turn == _PRUNED_AFTER and (held := problem.unsupported(point, problem.tangents(results))):
                reached, problem = problem.parameters(point), _Problem(rows, results, base, freedom, held)
                point = problem.point(reached)
                parameters = problem.parameters(point)
                results = [evaluate(seen, parameters, slopes=True) for seen in rows]
            point, gain = _improved(problem, point, results)
            advance(1)
            if gain <= _SETTLED and turn >= _PRUNED_AFTER:
                break
            parameters = problem.parameters(point)
            results = [evaluate(seen, parameters, slopes=True) for seen in rows]
    found = problem.parameters(point)
    evidence = {device: set(topics) for device, topics in base.evidence.items()}
    for seen in rows:
        evidence.setdefault(seen.device.name, set()).update(seen.topics)
    factors = {
        trait: _rounded({n: f for n, f in of.items() if abs(f - 1) > 1e-3}) for trait, of in found.factors.items()
    }
    return Parameters(
        _rounded(dict(found.values)),
        {trait: of for trait, of in sorted(factors.items()) if of},
        {device: sorted(topics) for device, topics in sorted(evidence.items())},
        base.intervals,
    )


def _rounded(numbers: dict[str, float]) -> dict[str, float]:
    """Four digits hide the last-bit differences between machines."""
    return {name: float(f"{number:.4g}") for name, number in numbers.items()}
