"""The time that a language model's vision tower takes for the images in prompts."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial

from runcast.jobs.serving.step_table import along
from runcast.runtimes.layout import Layout
from runcast.step.job import Job
from runcast.step.pricing import price
from runcast.trace.rescaling import NotRescalable, at_batch
from runcast.trace.source import OneTrace
from runcast.trace.trace import Segment, Trace

_BATCHES = (1, 4, 16)


def tower_modules(trace: Trace) -> set[str]:
    """Those that only a prompt runs, if any of them multiplies by weights."""

    def modules(segment: Segment) -> set[str]:
        return {op.module for op in segment.ops}

    own = modules(trace.segments[0]) - modules(trace.segments[-1])
    is_tower = any(op.module in own and op.call.name == "convolution" for op in trace.segments[0].ops)
    return own if is_tower else set()


def encoder_seconds(job: Job, pictured: Trace) -> Callable[[int], float]:
    """For a number of images. `pictured` is a generation in which each prompt has one."""
    return _encoder_seconds(job.changed(**vars(Layout(tp=job.layout.tp))), pictured)


@lru_cache(maxsize=8)
def _encoder_seconds(job: Job, pictured: Trace) -> Callable[[int], float]:
    traces = {pictured.options.batch or 1: pictured}
    with suppress(NotRescalable):
        traces |= {batch: at_batch(pictured, batch) for batch in _BATCHES}
    tower = tower_modules(pictured)
    in_tower = [module in tower for module in pictured.modules]
    batches, seconds = [0], [0.0]
    for batch, trace in sorted(traces.items()):
        step = price(replace(job, source=OneTrace(trace, trace.options), workload=trace.options))
        batches.append(batch)
        seconds.append(float(step.by_module()[in_tower].sum()))
    return partial(along, batches, seconds)
