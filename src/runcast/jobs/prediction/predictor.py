"""From a job to its `Prediction`."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from runcast.base.errors import RuncastError
from runcast.jobs.prediction.fixed_workload import without_workload_flags
from runcast.jobs.prediction.memory_outlook import with_outlook
from runcast.jobs.prediction.result import Prediction, price_fields
from runcast.jobs.prediction.scaling import OtherJobError, Scaling, scaling_of
from runcast.runtimes import peak
from runcast.runtimes.caching_allocator import ALLOCATOR, cache_causes
from runcast.runtimes.layout import Layout
from runcast.sources.kinds.profiler_trace import ProfiledRun
from runcast.step.caveats import caveats
from runcast.step.job import Job
from runcast.step.pricing import price
from runcast.step.step import Step
from runcast.step.utilisation import mfu_of
from runcast.trace.blocks import across_blocks
from runcast.trace.trace import Trace

MODULES_LISTED = 10

_cache_causes = lru_cache(maxsize=2)(cache_causes)


class PricedJob(NamedTuple):
    """A prediction with what it was made from, so that no view has to predict again."""

    job: Job
    step: Step | None  # None where the prediction has an error, and where a profiler's trace was replayed
    prediction: Prediction


def predict_job(job: Job) -> PricedJob:
    """What only this device cannot do becomes the prediction's `error`. Anything else raises RuncastError."""
    result, loop = predict_step(job), job.trace.loop
    if result.step is None or loop is None:
        return result
    return result._replace(prediction=with_outlook(result.prediction, result.step, loop.memory_outlook))


def predict_step(job: Job) -> PricedJob:
    """The same for the traced steps alone, whatever a script's later ones may need."""
    if isinstance(job.source, ProfiledRun):
        from runcast.jobs.prediction.trace_prediction import predict_profiled_run

        return PricedJob(job, None, predict_profiled_run(job, job.source.carrier))
    job.check()
    _check_size(job)
    scaling, ran = scaling_of(job), job.as_run
    blank = Prediction(
        device=job.device.name,
        engine=job.choice.engine,
        batch=job.trace.options.batch,
        layout=ran.layout,
        recipe=ran.recipe,
    )
    try:
        step = price(job, op_factors=scaling.op_factors).scaled(scaling.ratio)
        if job.measured_trace:
            step, scaling = _corrected(step)
    except OtherJobError:
        raise
    except RuncastError as error:
        message = without_workload_flags(str(error)) if job.source.is_fixed else str(error)
        return PricedJob(job, None, replace(blank, error=message))
    prediction = replace(
        blank,
        **_times(step, scaling),
        **_memory(step),
        **_rates(job, step.seconds(), ran.layout),
        differences=scaling.differences,
        basis=scaling.basis if scaling.interval else f"{scaling.basis} {step.model.basis()}".strip(),
        notes=tuple(dict.fromkeys((*scaling.notes, *caveats(step)))),
    )
    return PricedJob(job, step, prediction)


def _corrected(step: Step) -> tuple[Step, Scaling]:
    from runcast.jobs.prediction.correcting import corrected  # few jobs need the reader of traces

    assert step.job.measured_trace is not None
    return corrected(step, step.job.measured_trace)


def with_replicas(job: Job, prediction: Prediction, replicas: int) -> Prediction:
    """The prediction of a single inference replica, for several."""
    layout = replace(prediction.layout, dp=replicas)
    return replace(prediction, layout=layout, **_rates(job, prediction.seconds or 0.0, layout))


class _StepSize(NamedTuple):
    """Of one replica."""

    tokens: float
    samples: float


def _step_size(job: Job) -> _StepSize:
    options, loop, num_micro_batches = job.trace.options, job.trace.loop, job.layout.accumulate
    if loop:
        return _StepSize(loop.tokens * num_micro_batches, loop.samples * num_micro_batches)
    tokens = (options.batch or 1) * (options.new_tokens or 0) if options.mode == "generate" else sum(options.lengths)
    return _StepSize(tokens * num_micro_batches, (options.batch or 0) * num_micro_batches)


