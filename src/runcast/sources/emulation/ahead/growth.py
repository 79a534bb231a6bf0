"""Memory that a loop keeps, iteration after iteration. The iterations that are skipped are made to keep theirs too."""

import gc
from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from math import gcd, inf
from statistics import median_low
from typing import Any, NamedTuple

import torch

from runcast.sources.emulation.ahead import probes
from runcast.sources.emulation.cuda.device_recorder import DeviceRecorder
from runcast.sources.emulation.cuda.places import GPU, META, natively, place_of
from runcast.sources.tracing.recorder.storages import Allocation, local_part
from runcast.sources.workloads.tensors import tensors_in

Kept = Mapping[str, Sequence[Allocation]]  # by the line that made it, oldest first

_RISES = 3  # a last value and the one before it may both be held, and are no leak
_LEAST_BYTES = 2**20


class Holding(NamedTuple):
    """What a loop had kept at the start of an iteration."""

    iteration: int
    position: int
    kept: Kept


class MemoryGrowth(NamedTuple):
    line: str
    rise_bytes: int
    interval: int  # in iterations
    first_iteration: int  # by which it had first risen
    first_bytes: int
    is_copied: bool  # one tensor that is replaced by a larger one, as by torch.cat


def _size(blocks: Sequence[Allocation]) -> int:
    return sum(block.size_bytes for block in blocks)


def _rises(history: Sequence[Holding], line: str) -> dict[int, int]:
    """The bytes that each iteration added from this line. It is empty if that memory has ever shrunk."""
    sizes = [(each.iteration, _size(each.kept.get(line, ()))) for each in history]
    changes = {iteration: size - before for (_, before), (iteration, size) in pairwise(sizes) if size != before}
    return changes if min(changes.values(), default=0) > 0 else {}


def may_grow(history: Sequence[Holding]) -> bool:
    """Whether some line's memory has risen in every iteration so far, but in too few to tell a leak."""
    return len(history) == _RISES and any(len(_rises(history, line)) == _RISES - 1 for line in history[-1].kept)


def has_just_grown(history: Sequence[Holding]) -> bool:
    before, now = (each.kept for each in history[-2:])
    return any(len(blocks) > len(before.get(line, ())) for line, blocks in now.items() if _size(blocks) >= _LEAST_BYTES)


def _builds_on_the_last(recorder: DeviceRecorder, history: Sequence[Holding], line: str) -> bool:
    """Whether a line's tensors pile up, or are made from those that they replace, unlike a longer batch's logits."""
    latest = set(history[-1].kept[line])
    earlier = next((each for each in reversed(history) if set(each.kept.get(line, ())) != latest), history[0])
    reached = set(earlier.kept.get(line, ()))
    if len(latest) >= _RISES and not reached.isdisjoint(latest):
        return True
    latest -= reached
    for op in recorder.ops_since(earlier.position):
        if not reached.isdisjoint(op.reads):
            reached.update(op.writes)
    return not reached.isdisjoint(latest)


def growths_in(
    recorder: DeviceRecorder, history: Sequence[Holding], *, shapes_change: bool, intervals: Collection[float] = ()
) -> list[MemoryGrowth]:
    """The lines whose memory grows steadily. What grows with the batch is no leak.

    `intervals` are the numbers of iterations after which the script does something again.
    """
    found = []
    for line, blocks in history[-1].kept.items():
        if not (rises := _rises(history, line)):
            continue
        is_copied = len(blocks) < _RISES
        growth = None if is_copied and shapes_change else _steady(history, line, rises, (), is_copied=is_copied)
        if growth is not None and not _builds_on_the_last(recorder, history, line):
            growth = None
        # What is kept now and then shows best in when it was made. The latest may only await its successor.
        growth = growth or _steady(history[:-1], line, _births(history[:-1], blocks), intervals, is_copied=False)
        if growth is not None:
            found.append(growth)
    return found


def _births(history: Sequence[Holding], blocks: Sequence[Allocation]) -> dict[int, int]:
    """The bytes that were made before each iteration, and after the one before it."""
    positions, births = [each.position for each in history], Counter[int]()
    for block in blocks:
        if (at := bisect_right(positions, block.born)) < len(history):
            births[history[at].iteration] += block.size_bytes
    return births


def _steady(
    history: Sequence[Holding], line: str, rises: Mapping[int, int], intervals: Collection[float], *, is_copied: bool
) -> MemoryGrowth | None:
    first = min(rises, default=0)
    interval = gcd(*(iteration - first for iteration in rises))
    if len(rises) == 2:  # too few, unless the script's own schedule explains them
        interval = max((round(each) for each in intervals if each >= 2 and interval % each == 0), default=0)
    if not interval:
        return None
    due = (each.iteration for each in history if each.iteration >= first and (each.iteration - first) % interval == 0)
    if not all(iteration in rises for iteration in due):
        return None
    return MemoryGrowth(line, median_low(rises.values()), interval, first, rises[first], is_copied)


