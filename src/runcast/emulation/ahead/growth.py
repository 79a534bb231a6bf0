"""Memory that a loop keeps, turn after turn. The turns that are skipped are made to keep theirs too."""

import gc
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import gcd, inf
from statistics import median_low
from typing import Any, NamedTuple

import torch

from runcast.emulation.ahead import probes
from runcast.emulation.cuda.device_recorder import DeviceRecorder
from runcast.emulation.cuda.places import GPU, META, natively, place_of
from runcast.tracing.recorder.storages import Allocation, local_part
from runcast.workloads.tensors import tensors_in

Kept = Mapping[str, Sequence[Allocation]]  # by the line that made it, oldest first

_RISES = 3  # a last value and the one before it may both be held, and are no leak
_LEAST_BYTES = 2**20


class Growth(NamedTuple):
    line: str
    rise_bytes: int
    interval: int  # in turns
    first_turn: int  # by which it had first risen
    first_bytes: int
    is_copied: bool  # one tensor that is replaced by a larger one, as by torch.cat


def _size(blocks: Sequence[Allocation]) -> int:
    return sum(block.size_bytes for block in blocks)


def _rises(history: Sequence[tuple[int, Kept]], line: str) -> dict[int, int]:
    """By turn. Empty if the memory from this line has ever shrunk."""
    sizes = [(turn, _size(kept.get(line, ()))) for turn, kept in history]
    changes = {turn: size - before for (_, before), (turn, size) in pairwise(sizes) if size != before}
    return changes if min(changes.values(), default=0) > 0 else {}


def may_grow(history: Sequence[tuple[int, Kept]]) -> bool:
    """Whether it has risen in every turn so far, but too few to tell."""
    lines = history[-1][1]
    return len(history) == _RISES and any(len(_rises(history, line)) == _RISES - 1 for line in lines)


def has_just_grown(history: Sequence[tuple[int, Kept]]) -> bool:
    (_, before), (_, now) = history[-2:]
    return any(len(blocks) > len(before.get(line, ())) for line, blocks in now.items() if _size(blocks) >= _LEAST_BYTES)


def growths_in(history: Sequence[tuple[int, Kept]], *, shapes_change: bool) -> list[Growth]:
    """`history` has what was kept at the start of some turns. A tensor that grows with the batch is no leak."""
    found = []
    for line, blocks in history[-1][1].items():
        rises, is_copied = _rises(history, line), len(blocks) < _RISES
        if len(rises) < _RISES or (is_copied and shapes_change):
            continue
        first = min(rises)
        interval = gcd(*(turn - first for turn in rises))
        if all(turn in rises for turn, _ in history if turn >= first and (turn - first) % interval == 0):
            found.append(Growth(line, median_low(rises.values()), interval, first, rises[first], is_copied))
    return found


class KeptMemory:
    def __init__(self, recorder: DeviceRecorder) -> None:
        self._recorder = recorder
        self._added: dict[Allocation, tuple[object, str]] = {}  # for which loop, and for which line
        self._for_good: list[torch.Tensor] = []

    def since(self, position: int, loop: object) -> Kept:
        """What has been made since then and is still alive, without what was added for this very loop."""
        kept: dict[str, list[Allocation]] = defaultdict(list)
        for block in self._recorder.storages.live_blocks():
            if block.born >= position and block.size_bytes and block.role in ("activation", "input"):
                owner, line = self._added.get(block) or (None, self._recorder.line_at(block.born))
                if owner is not loop:
                    kept[line].append(block)
        return kept

    def carry(self, growth: Growth, kept: Kept, loop: object, turn: int) -> bool:
        """Adds what the loop will have kept by this turn. It is freed when the script frees the last that it made."""
        blocks = kept[growth.line]
        added = [block for block, whose in self._added.items() if whose == (loop, growth.line) and block.freed is None]
        wanted = growth.first_bytes + growth.rise_bytes * ((turn - growth.first_turn) // growth.interval)
        if wanted - _size(blocks) < _LEAST_BYTES:
            return False
        missing = min(wanted, self.most_bytes(blocks)) - _size(blocks)
        if growth.is_copied:  # the old one is alive while the new one is made
            missing *= 2
        if (missing := min(missing - _size(added), 2**60)) <= 0:
            return False
        with natively():
            filler = torch.empty(int(missing), dtype=torch.uint8, device=META)
        self._added[self._recorder.storages.find(filler, made=True)] = (loop, growth.line)
        holder = None if growth.is_copied or blocks[-1].watcher is None else blocks[-1].watcher()
        (self._for_good if holder is None else vars(holder).setdefault("runcast_kept", [])).append(filler)
        return True

    def most_bytes(self, blocks: Sequence[Allocation]) -> float:
        """Finite if they lie in a queue of limited length."""
        seen = probes.SEEN
        limits = {identity: seen.right.get(number) for number, identity in seen.measured.items()}
        gc.unfreeze()  # or most objects are not listed
        queues = [each for each in gc.get_objects() if type(each) is deque or id(each) in limits]
        gc.freeze()
        for queue in (each for each in queues if isinstance(each, deque | list) and each):
            limit = getattr(queue, "maxlen", None) or limits.get(id(queue))
            if limit and limit >= len(queue) and self._holds(queue[-1], blocks):
                real = [block for block in blocks if block not in self._added]
                return float(_size(real) / len(queue) * limit)
        return inf

    def _holds(self, item: Any, blocks: Sequence[Allocation]) -> bool:
        on_gpu = (each for each in tensors_in(item) if place_of(each) == GPU)
        return any(self._recorder.storages.find(local_part(each)) in blocks for each in on_gpu)
