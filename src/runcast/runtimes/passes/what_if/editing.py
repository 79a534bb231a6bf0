"""Replacing a segment's ops, with the lifetimes of its memory kept in step."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

from runcast.trace.trace import Op, Segment, Storage, Tensor, Trace

_PASSING = ("activation", "input")


class SegmentEdit:
    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self.storages = list(segment.storages)
        self.ops_at: list[Sequence[Op]] = [(op,) for op in segment.ops]  # what runs in the place of each op
        self._by_use: set[int] = set()  # the storages that live from their first use to their last

    def add_storage(self, tensor: Tensor) -> int:
        powers = (len(tensor.batch_axes), len(tensor.token_axes))
        self.storages.append(Storage(tensor.stored_bytes, tensor.dtype, "activation", 0, 0, *powers))
        self._by_use.add(len(self.storages) - 1)
        return len(self.storages) - 1

    def release(self, indices: Iterable[int]) -> None:
        """These were kept only for the ops that used them. They go after their last use that is left."""
        ops = len(self.ops_at)
        self._by_use.update(
            index
            for index in indices
            if (each := self.storages[index]).role in _PASSING and each.born >= 0 and each.freed < ops
        )

    def edited(self) -> Segment:
        ops = tuple(op for each in self.ops_at for op in each)
        starts = [0, *accumulate(map(len, self.ops_at))]
        first_use: dict[int, int] = {}
        last_use: dict[int, int] = {}
        for at, op in enumerate(ops):
            for index in op.reads + op.writes:
                first_use.setdefault(index, at)
                last_use[index] = at

        def moved(index: int, storage: Storage) -> Storage:
            if index in self._by_use and index not in last_use:
                return storage._replace(size_bytes=0, born=0, freed=0)
            if index in self._by_use:
                return storage._replace(born=first_use[index], freed=last_use[index])
            born = min(starts[storage.born], len(ops) - 1) if storage.born >= 0 else -1
            if storage.born >= 0 and index in first_use:
                born = max(born, min(first_use[index], starts[min(storage.born + 1, len(self.ops_at))] - 1))
            freed = len(ops) if storage.freed >= len(self.ops_at) else starts[storage.freed + 1] - 1
            return storage._replace(born=born, freed=max(freed, born, last_use.get(index, -1)))

        return replace(self._segment, ops=ops, storages=tuple(moved(*each) for each in enumerate(self.storages)))


def each_segment(trace: Trace, change: Callable[[Segment], Segment]) -> Trace:
    return replace(trace, segments=tuple(map(change, trace.segments)))


def without_ops(trace: Trace, is_dropped: Callable[[Op], bool]) -> Trace:
    def thinned(segment: Segment) -> Segment:
        edit = SegmentEdit(segment)
        edit.ops_at = [() if is_dropped(op) else (op,) for op in segment.ops]
        return edit.edited() if any(edit.ops_at) and not all(edit.ops_at) else segment

    return each_segment(trace, thinned)


def untouched_activations(segment: Segment) -> set[int]:
    """The storages that earlier iterations left behind, and that none of its ops uses."""
    used = {index for op in segment.ops for index in op.reads + op.writes}
    return {index for index, each in enumerate(segment.storages) if each.role in _PASSING and index not in used}


def without_growth(trace: Trace) -> Trace:
    """As if the script kept no tensors from one iteration to the next."""

    def freed(segment: Segment) -> Segment:
        kept = untouched_activations(segment)
        storages = (each._replace(size_bytes=0) if at in kept else each for at, each in enumerate(segment.storages))
        return replace(segment, storages=tuple(storages))

    loop = trace.loop and replace(trace.loop, memory_outlook=replace(trace.loop.memory_outlook, growth_bytes=0.0))
    return replace(each_segment(trace, freed), loop=loop)
