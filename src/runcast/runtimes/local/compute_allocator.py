"""Where ggml's allocator puts each tensor of a graph, and so how large each device's compute buffer is.

A tensor takes the smallest hole that fits, or else goes on top. Holes make the buffer a good deal larger than the most
that is alive at once, so the allocations are replayed in order.
"""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

Device = int | None  # a GPU's number, or None for the host


class GraphNode(NamedTuple):
    name: str  # of its result
    device: Device
    size_bytes: int
    reads: tuple[str, ...] = ()  # those on another device are copied first
    in_place: bool = False  # it writes over the first tensor that it reads, unless that is read again
    is_kept: bool = False  # to the end; in a pipeline, its size is that of all its copies


@dataclass(frozen=True, eq=False)
class GraphPart:
    """Such as a layer. Equal layers share one, and each leaves its result under the name by which it was given one."""

    nodes: tuple[GraphNode, ...]

    @cached_property
    def needs(self) -> frozenset[str]:
        """What it reads of earlier parts."""
        needed: set[str] = set()
        for node in reversed(self.nodes):
            needed.discard(node.name)
            needed.update(node.reads)
        return frozenset(needed)

    @cached_property
    def makes(self) -> frozenset[str]:
        return frozenset(node.name for node in self.nodes)


class _Arena:
    def __init__(self, holes: Sequence[tuple[int, int]] = (), top: int = 0) -> None:
        self.holes = list(holes)  # (offset, size), in order
        self.top = self.peak = top

    def take(self, size: int) -> int:
        best = None
        for index, (_, room) in enumerate(self.holes):
            if room >= size and (best is None or room <= self.holes[best][1]):
                best = index
        if best is None:
            self.top += size
            self.peak = max(self.peak, self.top)
            return self.top - size
        offset, room = self.holes.pop(best)
        if room > size:
            self.holes.insert(best, (offset + size, room - size))
        return offset

    def give_back(self, offset: int, size: int) -> None:
        holes, end = self.holes, offset + size
        index = bisect(holes, (offset, 0))
        if index < len(holes) and holes[index][0] == end:
            end += holes.pop(index)[1]
        if index and sum(holes[index - 1]) == offset:
            index -= 1
            offset = holes.pop(index)[0]
        if end == self.top:
            self.top = offset
        else:
            holes.insert(index, (offset, end - offset))


class _Held(NamedTuple):
    device: Device
    offset: int
    size_bytes: int
    is_kept: bool


class _State(NamedTuple):
    """Between two parts."""

    arenas: tuple[tuple[tuple[tuple[int, int], ...], int], ...]  # each device's holes and top
    tensors: tuple[tuple[str, tuple[_Held, ...]], ...]  # the original, and then its copies


def buffer_sizes(parts: Sequence[GraphPart], devices: Sequence[Device], copies: int = 1) -> dict[Device, int]:
    """A pipeline of GPUs keeps several `copies` of whatever crosses between devices."""
    needed_after: list[frozenset[str]] = [frozenset()]
    for part in reversed(parts[1:]):
        needed_after.append(needed_after[-1] - part.makes | part.needs)
    peaks = dict.fromkeys(devices, 0)
    state = _State(tuple(((), 0) for _ in devices), ())
    # The holes soon repeat from layer to layer, so few layers are really replayed.
    following: dict[tuple[_State, GraphPart, frozenset[str]], _State] = {}
    for part, needed in zip(parts, reversed(needed_after), strict=True):
        known = following.get((state, part, needed))
        if known is None:
            replay = _Replay(state, devices, copies)
            replay.run(part, needed)
            known = following[state, part, needed] = replay.state()
            for device, arena in replay.arenas.items():
                peaks[device] = max(peaks[device], arena.peak)
        state = known
    return peaks


class _Replay:
    def __init__(self, state: _State, devices: Sequence[Device], copies: int) -> None:
        self.arenas = {device: _Arena(*arena) for device, arena in zip(devices, state.arenas, strict=True)}
        self.tensors = dict(state.tensors)
        self.copies = copies

    def state(self) -> _State:
        arenas = tuple((tuple(arena.holes), arena.top) for arena in self.arenas.values())
        return _State(arenas, tuple(sorted(self.tensors.items())))

    def run(self, part: GraphPart, needed_after: frozenset[str]) -> None:
        needed, last_reads = set(needed_after), []
        for node in reversed(part.nodes):
            needed.discard(node.name)
            last_reads.append({name for name in node.reads if name not in needed})
            needed.update(node.reads)
        for node, finished in zip(part.nodes, reversed(last_reads), strict=True):
            self._compute(node, finished)

    def _compute(self, node: GraphNode, finished: set[str]) -> None:
        device, arena = node.device, self.arenas[node.device]
        sources = [self._on(device, name) for name in node.reads]
        overwritten = None
        if node.in_place and node.reads[0] in finished and not sources[0].is_kept:
            result = overwritten = sources[0]
        elif node.size_bytes:
            result = _Held(device, arena.take(node.size_bytes), node.size_bytes, node.is_kept)
        else:
            result = None
        for name in finished:
            for held in self.tensors.pop(name):
                if held is not overwritten and not held.is_kept:
                    self.arenas[held.device].give_back(held.offset, held.size_bytes)
        if result:
            self.tensors[node.name] = (result,)

    def _on(self, device: Device, name: str) -> _Held:
        places = self.tensors[name]
        for held in places:
            if held.device == device:
                return held
        original = places[0]
        size = original.size_bytes if original.is_kept else original.size_bytes * self.copies
        copy = _Held(device, self.arenas[device].take(size), size, self.copies > 1)
        if original.device is None and not original.is_kept:  # the host never reads again what it has passed on
            self.arenas[None].give_back(original.offset, original.size_bytes)
            places = places[1:]
        self.tensors[name] = (*places, copy)
        return copy
