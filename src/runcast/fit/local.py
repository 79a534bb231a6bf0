"""Fits the numbers of llama.cpp's and MLX's kernels on whole runs, since no table times those kernels alone."""

import tomllib
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from math import log
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from runcast.fit.least_squares import Linearisation, Range, Residuals, Unknowns, solve
from runcast.runtimes.kernels import Kernel
from runcast.runtimes.schedule import Indices
from runcast.step.costs.cost_model import Array
from runcast.step.costs.local.formulas import kernel_times
from runcast.step.costs.local.local_model import LocalCostModel, columns
from runcast.step.costs.local.machine import Rates
from runcast.step.costs.local.parameters import LocalParameters, trait_key
from runcast.step.costs.local.work import Work, work_of
from runcast.step.job import Job
from runcast.step.local import start_local
from runcast.step.pricing import price

_NOISE = 0.07  # of the logarithm of a run's time
_NUDGE = 0.01
_ALL = slice(None)
_OF_MEASUREMENTS = ("origin", "machine")
_MAY_STAND_OUT = ("machine", "architecture", "design")
_TABLE_COST = "table_cost"
_RECORDED_TRAITS = ("vendor", "architecture", "design")


class Launched(NamedTuple):
    kernel: Kernel
    model: LocalCostModel  # of the device that runs it
    runs: float


class LocalRun(NamedTuple):
    """One timed phase."""

    launches: Sequence[Launched]
    seconds: float
    origin: str
    machine: str
    test: tuple[str, ...]  # runs that differ only in depth, load or threads share it


@cache
def _priors() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_name("local_priors.toml").read_text(encoding="utf-8"))


def prior_local_parameters() -> LocalParameters:
    factors: dict[str, dict[str, float]] = {}
    for name, prior in _priors().items():
        for key, factor in prior.get("known", {}).items():
            factors.setdefault(key, {})[name] = factor
    return LocalParameters({name: prior["value"] for name, prior in _priors().items()}, factors)


def launches_of(job: Job, phase: str) -> list[Launched]:
    """All that `price` launches in one phase of a local engine's job."""
    start, step = start_local(job), price(job)
    lowered, timeline = step.lowered, step.timeline
    in_phase = np.array([each.phase == phase for each in lowered.schedules])[timeline.schedule_of]
    counts = np.bincount(timeline.kernel, step.launch_counts() * in_phase, len(lowered.kernels))
    own, hosts = start.cost_model(start.device), start.cost_model(start.host)
    return [
        Launched(kernel, hosts if number in lowered.host_kernels else own, count)
        for number, (kernel, count) in enumerate(zip(lowered.kernels, counts.tolist(), strict=True))
        if count
    ]


def fit_local(runs: Sequence[LocalRun]) -> LocalParameters:
    problem = _Problem(runs)
    return problem.parameters_at(solve(problem.unknowns(), problem.linearise, rounds=20, settled=2e-3, least_damping=1))


