"""A script's prediction: that of its trace, with the layout that it used and what only the run could show."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import numpy as np

from runcast.base.units import format_bytes, format_seconds
from runcast.jobs.prediction.largest_tensors import HeldTensors, largest_tensors
from runcast.jobs.prediction.memory_outlook import steps_of, with_outlook
from runcast.jobs.prediction.predictor import PricedJob, predict_step
from runcast.jobs.prediction.result import Prediction
from runcast.runtimes import peak
from runcast.runtimes.caching_allocator import ALLOCATOR, RUNTIME_BYTES
from runcast.sources.emulation.script_outcome import ScriptOutcome
from runcast.step.job import Job
from runcast.step.step import Step
from runcast.trace.counting import work_of
from runcast.trace.summary import Summary
from runcast.trace.trace import Trace

_LEAST_LOADING_SECONDS = 0.01  # less than this is lost in the emulation's own time
_NOTICEABLE_SHARE = 0.02


@dataclass(frozen=True, kw_only=True)
class ScriptPrediction(Prediction):
    total_steps: int | None = None  # that `job_hours` is for
    steps_seen: int | None = None  # that really ran
    out_of_memory_at: str | None = None  # the script's line, such as "model.py:52", if it does not fit
    loading_seconds: float | None = None  # that this machine took to load one step's data
    profile: Any = field(default=None, repr=False, compare=False)
    largest_tensors: tuple[HeldTensors, ...] = ()  # at the peak, if it does not fit
    advice: Any = field(default=None, repr=False, compare=False)  # a `ScriptAdvice`, for the devices that get one
    check: Any = None  # a `ScriptCheck`, if there are limits or a saved run

    def to_dict(self) -> dict[str, Any]:
        data = Prediction.to_dict(replace(self, profile=None, advice=None, check=None))
        del data["profile"]
        return data | {
            "largest_tensors": [
                asdict(each) | {"shape": each.shape and [*each.shape]} for each in self.largest_tensors
            ],
            "advice": self.advice and self.advice.to_dict(),
            "check": self.check and self.check.to_dict(),
            "params": self.profile.params,
            "macs": self.profile.macs,
        }


def predict_script(job: Job, profile: Summary, outcome: ScriptOutcome) -> PricedJob:
    job, step, plain = predict_step(job.as_recorded())
    values: dict[str, Any] = {each.name: getattr(plain, each.name) for each in fields(plain)}
    loading_seconds = job.trace.loop.loading_seconds if job.trace.loop else None
    result = ScriptPrediction(**values, profile=profile, loading_seconds=loading_seconds)
    return PricedJob(job, step, _with_outcome(result, step, outcome) if step else result)


def _with_outcome(result: ScriptPrediction, step: Step, outcome: ScriptOutcome) -> ScriptPrediction:
    trace, terms = step.trace, step.job.terms
    total_steps = None if terms.tokens or terms.samples or not trace.loop else trace.loop.total_steps
    result = replace(result, engine=_engine(trace), total_steps=total_steps, steps_seen=outcome.steps_seen or None)
    if result.fits is False:
        line = _line_that_overflows(step, outcome)
        result = replace(result, out_of_memory_at=line, largest_tensors=largest_tensors(step))
    notes = list(_length_notes(result, outcome, trace.options.mode, steps_of(result))) if trace.loop else []
    result = replace(result, notes=(*notes, *_notes(result, outcome, step.job), *result.notes))
    return with_outlook(result, step, outcome.memory_outlook)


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
    if any(op.call.name == "empty_cache" for each in job.trace.segments if not each.aside for op in each.ops):
        yield "Not counted: allocating memory again after the empty_cache() in each step."
    copying = outcome.uploaded_bytes / job.cluster.slot_bytes_per_second
    if copying > _NOTICEABLE_SHARE * seconds:
        size = format_bytes(round(outcome.uploaded_bytes))
        took = format_seconds(copying)
        yield f"Not counted: {size} of data a step, which is copied without blocking. Unless it overlaps, add {took}."
