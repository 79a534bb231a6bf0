"""Predict every row with parameters that never saw it, on the timeline that `runcast.predict` follows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from runcast.fit.observations import Observations, evaluate
from runcast.hardware.catalogue import find_device
from runcast.step.costs.datasheet.evidence import interval_key
from runcast.step.costs.datasheet.parameters import Parameters
from runcast.step.step import situation_of

from .cases import Case
from .fits import Fits, Prepared, observe

OPERATORS_ONLY, FAMILY_OUT, GPU_OUT, SCALED = "operators only", "family left out", "GPU left out", "scaled"


@dataclass(frozen=True, eq=False)
class Outcome:
    case: Case
    method: str
    left_out: str  # the fold or the architecture
    seconds: float
    situation: str  # which interval the prediction gets
    baseline_seconds: float | None = None
    source: Case | None = None  # the measurement that it was scaled from

    @property
    def error(self) -> float:
        return abs(self.seconds / self.case.seconds - 1)


def roofline_seconds(operators: np.ndarray, case: Case) -> float:
    """Each kind of operator at the datasheet's peak or bandwidth, whichever is slower."""
    device, dtype = find_device(case.device), dict(case.workload.options)["dtype"].removeprefix("amp-")
    peak = device.flops_per_second.get(f"{dtype}_matrix", device.flops_per_second[dtype])
    return float((operators / (peak / 2, device.memory_bytes_per_second)).max(axis=1).sum()) / case.tp


def predict_all(prepared: dict[Case, Prepared], fits: Fits) -> list[Outcome]:
    parts = observe(prepared, to_fit=False).parts

    def predicted(
        seen: Observations, cases: list[Case], parameters: Parameters, method: str, left_out: object
    ) -> Iterator[Outcome]:
        result = evaluate(seen, parameters)
        for case, seconds, host in zip(cases, result.seconds, result.host_seconds, strict=True):
            if method != FAMILY_OUT or case.fold == left_out:
                lowered, operators = prepared[case]
                situation = situation_of(lowered.target, dict(case.workload.options).get("mode", ""), host / seconds)
                baseline = case.published_seconds or roofline_seconds(operators, case)
                key = interval_key(seen.device, situation, parameters)
                yield Outcome(case, method, str(left_out), seconds + case.copy_seconds, key, baseline)

    outcomes: list[Outcome] = []
    for seen, cases in parts:
        if any(case.table == "neusight nvidia" for case in cases):
            found = predicted(seen, cases, fits.operators_only, OPERATORS_ONLY, "")
            outcomes += [each for each in found if each.case.table == "neusight nvidia"]
        for fold, parameters in fits.without_fold.items():
            outcomes += predicted(seen, cases, parameters, FAMILY_OUT, fold)
    for architecture, parameters in fits.without_architecture.items():
        alike: dict[object, list[Outcome]] = {}
        for seen, cases in parts:
            if seen.device.architecture == architecture or any(case.table == "timm eager" for case in cases):
                for each in predicted(seen, cases, parameters, GPU_OUT, architecture):
                    outcomes += [each] * (seen.device.architecture == architecture)
                    if (case := each.case).table == "timm eager":
                        alike.setdefault((case.workload, case.batch, case.software), []).append(each)
        outcomes += [
            Outcome(
                target.case,
                SCALED,
                architecture,
                target.seconds * source.case.seconds / source.seconds,
                "scaled",
                source=source.case,
            )
            for group in alike.values()
            for target in group
            for source in group
            if find_device(target.case.device).architecture == architecture and source.case.device != target.case.device
        ]
    return outcomes
