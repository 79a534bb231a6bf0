"""What needs memory, but is no part of the steps that are timed. Each comes with words for where it is."""

from collections.abc import Iterator, Sequence

from runcast.sources.emulation.steps.watch import Watch
from runcast.sources.tracing.step_finding import FoundStep, ModelCall
from runcast.trace.lifetimes import live_bytes
from runcast.trace.selecting import selected
from runcast.trace.trace import Call, Op, Segment, Storage, Tensor


def _totals(segment: Segment) -> list[int]:
    return list(map(sum, zip(*live_bytes(segment).values(), strict=True)))


def peak_bytes(segment: Segment) -> int:
    return max(_totals(segment))


def idle_calls(watch: Watch, steps: Sequence[FoundStep]) -> list[ModelCall]:
    """The model calls that belong to no step. After the last step, a call with gradients may have begun another."""
    taken, end = {at for step in steps for at in step.positions}, steps[-1].positions[-1]
    whole = (call for call in watch.live.calls if watch.start <= call.start < call.end)
    return [call for call in whole if call.start not in taken and not (call.learns and call.start > end)]


def beside_first_steps(
    watch: Watch, segment: Segment, idle: Sequence[ModelCall], first: FoundStep | None
) -> Iterator[tuple[str, Segment]]:
    if watch.setup_highs:
        size_bytes, line = watch.setup_highs[-1]
        op = Op(Call("empty", {}, (Tensor((size_bytes,), "uint8"),)), "", "forward", (), (0,), line=line)
        where = f"the setting up, at {line}" if line else "the setting up"
        yield where, Segment((op,), (Storage(size_bytes, "uint8", "weight", 0, 1),), aside=True)
    if first is not None:
        yield "the first step", selected(segment, first.positions, aside=True)
    spans = (range(call.start, call.end) for call in idle)
    if distinct := {tuple(op.call for op in segment.ops[span.start : span.stop]): span for span in spans}:
        yield "evaluation", selected(segment, sorted({at for span in distinct.values() for at in span}), aside=True)


def _name_of_step(watch: Watch, position: int) -> str:
    if position in watch.rest.largest_span:
        return "the largest batch"
    return f"step {watch.rest.log.taken_by(position) + 1:,}" if watch.live.updates else "a later step"


def later_peak(
    watch: Watch, segment: Segment, steps: Sequence[FoundStep], start: int, least_bytes: float
) -> list[tuple[str, Segment]]:
    """The step or the model call with the most memory from this position on, if that is above `least_bytes`."""
    totals = _totals(segment)
    peak = max(range(start, len(segment.ops)), key=totals.__getitem__, default=None)
    if peak is None or totals[peak] <= least_bytes:
        return []
    for step in steps:
        if peak in step.positions:
            return [(_name_of_step(watch, peak), selected(segment, step.positions, aside=True))]
    since = max((step.positions[-1] for step in steps if step.positions[-1] < peak), default=start - 1)
    call = next((call for call in reversed(watch.live.calls) if since < call.start <= peak), None)
    if call is None:
        return [(f"what runs at {segment.ops[peak].line or 'a later point'}", selected(segment, [peak], aside=True))]
    where = "evaluation" if watch.pass_ends else "a later batch"
    return [(where, selected(segment, range(call.start, max(call.end, peak + 1)), aside=True))]
