"""Carry a measurement on one device over to another.

The measurement says how far the model is off for this workload. That ratio is then applied on the target.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import geometric_mean, median

import numpy as np

from runcast.base.errors import RuncastError
from runcast.base.units import format_seconds
from runcast.hardware.catalogue import all_devices, find_device, is_named
from runcast.hardware.device import Device
from runcast.jobs.prediction.question import Question
from runcast.runtimes.setup import Setup
from runcast.step.costs.cost_model import Array
from runcast.step.costs.pricing import cost_model_for
from runcast.step.estimate import Estimate, estimate
from runcast.trace.trace import Measured, Trace

_SUSPICIOUS_RATIO = 3
# A CPU and a GPU run different libraries, so an operator that is slow on one need not be on the other.
_MOST_ACROSS_KINDS = 1.25


@dataclass(frozen=True)
class TotalScaling:
    ratios: Mapping[str, float]  # measured over predicted, by device
    basis: str
    notes: tuple[str, ...]

    def ratio_for(self, device: Device) -> float:
        return self.ratios.get(device.name) or geometric_mean(self.ratios.values())


@dataclass(frozen=True)
class OperatorScaling:
    source: Device
    factors: tuple[Array, ...]  # measured over predicted, for each op of each segment
    remainder: float  # the same for the whole step, once the factors are applied

    def for_device(self, device: Device) -> "OperatorScaling":
        if (device.architecture == "cpu") == (self.source.architecture == "cpu"):
            return self
        limits = (1 / _MOST_ACROSS_KINDS, _MOST_ACROSS_KINDS)
        return OperatorScaling(self.source, tuple(each.clip(*limits) for each in self.factors), 1.0)

    def basis_for(self, device: Device) -> str:
        text = f"Scaled operator by operator from the profile's measurements on {self.source.name}"
        limited = self.for_device(device) is not self
        return text + (
            f", by at most {_MOST_ACROSS_KINDS:g} times, as only one of the two is a CPU." if limited else "."
        )


def scale_from_totals(trace: Trace, question: Question) -> TotalScaling:
    measured = [(find_device(name), seconds) for name, seconds in (question.measured_seconds or {}).items()]
    as_measured = replace(question, clock_mhz=None)
    ratios, notes = {}, []
    for device, seconds in measured:
        try:
            predicted = estimate(trace, question.setup, as_measured.cost_model(device, trace.options)).seconds()
        except RuncastError as error:
            raise RuncastError(f"cannot scale from the time measured on {device.name}: {error}") from error
        ratio = ratios[device.name] = seconds / predicted if predicted else 1.0
        if not 1 / _SUSPICIOUS_RATIO < ratio < _SUSPICIOUS_RATIO:
            notes.append(
                f"{device.name} was measured at {format_seconds(seconds)} but predicted at "
                f"{format_seconds(predicted)}. Check the unit, and that the workload and engine are the same."
            )
    sources = " and ".join(f"{format_seconds(seconds)} on {device.name}" for device, seconds in measured)
    return TotalScaling(ratios, f"Scaled from {sources}.", tuple(notes))


def scale_from_operators(trace: Trace, question: Question) -> OperatorScaling:
    """Raises RuncastError with the reason if the profile's measurements cannot be used."""
    assert trace.measured is not None
    if question.setup.engine != "eager" or trace.options.quantize not in (None, "none"):
        raise RuncastError("they were taken in eager PyTorch without quantisation.")
    source = _measuring_device(trace.measured)
    model = cost_model_for(source, parameters=question.parameters)
    plain = estimate(trace, Setup(), model)
    predicted = _by_op(plain)
    measured = [np.array([op.seconds or 0.0 for op in segment.ops]) for segment in trace.segments]
    # Timing each operator slows the run, so the times are fitted inside the uninstrumented total.
    total = median(trace.measured.samples_seconds)
    timed = sum(segment.steps * seconds.sum() for segment, seconds in zip(trace.segments, measured, strict=True))
    shrink = min(1.0, total / timed) if timed else 1.0
    factors = tuple(
        np.divide(shrink * seconds, expected, out=np.ones(len(seconds)), where=(expected > 0) & (seconds > 0))
        for seconds, expected in zip(measured, predicted, strict=True)
    )
    scaled = estimate(trace, Setup(), model, factors).seconds()
    return OperatorScaling(source, factors, total / scaled if scaled else 1.0)


def _by_op(plain: Estimate) -> list[Array]:
    seconds = [np.zeros(len(segment.ops)) for segment in plain.trace.segments]
    launches = np.split(plain.launch_seconds(), plain.timeline.starts[1:-1])
    for schedule, own in zip(plain.lowered.schedules, launches, strict=True):
        segment = plain.trace.segments[schedule.segment]
        seconds[schedule.segment] += np.bincount(schedule.op, own, len(segment.ops)) / segment.steps
    return seconds


def _measuring_device(measured: Measured) -> Device:
    """A calibration of the very machine is preferred to a catalogue entry of the same name."""
    devices = all_devices()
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
