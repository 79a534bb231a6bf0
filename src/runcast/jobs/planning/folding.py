"""A training step folded to one or two blocks of each kind, which is many times quicker to lower than the whole."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from runcast.runtimes.graph import runs_experts
from runcast.trace.blocks import block_of, blocks_of, equal_blocks
from runcast.trace.counting import work_of
from runcast.trace.selecting import selected
from runcast.trace.trace import Op, Segment, Storage, Trace
from runcast.trace.work import GroupedProduct

# A model with more, such as one whose layers each have a constant of their own, is folded as if all were equal.
_MAX_KINDS = 6


class Folded(NamedTuple):
    """What the second trace costs beyond the first is what a further block of each repeated kind costs."""

    once: Trace  # with one block of each kind
    twice: Trace  # with two of each kind that repeats; the same object if none does
    kinds: int
    repeated_kinds: int


class Experts(NamedTuple):
    most_in_a_layer: int  # 1 for a dense model
    parameter_share: float


def folded(trace: Trace) -> Folded:
    kinds = _main_kinds(trace)
    repeated = sum(len(paths) > 1 for paths in kinds)
    once = _with_blocks(trace, {paths[-1] for paths in kinds})
    twice = _with_blocks(trace, {path for paths in kinds for path in paths[-2:]}) if repeated else once
    return Folded(once, twice, max(len(kinds), 1), repeated)


def experts_of(trace: Trace) -> Experts:
    ops = trace.segments[0].ops
    work = {call: work_of(call) for call in {op.call for op in ops}}
    products = [part for each in work.values() for part in each.parts if isinstance(part, GroupedProduct)]
    if not products:
        return Experts(1, 0.0)
    modules = {op.module for op in ops if runs_experts(work[op.call])}
    in_experts = sum(prod(each.shape) for each in trace.parameters if each.name.rpartition(".")[0] in modules)
    in_all = sum(prod(each.shape) for each in trace.parameters)
    return Experts(max(each.groups for each in products), in_experts / max(in_all, 1))


def _main_kinds(trace: Trace) -> Sequence[tuple[str, ...]]:
    """The blocks of each kind that is at least half as common as the commonest. These stand for the rare ones too."""
    groups = equal_blocks(trace)
    commonest = max((group.count for group in groups), default=0)
    kinds = [group.paths for group in groups if 2 * group.count >= commonest]
    return kinds if len(kinds) <= _MAX_KINDS else [blocks_of(trace)]


def _with_blocks(trace: Trace, kept: set[str]) -> Trace:
    dropped = set(blocks_of(trace)) - kept
    if not dropped:
        return trace
    probe = trace.probe and (_without(trace.probe[0], dropped),)
    return replace(trace, segments=(_without(trace.segments[0], dropped),), probe=probe, measured=None)


def _without(segment: Segment, blocks: set[str]) -> Segment:
    dropped_ops = {position for position, op in enumerate(segment.ops) if block_of(op.module) in blocks}
    dropped_state = {index for index, each in enumerate(segment.storages) if block_of(each.name) in blocks}
    a_dropped_op = max(dropped_ops)

    def shortened(index: int, storage: Storage) -> Storage:
        """`selected` leaves out what lives only while a dropped op runs."""
        if index in dropped_state:
            return storage._replace(born=a_dropped_op, freed=a_dropped_op)
        if storage.born in dropped_ops and storage.freed in dropped_ops:
            return storage._replace(freed=storage.born)
        return storage

    storages = tuple(shortened(index, storage) for index, storage in enumerate(segment.storages))
    ops = tuple(_update_without(op, dropped_state) if op.call.name == "optimizer_step" else op for op in segment.ops)
    return selected(Segment(ops, storages), [position for position in range(len(ops)) if position not in dropped_ops])


def _update_without(op: Op, storages: set[int]) -> Op:
    kept = [pair for pair in zip(op.reads, op.call.args["params"], strict=True) if pair[0] not in storages]
    call = replace(op.call, args={**op.call.args, "params": tuple(tensor for _, tensor in kept)})
    return op._replace(call=call, reads=tuple(index for index, _ in kept))
