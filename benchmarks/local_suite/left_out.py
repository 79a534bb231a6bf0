"""Predicts each run from a fit that has seen neither its origin nor its machine."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from multiprocessing import get_context
from os import cpu_count
from typing import NamedTuple

from local_suite.runs import Run
from runcast.fit.intervals import LeftOutError, interval
from runcast.fit.local import fit_local
from runcast.jobs.local.prediction import CORRECTED, PHASES, SITUATIONS, predict_local
from runcast.step.costs.local.parameters import LocalParameters

_FEWEST_MACHINES = 5  # a kind of run that fewer have measured takes the interval of all runs
_runs: Sequence[Run] = ()  # forked workers read it


class Scored(NamedTuple):
    run: Run
    predicted: float  # tokens a second
    is_inside: bool = False  # the 80% interval that the other origins' errors give

    @property
    def error(self) -> float:
        return abs(self.predicted / self.run.rate - 1)

    @property
    def ratio(self) -> float:
        """Of the measured time to the predicted one."""
        return self.predicted / self.run.rate


def predict_left_out(runs: Sequence[Run]) -> list[Scored]:
    global _runs
    _runs = runs
    folds: dict[tuple[str, str], list[Run]] = defaultdict(list)
    origins_of = defaultdict(set)
    for run in runs:
        origins_of[_chip(run)].add(run.timed.origin)
    for run in runs:  # the machines that only this origin has leave with it, in one fit
        folds[run.timed.origin, _chip(run) if len(origins_of[_chip(run)]) > 1 else ""].append(run)
    with get_context("fork").Pool(cpu_count()) as pool:
        fits = pool.starmap(_fit_without, folds, chunksize=1)
    return [
        Scored(run, _predicted(run, fitted)) for own, fitted in zip(folds.values(), fits, strict=True) for run in own
    ]


def score_left_out(runs: Sequence[Run]) -> list[Scored]:
    scored = predict_left_out(runs)
    intervals = {
        origin: intervals_of([each for each in scored if each.run.timed.origin != origin])
        for origin in {run.timed.origin for run in runs}
    }
    return [each._replace(is_inside=_holds(intervals[each.run.timed.origin], each)) for each in scored]


def _chip(run: Run) -> str:
    """A machine whatever its memory, its power mode and the size of its GPU."""
    return re.sub(r"-([\d.]+gb|\d+c|\d+w)\b", "", run.job.device.name)


def _fit_without(origin: str, chip: str) -> LocalParameters:
    return fit_local([run.timed for run in _runs if run.timed.origin != origin and _chip(run) != chip])


def _predicted(run: Run, fitted: LocalParameters) -> float:
    prediction = predict_local(replace(run.job, local_parameters=fitted))
    return prediction.prompt_tokens_per_second if run.phase == "prefill" else prediction.output_tokens_per_second


def _holds(intervals: dict[str, list[float]], scored: Scored) -> bool:
    low, high = intervals[f"{scored.run.phase} {scored.run.situation}"]
    return low <= scored.ratio <= high


def intervals_of(scored: Sequence[Scored]) -> dict[str, list[float]]:
    intervals = {}
    for phase in PHASES:
        own = [each for each in scored if each.run.phase == phase]
        errors = [_error(each, each.ratio) for each in own]
        corrected = list(_corrected_errors(own))
        for situation in SITUATIONS:
            machines = {each.group for each in errors if each.kind == situation}
            kind = situation if len(machines) >= _FEWEST_MACHINES else None
            intervals[f"{phase} {situation}"] = interval(errors, kind).rounded()
            intervals[f"{phase} {situation} {CORRECTED}"] = interval(corrected, kind, symmetric=True).rounded()
    return intervals


def _error(scored: Scored, ratio: float) -> LeftOutError:
    timed = scored.run.timed
    return LeftOutError(ratio, (timed.origin, timed.machine), timed.machine, scored.run.situation)


def _corrected_errors(scored: Sequence[Scored]) -> Iterator[LeftOutError]:
    """Of each run, once the first run of the same model on its machine has corrected it."""
    first: dict[object, float] = {}
    for each in scored:
        timed = each.run.timed
        key = (timed.origin, timed.machine, timed.test, each.run.situation)
        if key in first:
            yield _error(each, each.ratio / first[key])
        first.setdefault(key, each.ratio)
