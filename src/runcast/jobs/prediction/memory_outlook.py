"""Whether a script's whole job fits, where the steps that were seen do."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf
from typing import TypeVar

from runcast.base.units import format_bytes
from runcast.jobs.prediction.result import Prediction
from runcast.runtimes import peak
from runcast.runtimes.caching_allocator import ALLOCATOR
from runcast.step.step import Step
from runcast.trace.trace import MemoryOutlook, Trace

P = TypeVar("P", bound=Prediction)

_NOTICEABLE_BYTES = 2**20  # a step
_LARGER_BATCH = 1.25
_LONGEST_JOB_STEPS = 10**6  # that is reckoned with, where a job's length is unknown


def with_outlook(prediction: P, step: Step, outlook: MemoryOutlook) -> P:
    """`fits` becomes None where the rest of the job may need more."""
    job_steps, last_step, notes = steps_of(prediction), _last_fitting_step(step, outlook), []
    doubt = _memory_doubt(prediction, outlook, last_step, job_steps)
    if ALLOCATOR.needed_bytes(step.memory) + step.trace.unpriced_bytes > step.job.device.memory_bytes:
        doubt = doubt or "there may be no room for its engine's own buffers"
    if prediction.fits and doubt:
        prediction = replace(prediction, fits=None)
        notes.append(f"The steps that were seen fit. Whether the job does is unknown: {doubt}.")
    notes += _growth_notes(prediction, outlook, last_step, job_steps)
    return replace(prediction, notes=(*notes, *prediction.notes))


def steps_of(prediction: Prediction) -> int | None:
    """Of the whole job, if its size is known."""
    return round(prediction.job_hours * 3600 / (prediction.seconds or 1)) if prediction.job_hours else None


def why_memory_may_pass(prediction: Prediction, trace: Trace, limit_bytes: float) -> str:
    """Why the rest of the job may take more than a limit that the steps which were seen keep to. It may be empty."""
    outlook = trace.loop.memory_outlook if trace.loop else MemoryOutlook()
    room_bytes = limit_bytes - (prediction.peak_memory_bytes or 0)
    activations_bytes = prediction.memory.activations_bytes if prediction.memory else 0
    if outlook.doubt:
        return outlook.doubt
    if outlook.growth_bytes * min(outlook.unseen_growth_steps, steps_of(prediction) or _LONGEST_JOB_STEPS) > room_bytes:
        return "its memory grows"
    if outlook.may_meet_larger_batches and (_LARGER_BATCH - 1) * activations_bytes > room_bytes:
        return "its batches vary, and not all were seen"
    return "its engine has buffers of its own" if trace.unpriced_bytes > room_bytes else ""


def _memory_doubt(prediction: Prediction, outlook: MemoryOutlook, last_step: float, job_steps: int | None) -> str:
    if outlook.doubt:
        return outlook.doubt
    if last_step < min(outlook.unseen_growth_steps, job_steps or _LONGEST_JOB_STEPS):
        return "its memory grows"
    if outlook.may_meet_larger_batches and prediction.memory is not None:
        larger = replace(
            prediction.memory, activations_bytes=round(_LARGER_BATCH * prediction.memory.activations_bytes)
        )
        if ALLOCATOR.needed_bytes(larger) > (prediction.device_memory_bytes or 0):
            return f"its batches vary, and one that is {_LARGER_BATCH - 1:.0%} larger than any seen would not fit"
    return ""


def _growth_notes(
    prediction: Prediction, outlook: MemoryOutlook, last_step: float, job_steps: int | None
) -> Iterator[str]:
    if not outlook.growth_bytes or (prediction.fits and outlook.growth_bytes < _NOTICEABLE_BYTES):
        return
    size = format_bytes(round(outlook.growth_bytes))
    growth = f"Memory grows by {size} a step, as tensors from {outlook.growth_line} are kept."
    if prediction.fits:
        yield f"{growth} There is room for as many as the script keeps."
    elif outlook.first_steps < last_step < (job_steps or _LONGEST_JOB_STEPS):
        yield f"{growth} Unless they are freed, it runs out near step {last_step:,.0f}."
    else:
        yield growth


def _last_fitting_step(step: Step, outlook: MemoryOutlook) -> float:
    """If the steps that are timed went on growing."""
    if not outlook.growth_bytes:
        return inf
    pairs = zip(step.trace.segments, step.lowered.lifetimes, strict=False)
    needed_bytes = min(ALLOCATOR.needed_bytes(peak.peak_of([each])) for segment, each in pairs if not segment.aside)
    return outlook.first_steps + (step.job.device.memory_bytes - needed_bytes) / outlook.growth_bytes
