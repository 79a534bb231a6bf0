"""Readings of how fast the CPU is just now.

On a shared or throttling machine the same call takes up to twice as long from one second to the next. Two fixed
pieces of work, timed between samples, let the fit bring every measurement to the machine's average speed.
"""

import signal
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from runcast.base.timing.clocks import Clock
from runcast.base.timing.sampling import time_once

_GAP_SECONDS = 2e-3
_INTERRUPT_SECONDS = 0.025


class _StoppingClock:
    stopped_seconds = 0.0

    def mark(self) -> float:
        while True:
            stopped, now = self.stopped_seconds, time.perf_counter()
            if stopped == self.stopped_seconds:  # or an interrupt came between the two
                return now - stopped

    def seconds(self, start: float, end: float) -> float:
        return end - start


class MachineSpeed:
    def __init__(self) -> None:
        matrix = torch.rand(128, 128)
        self._references = (partial(torch.mm, matrix, matrix, out=torch.empty_like(matrix)), _interpret)
        self._readings: list[list[float]] = []
        self._last = 0.0

    def read(self) -> None:
        if self._readings and time.monotonic() - self._last < _GAP_SECONDS:
            return
        # A reading may interrupt a model that is being traced. Its first call only refills the caches.
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            self._readings.append([min(time_once(call) for _ in range(2)) for call in self._references])
        self._last = time.monotonic()

    @contextmanager
    def throughout(self) -> Iterator[Clock]:
        """Reads the speed in the middle of long calls too. The clock stands still meanwhile."""
        clock = _StoppingClock()

        def interrupt(*_: object) -> None:
            clock.stopped_seconds += time_once(self.read)

        self.read()
        if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
            yield clock  # on Windows, or in a Dask worker
            return
        before = signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, _INTERRUPT_SECONDS, _INTERRUPT_SECONDS)
        try:
            yield clock
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)

    def take(self) -> list[float]:
        """The mean seconds of the arithmetic and of the interpreted code, since the last time."""
        self.read()
        columns, self._readings = list(zip(*self._readings, strict=True)), []
        return [float(f"{statistics.fmean(column):.4g}") for column in columns]


def _interpret() -> int:
    return sum(number * number for number in range(600))
