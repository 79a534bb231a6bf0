"""A script's prediction: that of its trace, with the layout that it used and what only the run could show."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from math import inf
from typing import Any

import numpy as np

from runcast.base.units import format_bytes, format_seconds
from runcast.jobs.prediction.predictor import PricedJob, predict_job
from runcast.jobs.prediction.result import Prediction
from runcast.runtimes import peak
from runcast.runtimes.caching_allocator import ALLOCATOR, RUNTIME_BYTES
from runcast.sources.emulation.script_job import ScriptOutcome
from runcast.step.job import Job
from runcast.step.step import Step
from runcast.trace.counting import work_of
from runcast.trace.summary import Summary
from runcast.trace.trace import Trace

_LEAST_LOADING_SECONDS = 0.01  # less than this is lost in the emulation's own time
_NOTICEABLE_SHARE = 0.02
_NOTICEABLE_BYTES = 2**20  # a step
_LARGER_BATCH = 1.25
_LONGEST_JOB_STEPS = 10**6  # that is reckoned with, where a job's length is unknown


@dataclass(frozen=True, kw_only=True)
class ScriptPrediction(Prediction):
    total_steps: int | None = None  # that `job_hours` is for
    steps_seen: int | None = None  # that really ran
    out_of_memory_at: str | None = None  # the script's line, such as "model.py:52", if it does not fit
    loading_seconds: float | None = None  # that this machine took to load one step's data
    profile: Any = field(default=None, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        data = Prediction.to_dict(replace(self, profile=None))
        del data["profile"]
        return data | {"params": self.profile.params, "macs": self.profile.macs}


def predict_script(job: Job, profile: Summary, outcome: ScriptOutcome) -> PricedJob:
    _, step, plain = predict_job(job)
    values: dict[str, Any] = {each.name: getattr(plain, each.name) for each in fields(plain)}
    loading_seconds = job.trace.loop.loading_seconds if job.trace.loop else None
    result = ScriptPrediction(**values, profile=profile, loading_seconds=loading_seconds)
    return PricedJob(job, step, _with_outcome(result, step, outcome) if step else result)


def _with_outcome(result: ScriptPrediction, step: Step, outcome: ScriptOutcome) -> ScriptPrediction:
    trace, terms = step.trace, step.job.terms
    total_steps = None if terms.tokens or terms.samples or not trace.loop else trace.loop.total_steps
    result = replace(result, engine=_engine(trace), total_steps=total_steps, steps_seen=outcome.steps_seen or None)
    job_steps = round(result.job_hours * 3600 / (result.seconds or 1)) if result.job_hours else None
    last_step, notes = _last_fitting_step(step, outcome), []
    if not result.fits:
        result = replace(result, out_of_memory_at=_line_that_overflows(step, outcome))
    elif doubt := _memory_doubt(result, outcome, last_step, job_steps):
        result = replace(result, fits=None)
        notes.append(f"The steps that were seen fit. Whether the job does is unknown: {doubt}.")
    notes += _growth_notes(result, outcome, last_step, job_steps)
    if trace.loop is not None:
        notes += _length_notes(result, outcome, trace.options.mode, job_steps)
    return replace(result, notes=(*notes, *_notes(result, outcome, step.job), *result.notes))


def _memory_doubt(result: Prediction, outcome: ScriptOutcome, last_step: float, job_steps: int | None) -> str:
    if outcome.memory_doubt:
        return outcome.memory_doubt
    if last_step < min(outcome.unseen_growth_steps, job_steps or _LONGEST_JOB_STEPS):
        return "its memory grows"
    if outcome.may_meet_larger_batches and result.memory is not None:
        larger = replace(result.memory, activations_bytes=round(_LARGER_BATCH * result.memory.activations_bytes))
        if ALLOCATOR.needed_bytes(larger) > (result.device_memory_bytes or 0):
            return f"its batches vary, and one that is {_LARGER_BATCH - 1:.0%} larger than any seen would not fit"
    return ""


def _growth_notes(result: Prediction, outcome: ScriptOutcome, last_step: float, job_steps: int | None) -> Iterator[str]:
    if not outcome.growth_bytes or (result.fits and outcome.growth_bytes < _NOTICEABLE_BYTES):
        return
    size = format_bytes(round(outcome.growth_bytes))
    growth = f"Memory grows by {size} a step, as tensors from {outcome.growth_line} are kept."
    if result.fits:
        yield f"{growth} There is room for as many as the script keeps."
    elif outcome.first_steps < last_step < (job_steps or _LONGEST_JOB_STEPS):
        yield f"{growth} Unless they are freed, it runs out near step {last_step:,.0f}."
    else:
        yield growth


def _last_fitting_step(step: Step, outcome: ScriptOutcome) -> float:
    """If the steps that are timed went on growing."""
    if not outcome.growth_bytes:
        return inf
    pairs = zip(step.trace.segments, step.lowered.lifetimes, strict=False)
    needed_bytes = min(ALLOCATOR.needed_bytes(peak.peak_of([each])) for segment, each in pairs if not segment.aside)
    return outcome.first_steps + (step.job.device.memory_bytes - needed_bytes) / outcome.growth_bytes


def _length_notes(result: ScriptPrediction, outcome: ScriptOutcome, mode: str, job_steps: int | None) -> Iterator[str]:
    seen, source = outcome.steps_seen, outcome.total_steps_source
    if result.total_steps:
        origin = f", from {source}" if source else ""
        yield f"The job is {result.total_steps:,} steps{origin}. Evaluation and checkpoints are not in its time."
    if job_steps is None and mode == "train":
        yield (
            f"runcast ran {seen:,} steps. The job's length was not found: {source}. "
            "--total-steps, --tokens or --samples gives its time and cost."
        )
    elif job_steps is None:
        yield (
            f"runcast saw the script's first {seen:,} batches." if seen > 1 else "runcast saw the script's first batch."
        )
    elif seen >= job_steps:
        yield f"runcast ran all {job_steps:,} steps."
    else:
        spread = ", and skipped ahead between them to its end" if outcome.saw_last_step else ""
        yield f"runcast ran {seen:,} of the {job_steps:,} steps{spread}."


def _engine(trace: Trace) -> str:
    calls = {op.call for segment in trace.segments for op in segment.ops if op.compiled}
    return "compiled" if any(work_of(call).macs for call in calls) else "eager"


def _line_that_overflows(step: Step, outcome: ScriptOutcome) -> str | None:
    room = step.job.device.memory_bytes - RUNTIME_BYTES
    if line := next((line for size_bytes, line in outcome.setup_highs if size_bytes > room), None):
        return line
    segments = [
        (segment.ops, lifetimes.live_bytes())
        for segment, lifetimes in zip(step.trace.segments, step.lowered.lifetimes, strict=False)
        if segment.ops
    ]
    state = peak.PARTS.index("optimizer")
    for is_first_step in (True, False):
        for ops, live in segments:
            if is_first_step:  # the optimizer has yet to make its state
                made = next((at for at, op in enumerate(ops) if op.call.name == "optimizer_step"), len(ops))
                live = live.copy()
                live[state, :made] = 0
            stranded = ALLOCATOR.stranded_share * live[peak.PARTS.index("activations")]
            if (over := np.flatnonzero(live.sum(axis=0) + stranded > room)).size:
                return ops[min(over[0], len(ops) - 1)].line or None
    ops, live = max(segments, key=lambda segment: segment[1].sum(axis=0).max())
    return ops[min(live.sum(axis=0).argmax(), len(ops) - 1)].line or None


def _notes(result: ScriptPrediction, outcome: ScriptOutcome, job: Job) -> Iterator[str]:
    seconds = result.seconds or 0.0
    if result.out_of_memory_at:
        yield f"Memory runs out at {result.out_of_memory_at}."
    if (result.loading_seconds or 0) > max(seconds, _LEAST_LOADING_SECONDS):
        took = format_seconds(result.loading_seconds or 0)
        yield f"Data loading is slower than the predicted step: {took} a step on this machine. The GPU would wait."
    copying = outcome.uploaded_bytes / job.cluster.slot_bytes_per_second
    if copying > _NOTICEABLE_SHARE * seconds:
        size = format_bytes(round(outcome.uploaded_bytes))
        yield f"Not counted: copying {size} of data to the GPU, {format_seconds(copying)} a step unless it overlaps."