class CarriedMemory:
    """A filler is a tensor that stands for all that some skipped iterations would have kept."""

    def __init__(self, recorder: DeviceRecorder) -> None:
        self._recorder = recorder
        self._fillers: dict[Allocation, tuple[object, str]] = {}  # for which loop, and for which line
        self._for_good: list[torch.Tensor] = []
        self._limits: dict[str, float] = {}  # by line
        self._queue_levels: dict[str, float] = {}  # the bytes that a queue of limited length would hold, by line
        self._queue_fillers: dict[str, torch.Tensor] = {}

    def since(self, position: int, loop: object) -> Kept:
        """What has been made since then and is still alive, without the fillers of queues and of this very loop."""
        kept: dict[str, list[Allocation]] = defaultdict(list)
        for block in self._recorder.storages.live_blocks():
            if block.born >= position and block.size_bytes and block.role in ("activation", "input"):
                owner, line = self._fillers.get(block) or (None, self._recorder.line_at(block.born))
                if owner is not loop and owner is not self:
                    kept[line].append(block)
        return kept

    def carry(self, growth: MemoryGrowth, kept: Kept, loop: object, iteration: int) -> bool:
        """Adds what the loop will have kept by this iteration. It is freed with the last that the script made."""
        line, blocks = growth.line, kept[growth.line]
        wanted = growth.first_bytes + growth.rise_bytes * ((iteration - growth.first_iteration) // growth.interval)
        if (missing := wanted - _size(blocks)) < _LEAST_BYTES:
            return False
        if line not in self._limits:
            self._limits[line] = self.most_bytes(line)
        if (most := self._limits[line]) < inf:
            self._queue_levels[line] = min(most, self._queue_levels.get(line, 0) + wanted)
            self.top_up_queues()
            return True
        if growth.is_copied:  # the old one is alive while the new one is made
            missing *= 2
        missing -= _size(
            [each for each, whose in self._fillers.items() if whose == (loop, line) and each.freed is None]
        )
        if missing > 0:
            holder = None if growth.is_copied or blocks[-1].watcher is None else blocks[-1].watcher()
            fillers = self._for_good if holder is None else vars(holder).setdefault("runcast_kept", [])
            fillers.append(self._filler(missing, loop, line))
        return True

    def top_up_queues(self) -> None:
        """Resizes each queue's filler, which shrinks as real items enter the queue."""
        kept = self.since(0, self) if self._queue_levels else {}
        storages = self._recorder.storages
        for block in map(storages.find, self._queue_fillers.values()):
            if block.born == self._recorder.position():  # or it would be counted beside its successor
                storages.discard(block)
        self._queue_fillers.clear()
        for line, level in self._queue_levels.items():
            if 0 < (held := _size(kept.get(line, ()))) < level:
                self._queue_fillers[line] = self._filler(level - held, self, line)

    def _filler(self, size_bytes: float, owner: object, line: str) -> torch.Tensor:
        with natively():
            filler = torch.empty(int(min(size_bytes, 2**60)), dtype=torch.uint8, device=META)
        self._fillers[self._recorder.storages.find(filler, made=True)] = (owner, line)
        return filler

    def most_bytes(self, line: str) -> float:
        """The most that can be kept from this line. It is finite if the tensors go into a queue of limited length."""
        seen, blocks = probes.SEEN, self.since(0, self).get(line, ())
        limits = {identity: seen.right.get(number) for number, identity in seen.measured.items()}
        for queue in self._queues(limits):
            limit = getattr(queue, "maxlen", None) or limits.get(id(queue))
            if limit and limit >= len(queue) and self._holds(queue[-1], blocks):
                return float(_size(blocks) / len(queue) * limit)
        return inf

    def _queues(self, identities: Collection[int]) -> list[Any]:
        """Every deque, and the lists among these."""
        gc.unfreeze()  # frozen objects are not listed
        found = [each for each in gc.get_objects() if type(each) is deque or id(each) in identities]
        gc.freeze()
        return [each for each in found if type(each) in (deque, list) and each]

    def _holds(self, item: Any, blocks: Sequence[Allocation]) -> bool:
        on_gpu = (each for each in tensors_in(item) if place_of(each) == GPU)
        return any(self._recorder.storages.find(local_part(each)) in blocks for each in on_gpu)
