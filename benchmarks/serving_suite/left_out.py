"""One fit on all the runs, and each run's prediction by a fit that never saw its group."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from runcast.fit.serving import fit_engines
from runcast.fit.serving_memory import fit_engine_memory
from runcast.runtimes.serving_fit import SHARED, ServingFit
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

    logs = {run: run.logged_memory(start) for run in runs if run.measured("kv_cache_gib")}
    if logs:
        start = fit_engine_memory(list(logs.values()), start)
    timed = [run for run in runs if not (run in logs or run.unexplained)]
    benchmarked = {run: found for run in timed if (found := run.benchmarked(start))}

    def fit_without(left_out: object) -> ServingFit:
        values = fit_engines([found for run, found in benchmarked.items() if group(run) != left_out])
        fit = replace(start, values=values | {SHARED: {**start.values[SHARED], **values[SHARED]}})
        kept_logs = [log for run, log in logs.items() if group(run) != left_out]
        return fit if len(kept_logs) == len(logs) else fit_engine_memory(kept_logs, fit)

    fits = {key: fit_without(key) for key in dict.fromkeys(map(group, runs))}
    return fit_without(None), [Outcome(run, run.predicted(fits[group(run)])) for run in runs]
