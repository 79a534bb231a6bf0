"""One fit on all the runs, and one without each origin."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from runcast.fit.intervals import LeftOutError, interval
from runcast.fit.serving import fit_engines
from runcast.fit.serving_memory import fit_engine_memory
from runcast.runtimes.serving_fit import ServingFit
from serving_suite.runs import MeasuredRun

INTERVAL_COLUMNS = {"ttft": "ttft_ms", "tpot": "tpot_ms", "throughput": "output_tokens_per_s"}


class Outcome(NamedTuple):
    """A run, and its prediction by a fit that saw nothing of its origin."""

    run: MeasuredRun
    predicted: Mapping[str, float | None]


class Fits(NamedTuple):
    whole: ServingFit
    without: Mapping[str, ServingFit]  # by origin
    outcomes: Sequence[Outcome]
    unfitted_outcomes: Sequence[Outcome]


def fit_and_leave_out(runs: Sequence[MeasuredRun], start: ServingFit, unfitted: Sequence[MeasuredRun] = ()) -> Fits:
    """`start` only decides which requests share which step. Every fit sets out from the priors.

    The `unfitted` runs are in no fit. Each is predicted without its origin, and without any run of its architecture.

    One origin has all the logs of memory. Each of their models is predicted by a fit on the other models.
    """
    logs = {run: run.logged_memory(start) for run in runs if run.measured("kv_cache_gib")}
    if logs:
        start = fit_engine_memory(list(logs.values()), start)
    timed = [run for run in runs if run not in logs]
    by_run = {run: found for run in timed if not run.unexplained and (found := run.benchmarked(start))}
    benchmarked = list(by_run.values())
    without = {
        origin: fit_engines([each for each in benchmarked if each.origin != origin], start)
        for origin in dict.fromkeys(run.origin for run in timed)
    }
    outcomes = [Outcome(run, run.predicted(without[run.origin])) for run in timed]
    for model in dict.fromkeys(run.row["model"] for run in logs):
        fit = fit_engine_memory([log for run, log in logs.items() if run.row["model"] != model], start)
        outcomes += [Outcome(run, run.predicted(fit)) for run in logs if run.row["model"] == model]
    without = {
        origin: _with_intervals(fit, [each for each in outcomes if each.run.origin != origin])
        for origin, fit in without.items()
    }
    unfitted_outcomes = []
    for origin, architecture in dict.fromkeys((run.origin, run.architecture) for run in unfitted):
        others = [found for run, found in by_run.items() if run.origin != origin and run.architecture != architecture]
        fit = replace(fit_engines(others, start), intervals=without[origin].intervals)
        without[f"{origin}-and-{architecture}"] = fit
        own = [run for run in unfitted if (run.origin, run.architecture) == (origin, architecture)]
        unfitted_outcomes += [Outcome(run, run.predicted(fit)) for run in own]
    return Fits(_with_intervals(fit_engines(benchmarked, start), outcomes), without, outcomes, unfitted_outcomes)


def _with_intervals(fit: ServingFit, outcomes: Sequence[Outcome]) -> ServingFit:
    """An origin's steps may be as much faster as another's were slower. A first token is only ever held up."""
    errors = {name: _errors(outcomes, name) for name in INTERVAL_COLUMNS}
    intervals = {
        kind: {name: interval(known, kind, symmetric=name != "ttft").rounded() for name, known in errors.items()}
        for kind in fit.intervals
    }
    return replace(fit, intervals=intervals)


def _errors(outcomes: Sequence[Outcome], name: str) -> list[LeftOutError]:
    """Few tables have both the time per token and the throughput. Each stands in for the other where that is blank."""
    errors = []
    for run, cells in outcomes:
        ratios = {
            each: run.measured(column) / cells[column]
            for each, column in INTERVAL_COLUMNS.items()
            if run.measured(column) and cells[column]
        }
        for one, other in (("tpot", "throughput"), ("throughput", "tpot")):
            if other in ratios:
                ratios.setdefault(one, 1 / ratios[other])
        if name in ratios:
            errors.append(LeftOutError(ratios[name], run.origin, run.row["model"], run.interval_kind))
    return errors
