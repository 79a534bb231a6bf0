"""CUDA streams and events. They run nothing, and only know how far the default stream must have got."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from time import perf_counter
from typing import Any

import torch

from runcast.sources.emulation.patching import always


class Streams:
    """Holds the two classes that a script sees, and its current stream."""

    def __init__(self, now: Callable[[], int], device: Callable[[], torch.device], wait: Callable[[], None]) -> None:
        """`now` gives the position of the next op. `wait` is told when the host waits for all that it has launched."""
        streams, numbers = self, count()

        class Event:
            cuda_event = 0

            def __init__(self, *args: Any, **kwargs: Any) -> None:
                self.reached, self._seconds = 0, 0.0

            def record(self, stream: Any = None) -> None:
                self.reached, self._seconds = (stream or streams.current).reached, perf_counter()

            def wait(self, stream: Any = None) -> None:
                (stream or streams.current).wait_event(self)

            def elapsed_time(self, end: "Event") -> float:
                return max(1000 * (end._seconds - self._seconds), 1e-3)

            def synchronize(self) -> None:
                if self.reached == now():
                    wait()

            query = always(True)

        class Stream:
            priority = 0

            def __init__(self, *args: Any, **kwargs: Any) -> None:
                self.stream_id = self.cuda_stream = next(numbers)
                self.device, self.device_index = device(), device().index
                self._awaited = 0
                self._outer: list[Any] = []

            @property
            def reached(self) -> int:
                """The default stream's ops before this position end before any new work on this stream starts."""
                return self._awaited if self.stream_id else now()

            def wait_event(self, other: Any) -> None:
                self._awaited = max(self._awaited, other.reached)

            def record_event(self, event: Any = None) -> Any:
                event = event or Event()
                event.record(self)
                return event

            def __enter__(self) -> "Stream":
                self._outer.append(streams.current)
                streams.current = self
                return self

            def __exit__(self, *_: object) -> None:
                streams.current = self._outer.pop()

            wait_stream, query, synchronize = wait_event, always(True), Event.synchronize
            is_capturing = always(False)
            priority_range = staticmethod(always((0, -1)))

        self.event_class, self.stream_class = Event, Stream
        self.default = Stream()
        self.current: Any = self.default

    @contextmanager
    def using(self, stream: Any) -> Iterator[None]:
        with stream or self.current:
            yield

    def choose(self, stream: Any) -> None:
        self.current = stream or self.current
