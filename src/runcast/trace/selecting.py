"""Parts of a segment, and the flow of data through it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence

from runcast.trace.trace import Segment, Storage

_LASTING = ("weight", "buffer", "optimizer")


def selected(segment: Segment, positions: Sequence[int], *, aside: bool = False) -> Segment:
    """The ops at these rising positions, with the memory that is alive while they run."""
    numbers: dict[int, int] = {}
    storages: list[Storage] = []
    used = {index for at in positions for index in segment.ops[at].reads + segment.ops[at].writes}
    for index, each in enumerate(segment.storages):
        born = bisect_left(positions, each.born) if each.born >= positions[0] else -1
        freed = len(positions) if each.freed > positions[-1] else bisect_right(positions, each.freed) - 1
        if index in used or max(born, 0) <= min(freed, len(positions) - 1):
            numbers[index] = len(storages)
            storages.append(each._replace(born=born, freed=max(freed, born)))
    number = numbers.__getitem__
    ops = (segment.ops[at] for at in positions)
    renumbered = (op._replace(reads=tuple(map(number, op.reads)), writes=tuple(map(number, op.writes))) for op in ops)
    return Segment(tuple(renumbered), tuple(storages), aside=aside)


def upstream(segment: Segment, span: range, seeds: Iterable[int]) -> set[int]:
    """The ops at `seeds`, and those in `span` whose results they need. Weights and buffers pass nothing on."""
    found, wanted = set(seeds), set[int]()
    for at in reversed(span):
        if at in found or not wanted.isdisjoint(segment.ops[at].writes):
            found.add(at)
            wanted.update(index for index in segment.ops[at].reads if segment.storages[index].role not in _LASTING)
    return found


def downstream(segment: Segment, span: range, seeds: Iterable[int], *, through_weights: bool = False) -> set[int]:
    """The ops at `seeds`, and those in `span` that use their results."""
    found, made = set(seeds), set[int]()
    for at in span:
        if at in found or not made.isdisjoint(segment.ops[at].reads):
            found.add(at)
            made.update(
                i for i in segment.ops[at].writes if through_weights or segment.storages[i].role not in _LASTING
            )
    return found
