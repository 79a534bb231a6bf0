"""The fit of the datasheet model's parameters: a value for all GPUs, and factors for their traits."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from runcast.base.progress import progress
from runcast.fit.least_squares import Linearisation, Range, Residuals, Unknowns, solve, standard_errors
from runcast.fit.observations import Evaluation, Observations, evaluate
from runcast.fit.priors import Prior, prior_parameters, priors
from runcast.hardware.catalogue import shipped_devices
from runcast.step.costs.cost_model import Array
from runcast.step.costs.datasheet.parameters import TRAINING_TRAITS, Parameters, all_traits

_NOISE = 0.08  # two runs of one kernel differ by about this much
# Priors on one device or setup have heavy tails, so an odd one keeps its oddity from its relatives.
_HEAVY_TAILED = ("device=", "setup=")
# After so many rounds, a factor that lies within so many standard errors of 1 is dropped.
_PRUNED_AFTER, _SIGNIFICANT = 3, 0.5
_PRUNED = ("device=", "architecture=", "chip=", "memory=", "segment=", "vendor=", "engine")
_SETTLED = 0.002  # share of the loss
# A formula that takes the best of several tiles has kinks. Damping holds back the loosely known numbers that would
# leap over one, and lets the well-known ones move all the way.
_LEAST_DAMPING = 3

# How far a parameter's factor for a kind of trait, such as "architecture", may move. 0 holds it.
Freedom = Callable[[Prior, str], float]


def all_that_is_shared(prior: Prior, kind: str) -> float:
    return 0 if kind in TRAINING_TRAITS or prior.of_kernel_tables else prior.spreads.get(kind, 0)


def own_devices_only(prior: Prior, kind: str) -> float:
    """A device takes on the freedom of every group that it is in, and no other device changes."""
    if kind in ("setup", "machine"):
        # One table cannot tell its card from its method, and what goes to the method is in no prediction.
        return 0 if "device" in prior.spreads else prior.spreads.get(kind, 0)
    if kind != "device" or prior.of_kernel_tables:
        return 0
    return math.hypot(*(prior.spreads.get(each, 0) for each in ("vendor", "chip", "architecture", "memory", "device")))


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
    rows = [seen for seen in observations if seen.weights.any()]
    base = base or prior_parameters()
    start = start or base
    spreads = _spreads(rows, start, freedom)
    with progress("fitting", rounds) as advance:
        problem = _Problem(rows, base, spreads)
        rough = problem.search(start, _PRUNED_AFTER, settled=0, advance=advance)
        problem = _Problem(rows, base, _without(spreads, problem.unsupported(rough)))
        found = problem.search(rough, rounds - _PRUNED_AFTER, settled=_SETTLED, advance=advance)
    return _tidied(replace(found, evidence=_evidence(rows, base)))


class _Factor(NamedTuple):
    """An unknown: the factor on one parameter for the GPUs with one trait, or for "all"."""

    trait: str
    name: str

    def value_in(self, parameters: Parameters) -> float:
        numbers = parameters.values if self.trait == "all" else parameters.factors.get(self.trait, {})
        return numbers.get(self.name, 1.0)


def _spreads(rows: Sequence[Observations], parameters: Parameters, freedom: Freedom) -> dict[_Factor, float]:
    """The factors that some row reads and that are free to move, each with the spread of its prior."""
    spreads = {}
    for seen in rows:
        for name in evaluate(seen, parameters, slopes=True).slopes:
            for trait in ("all", *seen.all_traits):
                if spread := freedom(priors()[name], trait.partition("=")[0]):
                    spreads[_Factor(trait, name)] = spread
    return spreads


def _without(spreads: Mapping[_Factor, float], dropped: Container[_Factor]) -> dict[_Factor, float]:
    return {factor: spread for factor, spread in spreads.items() if factor not in dropped}


class _Problem:
    """Factors on a base, as the solver's unknowns, and the rows' errors at any values of them."""

    def __init__(self, rows: Sequence[Observations], base: Parameters, spreads: Mapping[_Factor, float]) -> None:
        self.rows, self.base = rows, base
        self.index = {factor: position for position, factor in enumerate(spreads)}
        heavy_tailed = [factor.trait.startswith(_HEAVY_TAILED) for factor in spreads]
        self.unknowns = Unknowns(list(spreads.values()), self._ranges(), heavy_tailed)

    def search(self, start: Parameters, rounds: int, *, settled: float, advance: Callable[[int], None]) -> Parameters:
        def linearise(point: Array) -> Linearisation:
            advance(1)
            return self._linearise(self._parameters(point))

        point = self._point(start)
        point = solve(self.unknowns, linearise, point, rounds=rounds, settled=settled, least_damping=_LEAST_DAMPING)
        return self._parameters(point)

    def unsupported(self, parameters: Parameters) -> set[_Factor]:
        """The factors of devices and their kinds that the rows cannot tell from 1."""
        errors = standard_errors(self.unknowns, self._linearise(parameters).residuals)
        doubtful = np.abs(self._point(parameters)) < _SIGNIFICANT * errors
        return {factor for factor, at in self.index.items() if doubtful[at] and factor.trait.startswith(_PRUNED)}

    def _ranges(self) -> Iterator[Range]:
        """One for each value that a parameter takes on any device that it will be used for."""
        trained = {seen.traits for seen in self.rows if "training=all" in seen.traits}
        engines = {(trait,) for seen in self.rows for trait in seen.traits if trait.startswith("engine=")}
        devices = {*shipped_devices(), *(seen.device for seen in self.rows)}
        for traits in {all_traits(device, extra) for device in devices for extra in {(), *trained, *engines}}:
            for name, value in self.base.resolve(traits).items():
                if unknowns := self._unknowns_of(name, traits):
                    prior = priors()[name]
                    yield Range(unknowns, math.log(prior.least / value), math.log(prior.most / value))

    def _unknowns_of(self, name: str, traits: Sequence[str]) -> tuple[int, ...]:
        factors = (_Factor(trait, name) for trait in ("all", *traits))
        return tuple(self.index[factor] for factor in factors if factor in self.index)

    def _parameters(self, point: Array) -> Parameters:
        values = dict(self.base.values)
        factors = {trait: dict(known) for trait, known in self.base.factors.items()}
        for (trait, name), factor in zip(self.index, np.exp(point).tolist(), strict=True):
            chosen = values if trait == "all" else factors.setdefault(trait, {})
            chosen[name] = chosen.get(name, 1.0) * factor
        return replace(self.base, values=values, factors=factors)

    def _point(self, parameters: Parameters) -> Array:
        return np.log([factor.value_in(parameters) / factor.value_in(self.base) for factor in self.index])

    def _linearise(self, parameters: Parameters) -> Linearisation:
        evaluated = [(seen, evaluate(seen, parameters, slopes=True)) for seen in self.rows]

        def errors_near(point: Array) -> list[Array]:
            moved = self._parameters(point)
            return [_errors(seen, evaluate(seen, moved, along=was.linear)) for seen, was in evaluated]

        return Linearisation([self._residuals(seen, result) for seen, result in evaluated], errors_near)

    def _residuals(self, seen: Observations, result: Evaluation) -> Residuals:
        unknowns, number_of, traits = [], [], seen.all_traits
        for number, name in enumerate(result.slopes):
            for unknown in self._unknowns_of(name, traits):
                unknowns.append(unknown)
                number_of.append(number)
        slopes = np.array([*result.slopes.values()]) / _NOISE
        return Residuals(_errors(seen, result), seen.weights, slopes, unknowns, number_of)


def _errors(seen: Observations, result: Evaluation) -> Array:
    return np.log(result.seconds / seen.seconds) / _NOISE


def _evidence(rows: Sequence[Observations], base: Parameters) -> dict[str, list[str]]:
    """What was measured on each device, for the base or here."""
    topics = {device: set(known) for device, known in base.evidence.items()}
    for seen in rows:
        topics.setdefault(seen.device.name, set()).update(seen.topics)
    return {device: sorted(known) for device, known in sorted(topics.items())}


def _tidied(parameters: Parameters) -> Parameters:
    """Rounded, sorted, and without the factors that change nothing."""
    factors = {}
    for trait, known in sorted(parameters.factors.items()):
        if notable := {name: factor for name, factor in known.items() if abs(factor - 1) > 1e-3}:
            factors[trait] = _rounded(notable)
    return replace(parameters, values=_rounded(parameters.values), factors=factors)


def _rounded(numbers: Mapping[str, float]) -> dict[str, float]:
    """Four digits hide the last-bit differences between machines."""
    return {name: float(f"{number:.4g}") for name, number in numbers.items()}
