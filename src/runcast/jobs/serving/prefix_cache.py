"""The prefixes that requests share in an engine's cache."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence


class PrefixPool:
    """Blocks of prompts, by their ids. One that no request holds stays until its room is needed."""

    def __init__(self) -> None:
        self._holders: Counter[Hashable] = Counter()
        self._sizes: dict[Hashable, float] = {}
        self._idle: OrderedDict[Hashable, None] = OrderedDict()
        self._idle_bytes = 0.0

    def hits(self, blocks: Sequence[Hashable]) -> int:
        return next((count for count, block in enumerate(blocks) if block not in self._sizes), len(blocks))

    def needs(self, blocks: Sequence[Hashable], block_bytes: float) -> float:
        """The bytes that holding them would put in use."""
        return sum(self._sizes.get(block, block_bytes) for block in blocks if not self._holders[block])

    def hold(self, blocks: Sequence[Hashable], block_bytes: float) -> None:
        for block in blocks:
            self._holders[block] += 1
            if self._idle.pop(block, True) is None:
                self._idle_bytes -= self._sizes[block]
            self._sizes.setdefault(block, block_bytes)

    def release(self, blocks: Sequence[Hashable]) -> float:
        """Returns the bytes that are no longer in use. The end of a prompt is evicted before its start."""
        before = self._idle_bytes
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                self._idle[block] = None
                self._idle_bytes += self._sizes[block]
        return self._idle_bytes - before

    def shrink(self, free_bytes: float) -> None:
        while self._idle and self._idle_bytes > free_bytes:
            self._idle_bytes -= self._sizes.pop(self._idle.popitem(last=False)[0])
