"""The fit of what no kernel table shows of serving engines, on benchmarks of whole runs.

Each number has a value that all engines share. An engine or a vendor may have a factor on it, but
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
from runcast.step.engine_costs import HostDesign, HostTimes, launch_seconds, term_values

BELIEFS = {
    "products.compute": Belief(1.1, least=0.8, most=1.6, spread=0.1),
    "products.memory": Belief(1, least=0.8, most=1.3, spread=0.05),
    "attention": Belief(1, least=0.7, most=1.5, spread=0.1),
    "small_kernel_us": Belief(1.5, least=0.1, most=10, spread=0.5),
    "collective_us": Belief(1.5, least=0.1, most=20, spread=0.5),
    "launch.plain_us": Belief(15, least=3, most=100, spread=0.3),
    "launch.quantized_us": Belief(70, least=10, most=400, spread=0.3),
    "launch.experts_us": Belief(400, least=50, most=2000, spread=0.3),
    "launch.attention_us": Belief(100, least=20, most=1000, spread=0.3),
    "launch.latent_us": Belief(400, least=50, most=3000, spread=0.5),
    "launch.scan_us": Belief(1000, least=100, most=4000, spread=0.3),
    "launch.collective_us": Belief(50, least=10, most=300, spread=0.3),
    "launch.cost": Belief(1, least=0.5, most=2, spread=0.01),
    "step_us": Belief(700, least=100, most=5000, spread=0.3),
    "sequence_us": Belief(12, least=1, most=100, spread=0.7),
    "python_step_us": Belief(3000, least=300, most=20000, spread=0.5),
    "python_sequence_us": Belief(100, least=10, most=1000, spread=0.5),
    "idle_us": Belief(150, least=10, most=2000, spread=0.7),
    "idle_sequence_us": Belief(3, least=0.1, most=30, spread=0.7),
    "request_ms": Belief(15, least=1, most=40, spread=0.2),
    "prompt_token_us": Belief(2, least=0.5, most=10, spread=0.2),
}
# By the kind of trait: the numbers that it may have a factor on, and the spread of that factor's logarithm.
_OWN_SPREADS = {
    "engine": {
        **{"small_kernel_us": 0.5, "collective_us": 0.5, "launch.cost": 0.4},
        **{"step_us": 0.2, "sequence_us": 0.4, "idle_sequence_us": 0.4},
    },
    "vendor": {"products.compute": 0.2, "products.memory": 0.2, "attention": 0.3, "collective_us": 0.5},
}
_MOST_FACTOR = 5
_REFERENCE_TRAIT = "vendor=nvidia"  # the shared values are its own

_NOISE = np.array(RunFigures(tpot_seconds=0.08, ttft_seconds=0.25, output_tokens_per_second=0.08))
_POWER_OF_TIME = np.array(RunFigures(tpot_seconds=1, ttft_seconds=1, output_tokens_per_second=-1))
_TTFT = RunFigures._fields.index("ttft_seconds")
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
    return replace(fit, values={**fit.values, **{name: belief.value for name, belief in BELIEFS.items()}}, factors={})


def fit_engines(runs: Sequence[Benchmarked], fit: ServingFit) -> ServingFit:
    """`fit`, with its times fitted from their priors."""
    alike: dict[tuple[tuple[str, ...], HostDesign], list[Benchmarked]] = defaultdict(list)
    for run in runs:
        alike[run.steps.traits, run.steps.host].append(run)
    groups, prior = [_AlikeRuns(members) for members in alike.values()], prior_fit(fit)
    beliefs = BELIEFS | _own_beliefs(groups, prior)

    def fit_of(numbers: Mapping[str, float]) -> ServingFit:
        values, factors = dict(prior.values), dict[str, dict[str, float]]()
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
        self.runs, self.traits, self.host = runs, steps[0].traits, steps[0].host
        self.first_steps = np.cumsum([0, *sizes[:-1]])
        self.kernel_terms = np.concatenate([each.kernel_terms for each in steps])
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
        errors = log_errors / _NOISE
        # A first token that is far off was held up by something else, such as a warm-up. Its pull fades.
        errors[:, _TTFT] = np.arcsinh(errors[:, _TTFT])
        return np.asarray(errors[self.is_measured])

    def origins_that_depend_on(self, name: str, values: Mapping[str, float]) -> set[str]:
        growth = self._slowdowns({**values, name: 2 * values[name]}) / self._slowdowns(values) - 1
        depends = np.flatnonzero((self.is_measured & (growth > _LEAST_DEPENDENCE)).any(axis=1))
        return {self.runs[at].origin for at in depends.tolist()}

    def _slowdowns(self, values: Mapping[str, float]) -> Array:
        """[run, figure]: its time under these numbers, against the simulated one."""
        host = HostTimes.of(values, self.host)
        device = self.kernel_terms @ term_values(values)
        seconds = host.whole_step(device, launch_seconds(self.launches, values), self.requests, self.stages)
        in_steps = np.add.reduceat(self.shares_per_second * seconds, self.first_steps, axis=1).T
        front_end = values["request_ms"] * 1e-3 + values["prompt_token_us"] * 1e-6 * self.prompt_tokens
        return np.asarray(in_steps + self.front_end_shares * front_end[:, None])


def _own_beliefs(groups: Sequence[_AlikeRuns], prior: ServingFit) -> dict[str, Belief]:
    """By "trait/name", the factors that enough origins can tell."""
    beliefs, origins = {}, defaultdict[str, set[str]](set)
    for group in groups:
        for trait in set(group.traits) - {_REFERENCE_TRAIT}:
            for name, spread in _OWN_SPREADS[trait.partition("=")[0]].items():
                beliefs[f"{trait}/{name}"] = Belief(1, least=1 / _MOST_FACTOR, most=_MOST_FACTOR, spread=spread)
                origins[f"{trait}/{name}"] |= group.origins_that_depend_on(name, prior.values)
    return {key: beliefs[key] for key in sorted(beliefs) if len(origins[key]) >= _LEAST_ORIGINS}
