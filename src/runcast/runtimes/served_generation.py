"""One `generate()` call as a serving engine's steps: the prompts in chunks, then the whole batch token by token."""

from dataclasses import replace
from functools import lru_cache
from math import ceil

from runcast.runtimes.lower import Lowered, sampled_steps
from runcast.runtimes.served_steps import Serving, lower_steps
from runcast.runtimes.serving_facts import ServingFacts
from runcast.runtimes.step_shape import StepShape, decodes_of, prefills_of
from runcast.trace.trace import Segment, Trace


def lower_generation(trace: Trace, traced: Lowered, serving: Serving, facts: ServingFacts) -> Lowered:
    """`traced` is the same call lowered as it was traced, which gives the memory."""
    lengths = trace.options.lengths
    step_tokens = facts.max_num_batched_tokens
    if not facts.chunked_prefill:
        step_tokens = max(step_tokens, *lengths)
    return _lower_generation(trace, traced, serving, ceil(sum(lengths) / step_tokens))


@lru_cache(maxsize=8)
def _lower_generation(trace: Trace, traced: Lowered, serving: Serving, prefill_steps: int) -> Lowered:
    lengths, prompt, last = trace.options.lengths, trace.segments[0], trace.segments[-1]
    shapes, traced_prefill = [], None
    if _linear_layers(prompt) <= _linear_layers(last):
        prefills = prefills_of([(length, 0) for length in lengths])
        shapes.append(StepShape(prefills=prefills, prefill_share=1 / prefill_steps, repeats=prefill_steps))
    else:  # it also runs a part that decoding does not show, such as a vision tower
        traced_prefill = replace(traced, schedules=tuple(each for each in traced.schedules if each.phase == "prefill"))
    generated = 0
    for segment in trace.segments[1:]:
        for step, repeats in sampled_steps(segment.steps, max(lengths) + generated):
            contexts = [length + generated + step + 1 for length in lengths]
            shapes.append(StepShape(decodes=decodes_of(contexts), repeats=repeats))
        generated += segment.steps
    steps = lower_steps(serving, tuple(shapes), traced_prefill)
    notes = tuple(dict.fromkeys((*traced.notes, *steps.notes)))
    return replace(traced, kernels=steps.kernels, schedules=steps.schedules, notes=notes)


def _linear_layers(segment: Segment) -> set[str]:
    """The names of the weights that it multiplies by."""
    products = (op for op in segment.ops if op.call.name in ("mm", "addmm", "convolution"))
    weights = (segment.storages[index] for op in products for index in op.reads)
    return {each.name.rpartition(".")[0] for each in weights if each.role == "weight"}
