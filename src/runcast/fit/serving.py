"""The fit of what serving engines' kernels and hosts cost, on benchmarks of whole runs.

Each number has a value that all engines share, and each measured engine a factor of its own on that.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from runcast.fit.least_squares import Belief, Linearisation, Residuals, Unknowns, solve
from runcast.fit.typical_steps import FRONT_END, RunFigures, TypicalSteps
from runcast.runtimes.serving_fit import SHARED
from runcast.step.costs.cost_model import Array
from runcast.step.engine_costs import KERNEL_FACTORS, LAUNCH_OVERLAP


def _kernel_belief(name: str) -> Belief:
    if name == "attention.decode":
        return Belief(1, least=0.7, most=12, spread=0.35)
    if name == "attention.triton":
        return Belief(2, least=1, most=6, spread=0.35)
    # A product of one row only streams its weights, at a bandwidth that is well known.
    streams_weights = name.endswith(".start") and not name.startswith(("stream", "link"))
    return Belief(1, least=0.4, most=3, spread=0.1 if streams_weights else 0.35)


_HOST = {
    "step_us": Belief(300, least=20, most=20000, spread=1),
    "sequence_us": Belief(5, least=0.1, most=1000, spread=1),
    "stream_us": Belief(15, least=1, most=1000, spread=1),
    "launch_cost": Belief(1, least=0.1, most=10, spread=1),
    "request_ms": Belief(10, least=1, most=100, spread=1),
    "prompt_token_us": Belief(2, least=0.5, most=20, spread=1),
}
BELIEFS = {name: _kernel_belief(name) for name in KERNEL_FACTORS} | _HOST
# How far an engine's own value may lie from the shared one. An engine without a paged cache copies it in every step.
_OWN_SPREADS = dict.fromkeys(KERNEL_FACTORS, 0.07) | dict.fromkeys(_HOST, 1.0) | {"attention.decode": 0.4}
_PRIOR_VALUES = np.array([belief.value for belief in BELIEFS.values()])
_AT = {name: position for position, name in enumerate(BELIEFS)}
_KERNELS = slice(len(KERNEL_FACTORS))

_NOISE = np.array(RunFigures(tpot_seconds=0.06, ttft_seconds=0.2, output_tokens_per_second=0.06))
_POWER_OF_TIME = np.array(RunFigures(tpot_seconds=1, ttft_seconds=1, output_tokens_per_second=-1))
_TTFT = RunFigures._fields.index("ttft_seconds")
# A run whose first tokens are off by this logarithm was probably scheduled in another way, and counts half.
_OTHER_SCHEDULE = 0.5
_OTHER_CAUSE = 8  # the same for a single figure, in units of its noise


class Benchmarked(NamedTuple):
    """A measured run, and its simulation."""

    steps: TypicalSteps
    measured: RunFigures
    series: Hashable  # the runs of one series differ only in load


def fit_engines(runs: Sequence[Benchmarked]) -> dict[str, dict[str, float]]:
    """The values of `BELIEFS` by an engine's label, and the shared ones. The search sets out from the priors."""
    labels = sorted({run.steps.engine for run in runs})
    # The shared unknowns come first, and then those of each engine.
    shared, *own = np.arange((1 + len(labels)) * len(BELIEFS)).reshape(-1, len(BELIEFS)).tolist()
    engines = {
        label: _EngineRuns([run for run in runs if run.steps.engine == label], shared, unknowns)
        for label, unknowns in zip(labels, own, strict=True)
    }
    spreads = [belief.spread for belief in BELIEFS.values()] + [_OWN_SPREADS[name] for name in BELIEFS] * len(labels)
    ranges = []
    for position, belief in enumerate(BELIEFS.values()):
        ranges.append(belief.range_of(shared[position]))
        ranges += [belief.range_of(shared[position], unknowns[position]) for unknowns in own]

    def errors_near(point: Array) -> list[Array]:
        return [each.residuals(point).errors for each in engines.values()]

    def linearise(point: Array) -> Linearisation:
        return Linearisation([each.residuals(point) for each in engines.values()], errors_near)

    point = solve(Unknowns(spreads, ranges), linearise)
    values = {SHARED: _PRIOR_VALUES * np.exp(point[shared])}
    values |= {label: each.values(point) for label, each in engines.items()}
    return {label: _named(numbers) for label, numbers in values.items()}


