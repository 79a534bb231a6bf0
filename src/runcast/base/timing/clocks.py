"""Clocks. Those that need torch, such as CUDA events, are in `measurement.device_clocks`."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol


class Clock(Protocol):
    """Marks may be read long after they were made, so that a device's queue need not drain between them."""

    def mark(self) -> Any: ...

    def seconds(self, start: Any, end: Any) -> float: ...


@dataclass(frozen=True, slots=True)
class WallClock:
    """Wall time. `synchronize` waits for an asynchronous device to finish what it has been given."""

    synchronize: Callable[[], object] | None = None

    def mark(self) -> float:
        if self.synchronize is not None:
            self.synchronize()
        return time.perf_counter()

    def seconds(self, start: float, end: float) -> float:
        return end - start


WALL = WallClock()
