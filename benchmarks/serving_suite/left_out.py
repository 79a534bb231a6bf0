"""One fit on all the runs, and each run's prediction by a fit that never saw its group."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from runcast.runtimes.serving_fit import ServingFit
from serving_suite.engine_fitting import Problem, fit_memory, sketch
from serving_suite.runs import MeasuredRun


class Outcome(NamedTuple):
    run: MeasuredRun
    predicted: Mapping[str, float | None]


def fit_and_leave_out(
    runs: Sequence[MeasuredRun], start: ServingFit, *, by_model: bool = False
) -> tuple[ServingFit, list[Outcome]]:
    """`start` only decides which requests share which step. Every fit sets out from the priors."""

    def group(run: MeasuredRun) -> object:
        return run.row["model"] if by_model else run.layout

    caches = [run for run in runs if run.measured("kv_cache_gib")]
    start = _with_shared(start, fit_memory(caches, start) if caches else {})
    sketches = [each for run in runs if not (run in caches or run.unexplained) and (each := sketch(run, start))]
    problem = Problem(sketches)

    def fit_without(left_out: object) -> ServingFit:
        used = np.array([group(each.run) != left_out for each in sketches])
        values = problem.fitted(problem.solve(used))
        fit = ServingFit(values | {"": start.values[""] | values[""]}, start.intervals)
        kept = [run for run in caches if group(run) != left_out]
        return fit if len(kept) == len(caches) else _with_shared(fit, fit_memory(kept, fit))

    fits = {key: fit_without(key) for key in dict.fromkeys(map(group, runs))}
    return fit_without(None), [Outcome(run, run.predicted(fits[group(run)])) for run in runs]


def _with_shared(fit: ServingFit, values: Mapping[str, float]) -> ServingFit:
    return ServingFit({**fit.values, "": {**fit.values[""], **values}}, fit.intervals)