def _named(values: Array) -> dict[str, float]:
    return {name: float(f"{value:.3g}") for name, value in zip(BELIEFS, values, strict=True)}


class _EngineRuns:
    """One engine's runs, with their typical steps end to end."""

    def __init__(self, runs: Sequence[Benchmarked], shared: list[int], own: list[int]) -> None:
        self.shared, self.own = shared, own
        steps = [run.steps for run in runs]
        self.first_steps = np.cumsum([0, *(len(each.seconds) for each in steps[:-1])])
        self.kernel_seconds = np.concatenate([each.kernel_seconds for each in steps])
        self.requests = np.concatenate([each.requests for each in steps])
        self.launch_seconds = np.concatenate([each.launch_seconds for each in steps])
        self.shares_per_second = np.concatenate([each.shares / each.seconds for each in steps], axis=1)
        self.front_end_shares = np.array([each.front_end_shares for each in steps])
        self.simulated_errors = np.log([np.divide(run.steps.predicted, run.measured) for run in runs])
        self.is_measured = np.isfinite(self.simulated_errors)
        # Runs that differ only in load are nearly one test.
        sizes = Counter(run.series for run in runs)
        self.weights = np.array([sizes[run.series] ** -0.5 for run in runs])

    def values(self, point: Array) -> Array:
        return np.asarray(_PRIOR_VALUES * np.exp(point[self.shared] + point[self.own]))

    def residuals(self, point: Array) -> Residuals:
        parts = self._parts_of_figures(self.values(point))
        slowdowns = parts.sum(axis=2)
        log_errors = self.simulated_errors + _POWER_OF_TIME * np.log(slowdowns)
        errors = log_errors / _NOISE
        slopes = parts * (_POWER_OF_TIME / slowdowns / _NOISE)[:, :, None]
        run_weights = self.weights / (1 + (np.nan_to_num(log_errors[:, _TTFT]) / _OTHER_SCHEDULE) ** 2)
        weights = run_weights[:, None] / (1 + (errors / _OTHER_CAUSE) ** 2)
        kept, numbers = self.is_measured, list(range(len(BELIEFS)))
        return Residuals(errors[kept], weights[kept], slopes[kept].T, self.shared + self.own, numbers + numbers)

    def _parts_of_figures(self, values: Array) -> Array:
        """[run, figure, number]: the time that is in proportion to each number, as a share of the simulated time."""
        of_steps = self._parts_of_steps(values)
        by_figure = [np.add.reduceat(of_steps * shares[:, None], self.first_steps) for shares in self.shares_per_second]
        parts = np.stack(by_figure, axis=1)
        front_end = [_AT[name] for name in FRONT_END]
        parts[:, :, front_end] = self.front_end_shares * values[front_end]
        return parts

    def _parts_of_steps(self, values: Array) -> Array:
        """[step, number]: `EngineHost.whole_step`, split by the number that each part is in proportion to."""
        kernels = self.kernel_seconds * values[_KERNELS]
        device, launching = kernels.sum(axis=1), self.launch_seconds * values[_AT["launch_cost"]]
        overlapped = (device**LAUNCH_OVERLAP + launching**LAUNCH_OVERLAP) ** (1 / LAUNCH_OVERLAP)
        parts = np.zeros((len(device), len(BELIEFS)))
        parts[:, _KERNELS] = kernels * ((device / overlapped) ** (LAUNCH_OVERLAP - 1))[:, None]
        parts[:, _AT["launch_cost"]] = launching * (launching / overlapped) ** (LAUNCH_OVERLAP - 1)
        parts[:, _AT["step_us"]] = 1e-6 * values[_AT["step_us"]]
        parts[:, _AT["sequence_us"]] = 1e-6 * values[_AT["sequence_us"]] * self.requests
        streaming = 1e-6 * values[_AT["stream_us"]] * self.requests
        waits_for_streaming = streaming > parts.sum(axis=1)
        parts[waits_for_streaming] = 0
        parts[waits_for_streaming, _AT["stream_us"]] = streaming[waits_for_streaming]
        return parts
