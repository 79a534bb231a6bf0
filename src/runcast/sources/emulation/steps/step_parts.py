"""A step's micro-batches, and the samples and tokens that it trains on."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise

from runcast.sources.emulation.steps.data_axes import with_batched_data
from runcast.sources.tracing.step_finding import FoundStep
from runcast.trace.selecting import selected
from runcast.trace.trace import Segment


def with_skipped_batches(step: FoundStep) -> FoundStep:
    if not step.repeats or not step.batches:
        return step
    batches = [call for call in step.batches for _ in range(step.times(call.start))]
    other_tokens = step.other_tokens * len(batches) // len(step.batches)
    return step._replace(batches=batches, num_micro_batches=len(batches), other_tokens=other_tokens)


def micro_batch_segments(whole: Segment, step: FoundStep) -> Iterator[Segment]:
    """A segment for each micro-batch, as the lowering expects. Equal ones share it."""
    segment = selected(whole, step.positions)
    last = max((at for at, op in enumerate(segment.ops) if op.phase == "backward"), default=len(segment.ops))
    # Clipping and the like belong to the update, and so does all of one that was written by hand.
    ops = (*segment.ops[: last + 1], *(op._replace(phase="optimizer") for op in segment.ops[last + 1 :]))
    lasting = (-1, len(ops), "activation")  # such as an averaged copy of the model
    storages = [
        each._replace(role="buffer") if (each.born, each.freed, each.role) == lasting and not each.batch_power else each
        for each in segment.storages
    ]
    segment = with_batched_data(Segment(ops, tuple(storages)), step.batches[0].batch if step.batches else None)
    ops = segment.ops
    starts = [at for at in range(1, last) if ops[at - 1].phase == "backward" and ops[at].phase == "forward"]
    has_a_pass_each = len(starts) == step.num_micro_batches - 1
    cuts = starts if last < len(ops) and (has_a_pass_each or step.repeats) else []
    spans = [range(start, end) for start, end in pairwise([0, *cuts, len(ops)])]
    for _, equal in groupby(spans, lambda span: [op.call for op in ops[span.start : span.stop]]):
        same = list(equal)
        times = sum(step.times(step.positions[min(span[-1], last)]) for span in same)
        yield replace(selected(segment, same[-1]), steps=times) if cuts else segment


def with_packed_tokens(segment: Segment, step: FoundStep) -> FoundStep:
    """An input without a batch axis is one sequence, if attention runs over its whole length."""
    queries = {call.inputs[0].shape for at in step.positions if (call := segment.ops[at].call).name == "attention"}
    lengths = {shape[-2] for shape in queries if shape[0] == 1}
    packed = (
        replace(call, batch=1, seq=call.batch) if not call.seq and call.batch in lengths - {1} else call
        for call in step.batches
    )
    return step._replace(batches=list(packed))


def with_trained_tokens(segment: Segment, step: FoundStep) -> FoundStep:
    """The tokens of a frozen text encoder are not what a diffusion model is trained on."""
    learning = {
        segment.ops[at].module.partition(".")[0] for at in step.positions if segment.ops[at].phase == "backward"
    }
    if not learning or all(call.path.partition(".")[0] in learning for call in step.batches):
        return step
    return step._replace(batches=[replace(call, seq=None) for call in step.batches])
