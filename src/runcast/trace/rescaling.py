"""A trace at another batch size or without its padding, from the axes that its tensors carry."""

from dataclasses import replace
from fractions import Fraction
from functools import cache, lru_cache
from math import ceil
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.options import positive
from runcast.trace.batch_doubts import pairs_matter, why_not_rescalable
from runcast.trace.size_limits import check_size
from runcast.trace.trace import PROBE_BATCH, Call, Segment, Tensor, Trace

_why_not_rescalable = lru_cache(maxsize=2)(why_not_rescalable)  # a plan asks for many batches of one trace


class NotRescalable(RuncastError):
    """The trace cannot tell what another batch would run. The model has to be traced at that batch."""


def scale_call(call: Call, batch: Fraction, tokens: Fraction = Fraction(1)) -> Call:
    """Multiply the batch axes and the token axes. Sizes are rounded up, and scalar arguments stay as they are."""

    # In whole numbers, which are many times quicker than fractions.
    ratios = {
        (by_batch, by_tokens): ((batch if by_batch else 1) * (tokens if by_tokens else 1)).as_integer_ratio()
        for by_batch in (False, True)
        for by_tokens in (False, True)
    }

    def scaled(value: Any) -> Any:
        if isinstance(value, Tensor):
            if not value.batch_axes and not value.token_axes:
                return value
            shape = list(value.shape)
            for axis, size in enumerate(shape):
                above, below = ratios[axis in value.batch_axes, axis in value.token_axes]
                shape[axis] = -(-size * above // below)
            return value._replace(shape=tuple(shape))
        return tuple(map(scaled, value)) if type(value) is tuple else value

    # `offs` has an entry for each expert, whatever axes a version 1 profile gave it.
    args = {name: value if name == "offs" else scaled(value) for name, value in call.args.items()}
    return replace(call, args=args, outputs=scaled(call.outputs))


def at_batch(trace: Trace, batch: int) -> Trace:
    """A list of prompt lengths is repeated to fill the new batch. Measured times are dropped."""
    old, loop = trace.options.batch, trace.loop
    if positive("batch", batch) == old:
        return trace
    check_size(trace.options, batch)
    segments, traced = (trace.probe, PROBE_BATCH) if trace.probe else (trace.segments, old)
    if old is None or traced is None:
        raise _refusal(trace, "it has no known batch axis")
    if trace.probe == ():
        raise _refusal(trace, "a batch of 1 hides its axis")
    if reason := _why_not_rescalable(segments, traced):
        raise _refusal(trace, reason)
    scaled = _scaled(segments, Fraction(batch, traced))
    if pairs_matter(scaled if batch > traced else segments):
        raise _refusal(trace, "its samples meet each other, so its cost is not in proportion to the batch")
    if loop is not None:
        loop = replace(loop, samples=loop.samples * batch / old, tokens=loop.tokens * batch / old, total_steps=None)
    return replace(
        trace,
        options=trace.options.at_batch(batch),
        segments=scaled,
        notes=(*trace.notes, f"Shapes are rescaled from a trace at batch {traced}."),
        measured=None,
        probe=None,
        loop=loop,
    )


def _refusal(trace: Trace, reason: str) -> NotRescalable:
    return NotRescalable(
        f"the profile of {trace.name} cannot change its batch: {reason}. Profile the model itself at that batch."
    )


def _scaled(segments: tuple[Segment, ...], ratio: Fraction) -> tuple[Segment, ...]:
    above, below = ratio.as_integer_ratio()

    @cache
    def scaled(call: Call) -> Call:
        if call.declared and any(tensor.batch_axes for tensor in call.outputs):
            call = replace(call, declared=(ceil(call.declared[0] * ratio), ceil(call.declared[1] * ratio)))
        return scale_call(call, ratio)

    def scaled_segment(segment: Segment) -> Segment:
        ops = (
            op._replace(call=scaled(op.call), first_call=op.first_call and scaled(op.first_call), seconds=None)
            for op in segment.ops
        )
        storages = (
            storage._replace(size_bytes=-(-storage.size_bytes * above**power // below**power))
            if (power := storage.batch_power)
            else storage
            for storage in segment.storages
        )
        return replace(segment, ops=tuple(ops), storages=tuple(storages))

    return tuple(map(scaled_segment, segments))
