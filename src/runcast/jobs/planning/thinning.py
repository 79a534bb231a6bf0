"""A training step with only its last few blocks, which is many times quicker to lower than the whole."""

from dataclasses import replace

from runcast.trace.blocks import block_of
from runcast.trace.counting import work_of
from runcast.trace.selecting import selected
from runcast.trace.trace import Op, Segment, Trace
from runcast.trace.work import GroupedProduct


def blocks_of(trace: Trace) -> list[str]:
    return list(dict.fromkeys(filter(None, (block_of(op.module) for op in trace.segments[0].ops))))


def experts_of(trace: Trace) -> int:
    """The most in any layer, and 1 for a dense model."""
    parts = (part for call in {op.call for op in trace.segments[0].ops} for part in work_of(call).parts)
    return max((part.groups for part in parts if isinstance(part, GroupedProduct)), default=1)


def thinned(trace: Trace, kept: int) -> Trace:
    if not (dropped := set(blocks_of(trace)[:-kept])):
        return trace
    probe = trace.probe and (_without(trace.probe[0], dropped),)
    return replace(trace, segments=(_without(trace.segments[0], dropped),), probe=probe, measured=None)


def _without(segment: Segment, dropped: set[str]) -> Segment:
    gone = {at for at, op in enumerate(segment.ops) if block_of(op.module) in dropped}
    named = {index for index, each in enumerate(segment.storages) if block_of(each.name) in dropped}
    # What lives only while a dropped op runs is left out with it.
    moment = max(gone)
    storages = tuple(
        each._replace(born=moment, freed=moment) if index in named else each
        if each.born not in gone or each.freed not in gone else each._replace(freed=each.born)
        for index, each in enumerate(segment.storages)
    )  # fmt: skip
    ops = tuple(_update_without(op, named) if op.call.name == "optimizer_step" else op for op in segment.ops)
    return selected(Segment(ops, storages), [at for at in range(len(ops)) if at not in gone])


def _update_without(op: Op, storages: set[int]) -> Op:
    kept = [pair for pair in zip(op.reads, op.call.args["params"], strict=True) if pair[0] not in storages]
    call = replace(op.call, args={**op.call.args, "params": tuple(tensor for _, tensor in kept)})
    return op._replace(call=call, reads=tuple(index for index, _ in kept))
