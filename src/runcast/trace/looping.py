"""A pass in which one stretch runs many times over, from a trace in which it ran once."""

from collections.abc import Collection
from dataclasses import replace

from runcast.trace.trace import Segment, Trace


def with_loop(trace: Trace, modules: Collection[str], times: int) -> Trace:
    """The stretch runs from the first op in any of these children of the root to the last."""

    def cut(segments: tuple[Segment, ...]) -> tuple[Segment, ...]:
        (segment,) = segments
        inside = [at for at, op in enumerate(segment.ops) if op.module.partition(".")[0] in modules]
        start, end = inside[0], inside[-1] + 1
        return _part(segment, 0, start, 1), _part(segment, start, end, times), _part(segment, end, len(segment.ops), 1)

    return replace(trace, segments=cut(trace.segments), probe=trace.probe and cut(trace.probe))


def _part(segment: Segment, start: int, end: int, steps: int) -> Segment:
    alive = [index for index, each in enumerate(segment.storages) if each.born < end and each.freed >= start]
    place = {index: at for at, index in enumerate(alive)}
    ops = (
        op._replace(reads=tuple(map(place.__getitem__, op.reads)), writes=tuple(map(place.__getitem__, op.writes)))
        for op in segment.ops[start:end]
    )
    storages = (
        each._replace(born=max(each.born - start, -1), freed=min(each.freed, end) - start)
        for each in map(segment.storages.__getitem__, alive)
    )
    return Segment(tuple(ops), tuple(storages), steps)
