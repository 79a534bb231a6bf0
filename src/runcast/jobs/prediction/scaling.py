"""Carry a measurement on one device over to another.

The measurement says how far the model is off for this workload. That ratio is then applied on the target.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from statistics import geometric_mean, median

import numpy as np

from runcast.base.errors import RuncastError
from runcast.base.units import format_seconds
from runcast.hardware.catalogue import is_named
from runcast.hardware.device import Device
from runcast.jobs.prediction.result import OperatorDifference
from runcast.step.costs.cost_model import Array
from runcast.step.job import Job, Terms
from runcast.step.pricing import price
from runcast.step.step import Step
from runcast.trace.trace import Measured

_SUSPICIOUS_RATIO = 3
# A CPU and a GPU run different libraries, so an operator that is slow on one need not be on the other.
_MOST_ACROSS_KINDS = 1.25


@dataclass(frozen=True)
class Scaling:
    """What measurements do to one device's prediction. The defaults are for a job without any."""

    op_factors: tuple[Array, ...] | None = None  # for each op of each segment
    ratio: float = 1.0  # for the whole step, once those are applied
    is_alike: bool = False  # the measured device is of the same kind, so the interval is that of scaled predictions
    basis: str = ""
    notes: tuple[str, ...] = ()
    interval: tuple[float, float] | None = None  # where a profiler's trace has corrected the step
    differences: tuple[OperatorDifference, ...] = ()


class OtherJobError(RuncastError):
    """A measurement is not of the job, so no device can use it."""


def is_scaled(job: Job) -> bool:
    measured = job.terms.measured_seconds
    return bool(job.measured_trace or (job.trace.measured if measured is None else measured))


def scaling_of(job: Job) -> Scaling:
    if job.measured_trace or not is_scaled(job):
        return Scaling()
    if job.terms.measured_seconds:
        return _from_totals(job)
    try:
        return _from_operators(job)
    except RuncastError as error:
        return Scaling(notes=(f"The profile's measurements are not used: {error}",))


def _from_totals(job: Job) -> Scaling:
    as_measured = replace(job.without_model(), terms=Terms())  # at the device's own clock
    ratios, sources, notes = {}, [], []
    for name, seconds in (job.terms.measured_seconds or {}).items():
        try:
            predicted = _predicted_seconds(as_measured.on(job.terms.measured_devices[name]))
        except RuncastError as error:
            raise RuncastError(f"cannot scale from the time measured on {name}: {error}") from error
        ratio = ratios[name] = seconds / predicted if predicted else 1.0
        sources.append(f"{format_seconds(seconds)} on {name}")
        if not 1 / _SUSPICIOUS_RATIO < ratio < _SUSPICIOUS_RATIO:
            notes.append(
                f"{name} was measured at {format_seconds(seconds)} but predicted at "
                f"{format_seconds(predicted)}. Check the unit, and that the workload and engine are the same."
            )
    ratio = ratios.get(job.device.name) or geometric_mean(ratios.values())
    return Scaling(ratio=ratio, is_alike=True, basis=f"Scaled from {' and '.join(sources)}.", notes=tuple(notes))


@lru_cache(maxsize=4)
def _predicted_seconds(job: Job) -> float:
    return price(job).seconds()


def _from_operators(job: Job) -> Scaling:
    """Raises RuncastError with the reason if the profile's measurements cannot be used."""
    assert job.trace.measured is not None
    if job.runtime.compiled or job.trace.options.quantize not in (None, "none"):
        raise RuncastError("they were taken in eager PyTorch without quantisation.")
    source = _measuring_device(job.trace.measured, job.terms.known_devices)
    plain = Job(source=job.source, workload=job.workload, device=source, parameters=job.parameters)
    op_factors, remainder = _operator_ratios(plain.without_model())
    basis = f"Scaled operator by operator from the profile's measurements on {source.name}"
    if (job.device.architecture == "cpu") == (source.architecture == "cpu"):
        return Scaling(op_factors, remainder, is_alike=True, basis=f"{basis}.")
    limited = tuple(each.clip(1 / _MOST_ACROSS_KINDS, _MOST_ACROSS_KINDS) for each in op_factors)
    return Scaling(limited, basis=f"{basis}, by at most {_MOST_ACROSS_KINDS:g} times, as only one of the two is a CPU.")


@lru_cache(maxsize=2)
def _operator_ratios(job: Job) -> tuple[tuple[Array, ...], float]:
    """Measured over predicted on the measuring device: for each op, and for the whole step once those are applied."""
    trace = job.trace
    assert trace.measured is not None
    predicted = _by_op(price(job))
    measured = [np.array([op.seconds or 0.0 for op in segment.ops]) for segment in trace.segments]
    # Timing each operator slows the run, so the times are fitted inside the uninstrumented total.
    total = median(trace.measured.samples_seconds)
    timed = sum(segment.steps * seconds.sum() for segment, seconds in zip(trace.segments, measured, strict=True))
    shrink = min(1.0, total / timed) if timed else 1.0
    factors = tuple(
        np.divide(shrink * seconds, expected, out=np.ones(len(seconds)), where=(expected > 0) & (seconds > 0))
        for seconds, expected in zip(measured, predicted, strict=True)
    )
    scaled = price(job, op_factors=factors).seconds()
    return factors, total / scaled if scaled else 1.0


def _by_op(step: Step) -> list[Array]:
    seconds = [np.zeros(len(segment.ops)) for segment in step.trace.segments]
    launches = np.split(step.launch_seconds(), step.timeline.starts[1:-1])
    for schedule, own in zip(step.lowered.schedules, launches, strict=True):
        segment = step.trace.segments[schedule.segment]
        seconds[schedule.segment] += np.bincount(schedule.op, own, len(segment.ops)) / segment.steps
    return seconds


def _measuring_device(measured: Measured, devices: Sequence[Device]) -> Device:
    """A calibration of the very machine is preferred to a catalogue entry of the same name."""
    for device in devices:
        calibration = device.calibration or {}
        same_machine = measured.hardware_id and calibration.get("host", {}).get("hardware_id") == measured.hardware_id
        # Only a run on a CPU records its threads.
        if same_machine and measured.threads == (calibration["threads"] if device.architecture == "cpu" else None):
            return device
    for device in devices:
        if device.calibration is None and is_named(device, measured.device):
            return device
    threads = f" --threads {measured.threads}" if measured.threads else ""
    raise RuncastError(f"runcast has no model of {measured.device}. Run `runcast calibrate{threads}` on that machine.")