def _check_size(job: Job) -> None:
    size, name = _step_size(job), job.trace.name
    if job.terms.tokens and not size.tokens:
        raise RuncastError(f"{name} takes no tokens that runcast can count. Give samples instead.")
    if job.terms.samples and not size.samples:
        raise RuncastError(f"{name} has no known batch size, so a job cannot be sized in samples.")


def _times(step: Step, scaling: Scaling) -> dict[str, Any]:
    seconds, limits, mode = step.seconds(), step.by_limit(), step.trace.options.mode
    low, high = scaling.interval or (step.model.interval("scaled") if scaling.is_alike else step.interval())
    times = {
        "seconds": seconds,
        "low_seconds": seconds * min(low, 1),
        "high_seconds": seconds * max(high, 1),
        "bound": max(limits, key=limits.__getitem__),
        "bound_seconds": limits,
        "module_seconds": _costliest_modules(step),
    }
    if mode == "train":
        times |= {"phase_seconds": step.by_phase(), "mfu": mfu_of(step)}
    elif mode == "generate":
        times["prefill_seconds"] = step.seconds("prefill")
        decode_steps = sum(each.repeats for each in step.lowered.schedules if each.phase == "decode")
        if decode_steps:
            times["decode_step_seconds"] = step.seconds("decode") / decode_steps
    return times


def _costliest_modules(step: Step) -> dict[str, float]:
    names, group_of = _module_groups(step.trace)
    seconds = np.bincount(group_of, step.by_module(), len(names))
    costliest = np.argsort(-seconds, kind="stable")[:MODULES_LISTED]
    return {names[group]: float(seconds[group]) for group in costliest if seconds[group]}


@lru_cache(maxsize=8)
def _module_groups(trace: Trace) -> tuple[list[str], list[int]]:
    """The modules' names with "*" for the number of a repeated block, and which of them each module has."""
    groups: dict[str, int] = {}
    group_of = [groups.setdefault(across_blocks(path), len(groups)) for path in trace.modules]
    return list(groups), group_of


def _memory(step: Step) -> dict[str, Any]:
    memory, device = step.memory, step.job.device
    reserved_bytes = None
    if step.trace.options.mode == "train" and not step.lowered.target.cpu:
        causes = _cache_causes(step.lowered.lifetimes)
        reserved_bytes = ALLOCATOR.reserved_bytes(memory, causes, device.memory_bytes)
    return {
        "memory": memory,
        "peak_memory_bytes": peak.total_bytes(memory),
        "reserved_memory_bytes": reserved_bytes,
        "headroom_bytes": ALLOCATOR.headroom_bytes(memory),
        "device_memory_bytes": device.memory_bytes,
        "fits": ALLOCATOR.needed_bytes(memory) <= device.memory_bytes and _fits_host(step),
    }


def _fits_host(step: Step) -> bool:
    host, held = step.job.host, step.host_memory
    return not (host and held) or peak.total_bytes(held) <= host.memory_bytes


def _rates(job: Job, seconds: float, layout: Layout) -> dict[str, Any]:
    """Throughput and costs, of all the layout's devices together."""
    rates: dict[str, Any] = {}
    cost_per_second = 0.0
    if job.rental:
        rates |= price_fields(job.rental)
        cost_per_second = job.rental.per_hour * layout.devices / 3600
    loop = job.trace.loop
    job_steps = loop.total_steps if loop and job.has_recorded_layout else None
    for unit, per_replica in _step_size(job)._asdict().items():
        per_step = per_replica * layout.dp
        if not per_step or not seconds:
            continue
        rates[f"{unit}_per_second"] = per_step / seconds
        if cost_per_second:
            rates[f"cost_per_million_{unit}"] = cost_per_second * seconds * 1e6 / per_step
        if job_size := getattr(job.terms, unit):
            job_steps = math.ceil(job_size / per_step)
    if job_steps:
        rates["job_hours"] = job_steps * seconds / 3600
        if cost_per_second:
            rates["job_cost"] = cost_per_second * job_steps * seconds
    return rates
