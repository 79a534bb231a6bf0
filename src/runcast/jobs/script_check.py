"""Holding a script's prediction to limits and to a saved run, as continuous integration does."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf
from numbers import Real
from typing import Annotated, Any

from runcast.base.errors import RuncastError
from runcast.base.options import Bytes, Duration, Money, Rate, Typed, checked, declared, option, options_of
from runcast.base.units import format_apart, format_bytes, parse_share
from runcast.jobs.planning.limits import Limits
from runcast.jobs.prediction.memory_outlook import why_memory_may_pass
from runcast.jobs.prediction.predictor import PricedJob
from runcast.jobs.prediction.result import Prediction
from runcast.jobs.saved_run import SavedRun
from runcast.results.increase import Growth

FIGURE_NAMES = {
    "seconds": "Step time",
    "seconds_per_token": "Time per token",
    "seconds_per_sample": "Time per sample",
    "job_seconds": "Job time",
    "memory_bytes": "Peak memory",
}


def _increase(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < inf:
        raise RuncastError(f"{name} must be a share such as 0.05, not {value!r}.")
    return float(value)


def _path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise RuncastError(f"{name} must be the path of a saved run, not {value!r}.")
    return str(os.fspath(value))


_Increase = Annotated[float, checked(_increase), Typed("PERCENT", parse_share)]
_Path = Annotated[str, checked(_path), Typed("FILE")]


@declared
class ScriptLimits:
    """Those that `plan` has too mean the same there."""

    max_latency_seconds: Duration | None = option(
        None, "Fail if a step may take longer than this, such as 500ms.", flag="--max-latency"
    )
    min_throughput: Rate | None = option(
        None, "Fail below this many tokens a second, such as 5k. For a model without tokens, it counts samples."
    )
    max_memory_bytes: Bytes | None = option(
        None, "Fail if the peak memory of a device is above this, such as 24GB.", flag="--max-memory"
    )
    max_job_seconds: Duration | None = option(
        None, "Fail if the whole job may take longer than this, such as 30d.", flag="--deadline"
    )
    max_job_cost: Money | None = option(
        None,
        "Fail if the whole job may cost more than this, such as 2k, in the currency of the prices.",
        flag="--budget",
    )
    must_fit: bool = option(False, "Fail if the job does not fit, or if that is unknown.")
    against: _Path | None = option(None, "Compare time and memory with a run saved by -o or --json.")
    max_increase: _Increase | None = option(
        None, "With --against, fail if the time or the memory grew by more than this. Default: 0%."
    )

    def __post_init__(self) -> None:
        if self.max_increase is not None and self.against is None:
            raise RuncastError("--max-increase needs a saved run to compare with. Add --against FILE.")


@dataclass(frozen=True, slots=True)
class ScriptCheck:
    missed: tuple[str, ...]  # such as "it misses the latency limit of 200 ms, at up to 240 ms"
    unchecked: tuple[str, ...]  # why a limit could not be checked
    against: tuple[Growth, ...] = ()
    max_increase: float = 0.0

    @property
    def passed(self) -> bool:
        return not self.missed and not self.unchecked

    def to_dict(self) -> dict[str, Any]:
        verdict = {"passed": self.passed, "missed": list(self.missed), "unchecked": list(self.unchecked)}
        return verdict | {"against": [each.to_dict() for each in self.against], "max_increase": self.max_increase}


def check_script(result: PricedJob, limits: ScriptLimits, saved: SavedRun | None) -> ScriptCheck | None:
    """None if nothing was asked."""
    if limits == ScriptLimits():
        return None
    prediction, max_increase = result.prediction, limits.max_increase or 0.0
    if prediction.error:
        return ScriptCheck((f"it cannot run there ({prediction.error.removesuffix('.')})",), ())
    missed, unchecked = list(_missed(prediction, limits)), list(_unchecked(result, limits))
    totals: list[Growth] = []
    if saved is not None:
        totals, reasons = saved.compared_with(result.job, prediction.to_dict())
        unchecked += reasons
        if grown := [FIGURE_NAMES[each.figure].lower() for each in totals if each.exceeds(max_increase)]:
            missed.append(f"{', '.join(grown)} grew by more than {max_increase * 100:g}%")
    return ScriptCheck(tuple(missed), tuple(unchecked), tuple(totals), max_increase)


def _missed(prediction: Prediction, limits: ScriptLimits) -> Iterator[str]:
    shared = {name: getattr(limits, name) for name in options_of(Limits).keys() & options_of(ScriptLimits).keys()}
    if prediction.job_cost is None:
        shared["max_job_cost"] = None
    for miss in Limits(**shared).missed_by(replace(prediction, device_memory_bytes=None)):
        yield f"it misses {miss.limit}, at {miss.reached}"
    if limits.must_fit and prediction.fits is False:
        needed_bytes = (prediction.peak_memory_bytes or 0) + (prediction.headroom_bytes or 0)
        needed, available = format_apart(format_bytes, needed_bytes, prediction.device_memory_bytes or 0)
        yield f"it does not fit: it needs {needed} of {available}"


def _unchecked(result: PricedJob, limits: ScriptLimits) -> Iterator[str]:
    prediction = result.prediction
    if (limits.max_job_seconds or limits.max_job_cost) and prediction.job_hours is None:
        yield "a deadline or a budget needs the job's length. Give --total-steps, --tokens or --samples"
    if limits.max_job_cost and prediction.price_per_hour is None:
        yield f"a budget needs a price. Give --price {prediction.device}=X"
    if limits.min_throughput and not (prediction.tokens_per_second or prediction.samples_per_second):
        yield "the script's tokens and samples could not be counted, so it has no throughput"
    if limits.must_fit and prediction.fits is None:
        yield "whether it fits is unknown"
    limit_bytes = limits.max_memory_bytes or 0
    is_under = limit_bytes >= (prediction.peak_memory_bytes or 0)
    if limit_bytes and is_under and (doubt := why_memory_may_pass(prediction, result.job.trace, limit_bytes)):
        yield f"its memory may pass the limit later: {doubt}"