class _Problem:
    """Each distinct launch is priced once. A group is all the launches with equal traits, and so equal numbers."""

    def __init__(self, runs: Sequence[LocalRun]) -> None:
        groups: dict[tuple[tuple[str, str], ...], int] = {}
        launches: dict[tuple[Work, Rates, int], int] = {}
        entries = []
        for number, run in enumerate(runs):
            for each in run.launches:
                key = (work_of(each.kernel), each.model.rates, groups.setdefault(_traits(run, each), len(groups)))
                entries.append((each.runs, number, launches.setdefault(key, len(launches))))
        counts, *places = zip(*entries, strict=True)
        self.counts = sparse.csr_array((counts, tuple(places)))  # runs by launches
        self.work, self.rates = columns([key[0] for key in launches]), columns([key[1] for key in launches])
        self.group = np.array([key[2] for key in launches])
        self.groups = [dict(traits) for traits in groups]
        self.measured, self.weights = np.log([run.seconds for run in runs]), _weights(runs)
        machines = np.array([f"{run.origin} {run.machine}" for run in runs])
        self.blocks = [np.flatnonzero(machines == machine) for machine in np.unique(machines)]

        self.prior = prior_local_parameters()
        starts = np.array([self.prior.numbers_for(traits) for traits in self.groups])
        self.starts = dict(zip(self.prior.values, starts.T, strict=True))
        self.spreads: list[float] = []
        self.positions: dict[tuple[str, str], int] = {}  # of the unknowns, by number and key
        self.readers = {name: self._readers_of(name) for name in _priors()}
        self.members = {name: self._members_of(name) for name in _priors()}
        self.sums = {name: _incidence(own, len(self.spreads)) for name, own in self.members.items()}

    def _readers_of(self, name: str) -> Indices:
        """The launches whose time the number can change."""
        numbers = {name: starts[self.group] for name, starts in self.starts.items()}
        kinds = 2 * self.work.kind + self.rates.is_cpu
        changes = self._seconds(numbers | {name: 2 * numbers[name]}) != self._seconds(numbers)
        return np.flatnonzero(np.isin(kinds, kinds[changes]))

    def _members_of(self, name: str) -> list[tuple[int, ...]]:
        """For each group, the unknowns that are factors on the number."""
        reading = set(self.group[self.readers[name]].tolist())
        return [self._unknowns_of(name, traits) if at in reading else () for at, traits in enumerate(self.groups)]

    def _unknowns_of(self, name: str, traits: Mapping[str, str]) -> tuple[int, ...]:
        found = []
        for kinds, spread in _priors()[name]["spreads"].items():
            if (key := "" if kinds == "all" else trait_key(traits, kinds)) is not None:
                found.append(self.positions.setdefault((name, key), len(self.spreads)))
                if found[-1] == len(self.spreads):
                    self.spreads.append(spread)
        return tuple(found)

    def unknowns(self) -> Unknowns:
        ranges = [
            Range(own, log(prior.get("least", prior["value"] / 1e3) / start), log(prior.get("most", 1e15) / start))
            for name, prior in _priors().items()
            if "least" in prior or "most" in prior
            for own, start in zip(self.members[name], self.starts[name], strict=True)
            if own
        ]
        return Unknowns(
            self.spreads, ranges, heavy_tailed=[key.startswith(_MAY_STAND_OUT) for _, key in self.positions]
        )

    def _numbers(self, point: Array) -> dict[str, Array]:
        return {name: (self.starts[name] * np.exp(sums @ point))[self.group] for name, sums in self.sums.items()}

    def _seconds(self, numbers: Mapping[str, Array], which: Indices | slice = _ALL) -> Array:
        work, rates = (type(rows)(*(column[which] for column in rows)) for rows in (self.work, self.rates))
        own = {name: values[which] for name, values in numbers.items()}
        return np.asarray(kernel_times(work, rates, own).seconds * own[_TABLE_COST])

    def _errors(self, seconds: Array) -> list[Array]:
        errors = (np.log(self.counts @ seconds) - self.measured) / _NOISE
        return [errors[block] for block in self.blocks]

    def linearise(self, point: Array) -> Linearisation:
        numbers = self._numbers(point)
        seconds = self._seconds(numbers)
        slopes = sparse.csr_array((len(self.measured), len(point)))
        for name, readers in self.readers.items():
            nudged = self._seconds(numbers | {name: numbers[name] * np.exp(_NUDGE)}, readers)
            changes = (nudged - seconds[readers], (readers, self.group[readers]))
            slopes += self.counts @ sparse.csr_array(changes, (len(seconds), len(self.groups))) @ self.sums[name]
        slopes = sparse.diags_array(1 / (self.counts @ seconds * _NUDGE * _NOISE)) @ slopes
        residuals = []
        for block, errors in zip(self.blocks, self._errors(seconds), strict=True):
            unknowns = np.unique(slopes[block].indices).tolist()
            own = slopes[block][:, unknowns].toarray().T
            residuals.append(Residuals(errors, self.weights[block], own, unknowns, range(len(unknowns))))
        return Linearisation(residuals, lambda near: self._errors(self._seconds(self._numbers(near))))

    def parameters_at(self, point: Array) -> LocalParameters:
        values = dict(self.prior.values)
        factors = {key: dict(own) for key, own in self.prior.factors.items()}
        for (name, key), move in zip(self.positions, np.exp(point).tolist(), strict=True):
            if not key:
                values[name] = float(f"{values[name] * move:.4g}")
            elif not key.startswith(_OF_MEASUREMENTS) and round(move, 3) != 1:
                own = factors.setdefault(key, {})
                own[name] = round(own.get(name, 1) * move, 3)
        measured = {f"{kind}={traits[kind]}" for traits in self.groups for kind in _RECORDED_TRAITS if kind in traits}
        return LocalParameters(values, dict(sorted(factors.items())), measured=tuple(sorted(measured)))


def _traits(run: LocalRun, launched: Launched) -> tuple[tuple[str, str], ...]:
    """A machine's GPU and its CPU err apart."""
    traits = launched.model.traits_of(launched.kernel)
    origin = f"{run.origin} {traits['unit']}"
    return tuple((traits | {"origin": origin, "machine": f"{origin} {run.machine}"}).items())


def _incidence(members: Sequence[tuple[int, ...]], unknowns: int) -> sparse.csr_array:
    rows = [row for row, own in enumerate(members) for _ in own]
    positions = [position for own in members for position in own]
    return sparse.csr_array((np.ones(len(rows)), (rows, positions)), (len(members), unknowns))


def _weights(runs: Sequence[LocalRun]) -> Array:
    """The runs of one test err together, and so, less closely, do the tests of one machine."""
    tests = Counter((run.origin, run.machine, run.test) for run in runs)
    machines = Counter((origin, machine) for origin, machine, _ in tests)
    return np.array(
        [tests[run.origin, run.machine, run.test] ** -0.5 * machines[run.origin, run.machine] ** -0.25 for run in runs]
    )
