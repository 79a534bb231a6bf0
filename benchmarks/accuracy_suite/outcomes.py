"""Predict every row with parameters that never saw it, as `runcast.predict` would."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runcast.fit.intervals import Interval
from runcast.fit.observations import evaluate
from runcast.hardware.catalogue import find_device
from runcast.jobs.parsing import parse_jobs
from runcast.step.costs.datasheet.evidence import interval_key
from runcast.step.costs.datasheet.parameters import Parameters
from runcast.step.job import Job
from runcast.step.pricing import price
from runcast.step.serving import engine_intervals
from runcast.step.step import situation_of

from .cases import Case
from .fits import Fits, Prepared, architecture_of, observe
from .profiles import profile_of

OPERATORS_ONLY, FAMILY_OUT, GPU_OUT, SCALED = "operators only", "family left out", "GPU left out", "scaled"
_NEUSIGHT, _TIMM = "neusight nvidia", "timm eager"
_NO_ENGINE = Interval(1, 1)


@dataclass(frozen=True, eq=False)
class Outcome:
    case: Case
    method: str
    left_out: str  # the fold or the architecture
    seconds: float
    situation: str  # which interval the prediction gets
    baseline_seconds: float | None = None
    source: Case | None = None  # the measurement that it was scaled from
    engine_interval: Interval = _NO_ENGINE  # a prediction for a serving engine is at least this uncertain

    @property
    def ratio(self) -> float:
        return self.case.seconds / self.seconds

    @property
    def error(self) -> float:
        return abs(self.seconds / self.case.seconds - 1)


class _Predicted(NamedTuple):
    case: Case
    seconds: float
    host_seconds: float
    engine_interval: Interval = _NO_ENGINE


def roofline_seconds(operators: np.ndarray, case: Case) -> float:
    """Each kind of operator at the datasheet's peak or bandwidth, whichever is slower."""
    device, dtype = find_device(case.device), dict(case.workload.options)["dtype"].removeprefix("amp-")
    peak = device.flops_per_second.get(f"{dtype}_matrix", device.flops_per_second[dtype])
    return float((operators / (peak / 2, device.memory_bytes_per_second)).max(axis=1).sum()) / case.tp


class _Predictor:
    """Predicts rows as `runcast.predict` does, with any parameters."""

    def __init__(self, prepared: dict[Case, Prepared], cache: Path) -> None:
        self.prepared = prepared
        self.jobs = {case: _job(case, cache) for case, each in prepared.items() if each.lowered.target.runtime.server}
        self.parts = observe(
            {case: each for case, each in prepared.items() if case not in self.jobs}, to_fit=False
        ).parts

    def outcomes(
        self, parameters: Parameters, method: str, left_out: object, wanted: Callable[[Case], bool]
    ) -> Iterator[Outcome]:
        for case, seconds, host_seconds, engine_interval in self._predict(parameters, wanted):
            lowered, operators = self.prepared[case]
            mode = dict(case.workload.options).get("mode", "")
            situation = situation_of(lowered.target, mode, host_seconds / seconds)
            yield Outcome(
                case,
                method,
                str(left_out),
                seconds=seconds + case.copy_seconds,
                situation=interval_key(find_device(case.device), situation, parameters),
                baseline_seconds=case.published_seconds or roofline_seconds(operators, case),
                engine_interval=engine_interval,
            )

    def _predict(self, parameters: Parameters, wanted: Callable[[Case], bool]) -> Iterator[_Predicted]:
        """An engine's rows go through `price`. The others are priced many at once, on the timeline that it follows."""
        for seen, cases in self.parts:
            if any(map(wanted, cases)):
                result = evaluate(seen, parameters)
                for case, seconds, host_seconds in zip(cases, result.seconds, result.host_seconds, strict=True):
                    if wanted(case):
                        yield _Predicted(case, seconds, host_seconds)
        for case, job in self.jobs.items():
            if wanted(case):
                step = price(replace(job, parameters=parameters))
                engine_interval = Interval(*engine_intervals(job, step.serving.model)["tpot"])
                yield _Predicted(case, step.seconds(), step.by_limit()["host"], engine_interval)


def _job(case: Case, cache: Path) -> Job:
    profile = profile_of(cache, case.workload, case.batch)
    (job,) = parse_jobs(profile, case.device, {"engine": case.engine, "tp": case.tp})
    return job


def predict_all(prepared: dict[Case, Prepared], fits: Fits, cache: Path) -> list[Outcome]:
    predictor = _Predictor(prepared, cache)
    outcomes = list(predictor.outcomes(fits.operators_only, OPERATORS_ONLY, "", lambda case: case.table == _NEUSIGHT))
    for fold, parameters in fits.without_fold.items():
        outcomes += predictor.outcomes(parameters, FAMILY_OUT, fold, lambda case, fold=fold: case.fold == fold)
    for architecture, parameters in fits.without_architecture.items():
        outcomes += _on_new_gpus(predictor, parameters, architecture)
    return outcomes


def _on_new_gpus(predictor: _Predictor, parameters: Parameters, architecture: str) -> Iterator[Outcome]:
    """The rows of an architecture that the fit left out: predicted alone, and scaled from each other GPU's time."""

    def is_new(case: Case) -> bool:
        return architecture_of(case) == architecture

    alike: dict[object, list[Outcome]] = {}
    for each in predictor.outcomes(parameters, GPU_OUT, architecture, lambda case: is_new(case) or case.table == _TIMM):
        case = each.case
        if is_new(case):
            yield each
        if case.table == _TIMM:
            alike.setdefault((case.workload, case.batch, case.software), []).append(each)
    for group in alike.values():
        for target, source in permutations(group, 2):
            if is_new(target.case) and source.case.device != target.case.device:
                seconds = target.seconds * source.case.seconds / source.seconds
                yield Outcome(target.case, SCALED, architecture, seconds, "scaled", source=source.case)
