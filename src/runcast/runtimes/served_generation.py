"""One `generate()` call as a serving engine's steps: the prompts in chunks, then the whole batch token by token."""

from dataclasses import replace
from functools import lru_cache
from math import ceil

import numpy as np

from runcast.runtimes.lower import Lowered, lower_ends, sampled_steps
from runcast.runtimes.schedule import EngineStep, Schedule
from runcast.runtimes.served_replica import Serving
from runcast.runtimes.served_steps import lower_steps
from runcast.runtimes.serving_facts import ServingFacts
from runcast.runtimes.step_shape import StepShape, decodes_of, prefills_of
from runcast.runtimes.target import Target
from runcast.trace.trace import Segment, Trace


def lower_generation(trace: Trace, target: Target, serving: Serving, facts: ServingFacts) -> Lowered:
    """Its memory is that of the call as it was traced."""
    lengths = trace.options.lengths
    step_tokens = facts.max_num_batched_tokens
    if not facts.chunked_prefill:
        step_tokens = max(step_tokens, *lengths)
    return _lower_generation(trace, lower_ends(trace, target), serving, ceil(sum(lengths) / step_tokens))


@lru_cache(maxsize=8)
def _lower_generation(trace: Trace, traced: Lowered, serving: Serving, prefill_steps: int) -> Lowered:
    lengths, prompt, last = trace.options.lengths, trace.segments[0], trace.segments[-1]
    shapes, traced_prefill = [], None
    if _linear_layers(prompt) <= _linear_layers(last):
        prefills = prefills_of([(length, 0) for length in lengths])
        shapes.append(StepShape(prefills=prefills, prefill_share=1 / prefill_steps, repeats=prefill_steps))
    else:  # it also runs a part that decoding does not show, such as a vision tower
        prefill = tuple(each for each in traced.schedules if each.phase == "prefill")
        traced_prefill = as_engine_steps(trace, replace(traced, schedules=prefill))
    generated = 0
    for segment in trace.segments[1:]:
        for step, repeats in sampled_steps(segment.steps, max(lengths) + generated):
            contexts = [length + generated + step + 1 for length in lengths]
            shapes.append(StepShape(decodes=decodes_of(contexts), repeats=repeats))
        generated += segment.steps
    steps = lower_steps(serving, tuple(shapes), traced_prefill)
    notes = tuple(dict.fromkeys((*traced.notes, *steps.notes)))
    return replace(traced, kernels=steps.kernels, schedules=steps.schedules, notes=notes)


@lru_cache(maxsize=8)
def as_engine_steps(trace: Trace, traced: Lowered) -> Lowered:
    """Steps that only the trace can tell, such as an encoder's, under the engine's own host."""
    return replace(traced, schedules=tuple(_as_engine_step(trace, schedule) for schedule in traced.schedules))


def _as_engine_step(trace: Trace, schedule: Schedule) -> Schedule:
    requests, lengths, is_prefill = trace.options.batch or 1, trace.options.lengths, schedule.phase == "prefill"
    step = EngineStep(
        runs=np.ones(len(schedule.kernel)),
        tokens=max(sum(lengths), requests) if is_prefill else requests,
        requests=requests,
        context=max(lengths, default=0),
        has_prompts=is_prefill,
    )
    return replace(schedule, host_work=np.zeros_like(schedule.host_work), idle=(), engine_step=step)


def _linear_layers(segment: Segment) -> set[str]:
    """The names of the weights that it multiplies by."""
    products = (op for op in segment.ops if op.call.name in ("mm", "addmm", "convolution"))
    weights = (segment.storages[index] for op in products for index in op.reads)
    return {each.name.rpartition(".")[0] for each in weights if each.role == "weight"}
