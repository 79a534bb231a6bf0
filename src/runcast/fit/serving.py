"""The fit of what no kernel table shows of serving engines, on benchmarks of whole runs.

Each number has a value that all engines share. An engine, a kind of sampler or a vendor may have a factor on it, but
only where runs of two origins or more depend on that factor, so that none stands for one table.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from runcast.fit.least_squares import Belief, solve_numbers
from runcast.fit.typical_steps import RunFigures, TypicalSteps
from runcast.runtimes.serving_fit import ServingFit
from runcast.step.costs.cost_model import Array
from runcast.step.engine_costs import KERNEL_FACTORS, HostTimes, factor_values, launch_seconds

BELIEFS = {
    **dict.fromkeys(KERNEL_FACTORS, Belief(1, least=0.5, most=2, spread=0.15)),
    "launch.plain_us": Belief(20, least=3, most=100, spread=0.4),
    "launch.quantized_us": Belief(80, least=10, most=400, spread=0.4),
    "launch.experts_us": Belief(400, least=50, most=2000, spread=0.4),
    "launch.attention_us": Belief(150, least=20, most=1000, spread=0.4),
    "launch.scan_us": Belief(800, least=100, most=4000, spread=0.4),
    "launch.collective_us": Belief(60, least=10, most=300, spread=0.4),
    "launch.cost": Belief(1, least=0.5, most=2, spread=0.01),
    "step_us": Belief(1000, least=100, most=20000, spread=0.7),
    "sequence_us": Belief(15, least=1, most=200, spread=0.7),
    "idle_us": Belief(150, least=10, most=2000, spread=0.7),
    "idle_sequence_us": Belief(2, least=0.1, most=30, spread=0.7),
    "request_ms": Belief(10, least=1, most=40, spread=0.5),
    "prompt_token_us": Belief(2, least=0.5, most=20, spread=0.5),
}
# The factors that a trait may have. Keys are the start of a trait.
_OWN_BELIEFS = {
    "engine=": {
        "small.start": Belief(1, least=0.4, most=2.5, spread=0.2),
        "link.start": Belief(1, least=0.4, most=2.5, spread=0.2),
        "launch.cost": Belief(1, least=0.3, most=3, spread=0.3),
        "step_us": Belief(1, least=0.2, most=5, spread=0.4),
        "sequence_us": Belief(1, least=0.2, most=5, spread=0.4),
    },
    "sampler=python": {
        "step_us": Belief(3, least=0.5, most=20, spread=0.7),
        "sequence_us": Belief(10, least=1, most=50, spread=0.7),
    },
}

_NOISE = np.array(RunFigures(tpot_seconds=0.08, ttft_seconds=0.3, output_tokens_per_second=0.08))
_POWER_OF_TIME = np.array(RunFigures(tpot_seconds=1, ttft_seconds=1, output_tokens_per_second=-1))
_MOST_TESTS = 60  # that the runs of one origin count as
_LEAST_ORIGINS = 2
_LEAST_DEPENDENCE = 0.03  # the share of some figure's time that a number must make, for a run to depend on it


class Benchmarked(NamedTuple):
    """A measured run, and its simulation."""

    steps: TypicalSteps
    measured: RunFigures
    origin: str
    series: Hashable  # the runs of one series differ only in load


def prior_fit(fit: ServingFit) -> ServingFit:
    """`fit`, with what was believed of its times before any measurement."""
    values = {name: belief.value for name, belief in BELIEFS.items()}
    factors = {
        trait: {name: belief.value for name, belief in beliefs.items()}
        for trait, beliefs in _OWN_BELIEFS.items()
        if not trait.endswith("=")
    }
    return replace(fit, values={**fit.values, **values}, factors=factors)


def fit_engines(runs: Sequence[Benchmarked], fit: ServingFit) -> ServingFit:
    """`fit`, with its times fitted from their priors."""
    alike: dict[tuple[tuple[str, ...], bool], list[Benchmarked]] = defaultdict(list)
    for run in runs:
        alike[run.steps.traits, run.steps.async_scheduling].append(run)
    groups, prior = [_AlikeRuns(members) for members in alike.values()], prior_fit(fit)
    beliefs = BELIEFS | _own_beliefs(groups, prior)

    def fit_of(numbers: Mapping[str, float]) -> ServingFit:
        values, factors = dict(prior.values), {trait: dict(own) for trait, own in prior.factors.items()}
        for key, number in numbers.items():
            trait, _, name = key.rpartition("/")
            (factors.setdefault(trait, {}) if trait else values)[name] = number
        return replace(prior, values=values, factors=factors)

    def errors(numbers: Mapping[str, float]) -> Array:
        trial = fit_of(numbers)
        return np.concatenate([group.errors(trial.resolve(group.traits)) for group in groups])

    weight_of = _weights(runs)
    weights = np.concatenate(
        [group.by_figure([weight_of[run.origin, run.series] for run in group.runs]) for group in groups]
    )
    return fit_of({key: float(f"{number:.3g}") for key, number in solve_numbers(beliefs, errors, weights).items()})


def _weights(runs: Sequence[Benchmarked]) -> dict[tuple[str, Hashable], float]:
    """Of each run of a series. Runs that differ only in load are nearly one test, and no origin may decide alone."""
    sizes = Counter((run.origin, run.series) for run in runs)
    tests: dict[str, float] = defaultdict(float)
    for (origin, _), size in sizes.items():
        tests[origin] += size**0.5
    return {key: size**-0.5 * min(1, _MOST_TESTS / tests[key[0]]) for key, size in sizes.items()}


class _AlikeRuns:
    """Runs that take the same numbers, with their typical steps end to end."""

    def __init__(self, runs: Sequence[Benchmarked]) -> None:
        steps = [run.steps for run in runs]
        sizes = [len(each.seconds) for each in steps]
        self.runs, self.traits, self.async_scheduling = runs, steps[0].traits, steps[0].async_scheduling
        self.first_steps = np.cumsum([0, *sizes[:-1]])
        self.kernel_seconds = np.concatenate([each.kernel_seconds for each in steps])
        self.requests = np.concatenate([each.requests for each in steps])
        self.stages = np.repeat([each.stages for each in steps], sizes)
        self.launches = np.concatenate([np.outer(~each.is_replayed, each.launches) for each in steps])
        self.shares_per_second = np.concatenate([each.shares / each.seconds for each in steps], axis=1)
        self.prompt_tokens = np.array([each.prompt_tokens for each in steps])
        self.front_end_shares = np.array([(1 - each.shares.sum(axis=1)) / each.front_end_seconds for each in steps])
        self.simulated_errors = np.log([np.divide(run.steps.predicted, run.measured) for run in runs])
        self.is_measured = np.isfinite(self.simulated_errors)

    def by_figure(self, by_run: Sequence[float]) -> Array:
        """One for each figure that was measured."""
        return np.repeat(by_run, self.is_measured.sum(axis=1))

    def errors(self, values: Mapping[str, float]) -> Array:
        log_errors = self.simulated_errors + _POWER_OF_TIME * np.log(self._slowdowns(values))
        return np.asarray((log_errors / _NOISE)[self.is_measured])

    def origins_that_depend_on(self, name: str, values: Mapping[str, float]) -> set[str]:
        growth = self._slowdowns({**values, name: 2 * values[name]}) / self._slowdowns(values) - 1
        depends = (self.is_measured & (growth > _LEAST_DEPENDENCE)).any(axis=1)
        return {run.origin for run, does in zip(self.runs, depends, strict=True) if does}

    def _slowdowns(self, values: Mapping[str, float]) -> Array:
        """[run, figure]: its time under these numbers, against the simulated one."""
        host = HostTimes.of(values, async_scheduling=self.async_scheduling)
        device = self.kernel_seconds @ factor_values(values)
        seconds = host.whole_step(device, launch_seconds(self.launches, values), self.requests, self.stages)
        in_steps = np.add.reduceat(self.shares_per_second * seconds, self.first_steps, axis=1).T
        front_end = values["request_ms"] * 1e-3 + values["prompt_token_us"] * 1e-6 * self.prompt_tokens
        return np.asarray(in_steps + self.front_end_shares * front_end[:, None])


def _own_beliefs(groups: Sequence[_AlikeRuns], prior: ServingFit) -> dict[str, Belief]:
    """By "trait/name", those that enough origins can tell."""
    beliefs, origins = {}, defaultdict(set)
    for group in groups:
        for trait in group.traits:
            allowed = _OWN_BELIEFS.get(trait) or _OWN_BELIEFS.get(trait.partition("=")[0] + "=", {})
            for name, belief in allowed.items():
                beliefs[f"{trait}/{name}"] = belief
                origins[f"{trait}/{name}"] |= group.origins_that_depend_on(name, prior.resolve(group.traits))
    return {key: beliefs[key] for key in sorted(beliefs) if len(origins[key]) >= _LEAST_ORIGINS}
