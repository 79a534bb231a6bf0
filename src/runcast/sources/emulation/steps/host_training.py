"""Telling a library's self-test on the CPU from a script that keeps its model there."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

_MOST = {"backward": 64, "forward": 2048}
_MOST_SECONDS = 10.0


class HostWorkSeen:
    """The passes that ran on the CPU while no model had run on the GPU."""

    def __init__(self) -> None:
        self._passes: Counter[str] = Counter()
        self._seconds: dict[str, float] = defaultdict(float)

    def __bool__(self) -> bool:
        return bool(self._passes)

    @contextmanager
    def counting(self, kind: str) -> Iterator[None]:
        """`kind` is "forward" or "backward"."""
        start = perf_counter()
        yield
        self._passes[kind] += 1
        self._seconds[kind] += perf_counter() - start

    def is_more_than_a_test(self, kind: str) -> bool:
        return self._passes[kind] >= _MOST[kind] or self._seconds[kind] > _MOST_SECONDS
