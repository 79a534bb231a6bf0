"""Peak memory from the lifetimes of a lowered segment's tensors."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from runcast.runtimes.graph import Graph

PARTS = ("weights", "gradients", "optimizer", "activations", "kv_cache")
_PART_OF = {"weight": 0, "buffer": 0, "gradient": 1, "optimizer": 2, "input": 3, "activation": 3, "kv_cache": 4}

PREFILL_CHUNK_TOKENS = 8192


@dataclass(frozen=True, slots=True)
class Memory:
    """What one device holds at the moment of its peak."""

    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    kv_cache_bytes: int


@dataclass(frozen=True, slots=True, eq=False)
class Lifetimes:
    """One entry per tensor."""

    positions: int
    size_bytes: NDArray[np.float64]
    part: NDArray[np.int64]
    born: NDArray[np.int64]
    freed: NDArray[np.int64]
    batch_power: NDArray[np.int64]
    token_power: NDArray[np.int64]
    most_tokens: NDArray[np.int64]  # where a cache stops growing; 0: never
    context: int  # the longest request's tokens by the end of the segment
    chunked_tokens: int  # the prompt tokens, if they are prefilled in chunks
    phases: tuple[str, ...]  # of each position
    ranks: tuple[int, ...]  # the stages of a pipeline that it stands for
    lighter_bytes: tuple[float, ...]  # for each of those: how much less it holds, with fewer micro-batches waiting

    def live_bytes(self, batch: float = 1, more_tokens: int = 0) -> NDArray[np.float64]:
        """[part, position], with the batch multiplied by `batch` and the prompt longer by `more_tokens`."""
        tokens = 1 + more_tokens / self.context if self.context else 1.0
        sizes = self.size_bytes * float(batch) ** self.batch_power * tokens**self.token_power
        if more_tokens and (windowed := self.most_tokens > 0).any():
            most = self.most_tokens[windowed]
            sizes[windowed] *= np.minimum(self.context + more_tokens, most) / np.minimum(self.context, most)
        if (prompts := self.chunked_tokens * batch * tokens) > PREFILL_CHUNK_TOKENS:
            is_chunked = (self.part == _PART_OF["activation"]) & (self.token_power > 0)
            sizes = np.where(is_chunked, sizes * PREFILL_CHUNK_TOKENS / prompts, sizes)
        width = self.positions + 1
        changes = np.bincount(self.part * width + self.born, sizes, len(PARTS) * width).astype(float)
        changes -= np.bincount(self.part * width + self.freed + 1, sizes, len(PARTS) * width)
        return changes.reshape(len(PARTS), width).cumsum(axis=1)[:, :-1]


def lifetimes_of(graph: Graph, context: int, *, decodes: bool, on_host: bool = False) -> Lifetimes:
    """Of the tensors in the device's own memory, or of those in its host's."""
    buffers = [each for each in graph.buffers if each.size_bytes and each.on_host == on_host]

    def column(name: str) -> NDArray[np.int64]:
        return np.fromiter(map(attrgetter(name), buffers), np.int64, len(buffers))

    last = max(0, len(graph.nodes) - 1)
    part = np.array([_PART_OF[each.role] for each in buffers], np.int64)
    token_power, most_tokens = column("token_power"), column("most_tokens")
    if decodes:  # a decode segment marks no token axes, but its cache grows with the context
        token_power = np.where(part == _PART_OF["kv_cache"], most_tokens == 0, token_power)
    return Lifetimes(
        positions=last + 1,
        size_bytes=np.array([each.size_bytes * each.share for each in buffers], np.float64),
        part=part,
        born=column("born").clip(0, last),
        freed=column("freed").clip(0, last),
        batch_power=column("batch_power"),
        token_power=token_power,
        most_tokens=most_tokens,
        context=context,
        chunked_tokens=graph.chunked_tokens,
        phases=tuple(node.op.phase for node in graph.nodes),
        ranks=graph.ranks,
        lighter_bytes=graph.lighter_bytes or (0,) * len(graph.ranks),
    )


def peak_of(segments: Iterable[Lifetimes], batch: float = 1, more_tokens: int = 0) -> Memory:
    peaks = []
    for segment in segments:
        live = segment.live_bytes(batch, more_tokens)
        peaks.append(live[:, live.sum(axis=0).argmax()])
    return Memory(*(max(0, round(size)) for size in max(peaks, key=np.sum)))


def total_bytes(memory: Memory) -> int:
    return sum(getattr(memory, name) for name in Memory.__slots__)
