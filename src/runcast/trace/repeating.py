"""A forward pass of many equal blocks, from one in which only a few of them ran."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain, repeat
from itertools import count as counting
from typing import Any, NamedTuple, TypeVar

from runcast.trace.blocks import is_within
from runcast.trace.trace import Op, Segment, Storage, Trace

T = TypeVar("T")


class _Block(NamedTuple):
    ops: list[Op]
    storages: list[Storage]


def with_repeats(trace: Trace, ran: Sequence[str], skipped: Sequence[str]) -> Trace | None:
    """`ran` are the paths of four blocks that ran in a row, and `skipped` those that belong before the last of them.

    None unless the second and the third did just the same, and the fourth took over from the third in the same way.
    Each then leaves the state that it found, so any number more would do so too.
    """
    (segment,) = trace.segments
    spans = [[at for at, op in enumerate(segment.ops) if is_within(op.module, block)] for block in ran]
    period = len(spans[1])
    if not all(spans) or [at for span in spans[1:] for at in span] != [*range(spans[1][0], spans[1][0] + 3 * period)]:
        return None
    starts = [span[0] for span in spans[1:]]
    second, third, fourth = (_relative(segment, *each, period) for each in zip(ran[1:], starts, strict=True))
    if second != third or third.ops != fourth.ops:
        return None
    repeated = _repeated(segment, ran[2], starts[1], period, skipped)
    if repeated is None:
        return None
    named = ran[2], skipped
    return replace(
        trace,
        segments=(repeated,),
        modules=dict(_with_copies(trace.modules.items(), *named, lambda each: each[0], lambda each, to: (to, each[1]))),
        parameters=tuple(_with_copies(trace.parameters, *named, lambda each: each.name, _renamed)),
    )


def _renamed(item: Any, name: str) -> Any:
    return item._replace(name=name)


def _with_copies(
    items: Iterable[T], block: str, others: Sequence[str], path_of: Callable[[T], str], moved: Callable[[T, str], T]
) -> list[T]:
    """The block's own items are followed by a copy for each of the others."""
    listed = list(items)
    own = [at for at, item in enumerate(listed) if is_within(path_of(item), block)]
    copies = [moved(listed[at], other + path_of(listed[at])[len(block) :]) for other in others for at in own]
    return [*listed[: own[-1] + 1], *copies, *listed[own[-1] + 1 :]]


def _relative(segment: Segment, block: str, start: int, period: int) -> _Block:
    """A block's ops and the memory that it makes, without what tells its place in the model."""
    made = [index for index, each in enumerate(segment.storages) if start <= each.born < start + period]

    def place(index: int) -> Any:
        storage = segment.storages[index]
        if storage.born >= start - period:
            return index - made[0]
        return storage.name.removeprefix(block) if is_within(storage.name, block) else ("shared", index)

    ops = [
        op._replace(module=op.module[len(block) :], reads=(*map(place, op.reads),), writes=(*map(place, op.writes),))
        for op in segment.ops[start : start + period]
    ]
    storages = [
        each._replace(
            born=each.born - start, freed=each.freed - start if each.freed < start + 2 * period else -each.freed
        )
        for each in (segment.storages[index] for index in made)
    ]
    return _Block(ops, storages)


def _can_be_repeated(segment: Segment, weights: list[int], made: list[int], *, after_blocks: int) -> bool:
    """`weights` and `made` are the indices of a block's own storages. Each must be one run, with the weights first."""
    if not weights or not made or weights[-1] > made[0] or any(run[-1] - run[0] >= len(run) for run in (weights, made)):
        return False
    # What comes after the blocks must not reach into them: it would have more to read in the whole model.
    inside = {*weights, *made}
    if any(index in inside for op in segment.ops[after_blocks:] for index in (*op.reads, *op.writes)):
        return False
    # A storage that no op touched was made for a block that did not run.
    return segment.storages[-1].born != len(segment.ops)


def _repeated(segment: Segment, block: str, start: int, period: int, others: Sequence[str]) -> Segment | None:
    end, count = start + period, len(others)
    weights = [index for index, each in enumerate(segment.storages) if is_within(each.name, block)]
    made = [index for index, each in enumerate(segment.storages) if start <= each.born < end]
    if not _can_be_repeated(segment, weights, made, after_blocks=end + period):
        return None

    def place(index: int, copy: int) -> int:
        """Where a storage ends up, as seen from that copy of the block. The block itself is copy 0."""
        if index < weights[0]:
            return index
        if index <= weights[-1]:
            return index + copy * len(weights)
        after_copied_weights = index + count * len(weights)
        if index < made[0] - len(made):  # older than what the block before this one made
            return after_copied_weights
        return after_copied_weights + copy * len(made)

    def moved(op: Op, copy: int) -> Op:
        """An op outside the copies. Of what it uses, only what the blocks made has another place after them."""

        def renumbered(indices: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(place(index, copy if index >= made[0] else 0) for index in indices)

        return op._replace(reads=renumbered(op.reads), writes=renumbered(op.writes))

    # A column of copies at a time, which is several times quicker than a copy at a time.
    def places(indices: tuple[int, ...]) -> Iterable[tuple[int, ...]]:
        lines = [counting(place(index, 1), place(index, 1) - place(index, 0)) for index in indices]
        return zip(*lines, strict=False) if lines else repeat(())

    def op_copies(op: Op) -> Iterable[Op]:
        modules = [other + op.module[len(block) :] for other in others]
        columns = (
            repeat(op.call),
            modules,
            repeat(op.phase),
            places(op.reads),
            places(op.writes),
            *map(repeat, op[5:]),
        )
        return map(Op._make, zip(*columns, strict=False))

    def storage_copies(each: Storage) -> Iterable[Storage]:
        born = range(each.born, each.born + (count + 1) * period, period)
        freed = repeat(each.freed + count * period) if each.freed >= end + period else counting(each.freed, period)
        return map(Storage._make, zip(*map(repeat, each[:3]), born, freed, *map(repeat, each[5:]), strict=False))

    ops = [
        *(moved(op, 0) for op in segment.ops[:end]),
        *chain.from_iterable(zip(*map(op_copies, segment.ops[start:end]), strict=True)),
        *(moved(op, count) for op in segment.ops[end:]),
    ]
    before = [
        each._replace(freed=each.freed + count * period) if each.freed >= end else each
        for each in segment.storages[: made[0]]
    ]
    storages = [
        *_with_copies(before, block, others, lambda each: each.name, _renamed),
        *chain.from_iterable(zip(*map(storage_copies, segment.storages[made[0] : made[-1] + 1]), strict=True)),
        *(
            each._replace(born=each.born + count * period, freed=each.freed + count * period)
            for each in segment.storages[made[-1] + 1 :]
        ),
    ]
    return replace(segment, ops=tuple(ops), storages=tuple(storages))
