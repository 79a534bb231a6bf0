"""The prefixes that an engine keeps, on its device and in its host's memory."""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import count
from math import ceil

from runcast.jobs.serving.shared_text import Text

_SPARE_SHARE = 0.02


class _Entry:
    """How far a text is there. Both are positions in a request."""

    __slots__ = ("cached", "held", "holders")

    def __init__(self, start: int) -> None:
        self.cached = self.held = start
        self.holders: dict[int, int] = {}  # how many requests hold it up to each position


class PrefixCache:
    """What no request holds stays until its room is needed. The least recently used goes first, from its end."""

    def __init__(self, token_bytes: float) -> None:
        self.token_bytes = token_bytes
        self.idle_bytes = 0.0
        self._entries: dict[Text, _Entry] = {}
        self._idle: OrderedDict[Text | int, float] = OrderedDict()  # bytes; a number stands for text of one request
        self._tickets = count()

    def find(self, text: Text | None, end: int) -> tuple[int, int]:
        """Of a prefix that ends there: how many of its first tokens are cached, and how many no request holds."""
        cached, unheld = end, 0
        while text:
            if end > text.start:
                entry = self._entries.get(text)
                have, held = (entry.cached, entry.held) if entry else (text.start, text.start)
                if have < end:
                    cached = have
                if held < end:
                    unheld += end - held
                end = text.start
            text = text.parent
        return cached, unheld

    def hold(self, text: Text | None, end: int) -> None:
        while text:
            if end > text.start:
                entry = self._entries.get(text) or self._new_entry(text)
                entry.holders[end] = entry.holders.get(end, 0) + 1
                if end > entry.held:
                    entry.held = end
                    self._count_idle(text, entry)
                end = text.start
            text = text.parent

    def release(self, text: Text | None, end: int) -> int:
        """Returns the tokens that are no longer held. `keep` must follow."""
        freed = 0
        while text:
            if end > text.start:
                entry = self._entries[text]
                holders = entry.holders
                if holders[end] > 1:
                    holders[end] -= 1
                else:
                    del holders[end]
                    held = max(holders) if holders else text.start
                    freed += entry.held - held
                    entry.held = held
                end = text.start
            text = text.parent
        return freed

    def keep(self, text: Text | None, end: int, other_bytes: float) -> None:
        """What a request leaves behind. An engine cannot tell the part that nobody asks for again, and keeps it too."""
        if other_bytes > 0 and (text or self._idle):
            self._idle[next(self._tickets)] = other_bytes
            self.idle_bytes += other_bytes
        while text:
            if end > text.start:
                entry = self._entries.get(text) or self._new_entry(text)
                if end > entry.cached:
                    entry.cached = end
                if entry.cached > entry.held:
                    self._count_idle(text, entry)
                    self._idle.move_to_end(text)
                end = text.start
            text = text.parent

    def shrink(self, room_bytes: float) -> None:
        """Evict until what no request holds fits that room, and a little more so that it is seldom needed."""
        idle, room_bytes = self._idle, room_bytes * (1 - _SPARE_SHARE)
        while idle and self.idle_bytes > room_bytes:
            oldest = next(iter(idle))
            if isinstance(oldest, int):
                self.idle_bytes -= idle.pop(oldest)
                continue
            entry = self._entries[oldest]
            tokens = ceil((self.idle_bytes - room_bytes) / self.token_bytes) if self.token_bytes else entry.cached
            entry.cached -= tokens
            self._count_idle(oldest, entry)
            if entry.cached == oldest.start:
                del self._entries[oldest]
        if not idle:
            self.idle_bytes = 0.0  # rounding errors go no further

    def _new_entry(self, text: Text) -> _Entry:
        entry = self._entries[text] = _Entry(text.start)
        return entry

    def _count_idle(self, text: Text, entry: _Entry) -> None:
        if entry.cached > entry.held:
            size_bytes = (entry.cached - entry.held) * self.token_bytes
            self.idle_bytes += size_bytes - self._idle.get(text, 0.0)
            self._idle[text] = size_bytes
        else:
            entry.cached = entry.held
            self.idle_bytes -= self._idle.pop(text, 0.0)


@dataclass(slots=True)
class HostCache:
    """A second tier. It gets a copy of all that the device computes, so it helps only if it is the larger."""

    prefixes: PrefixCache
    capacity_bytes: float
    seconds_per_byte: float  # to copy to the device
    busy_until: float = 0.0

    def load(self, size_bytes: float, now: float) -> float:
        """Returns when they are on the device. Copies go one after another."""
        self.busy_until = max(self.busy_until, now) + size_bytes * self.seconds_per_byte
        return self.busy_until

    def keep(self, text: Text | None, end: int, other_bytes: float) -> None:
        self.prefixes.keep(text, end, other_bytes)
        if self.prefixes.idle_bytes > self.capacity_bytes:
            self.prefixes.shrink(self.capacity_bytes)
