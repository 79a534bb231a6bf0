"""The micro-batches of one step. A few of them run, and stand for those that are skipped."""

from dataclasses import dataclass
from time import perf_counter
from typing import Any

from runcast.sources.emulation.ahead.growth import CarriedMemory, Holding, growths_in
from runcast.sources.emulation.cuda.device_recorder import DeviceRecorder

_ALIKE = 3  # that run before a skip: the first makes the gradients, and the third confirms the second
_VARYING = 16
_MOST_VARYING_OPS = 30_000


@dataclass(slots=True)
class BackwardPass:
    end: int  # the position after its last op
    shapes: frozenset[Any]
    size: int  # the elements that it made
    times: float = 1  # that it counts in its step, with the forward pass before it


class PassLog:
    """Every backward pass that has run, and how many each stands for."""

    def __init__(self, recorder: DeviceRecorder, memory: CarriedMemory) -> None:
        self.recorder, self.memory = recorder, memory
        self.loads_all = False  # the data of skipped micro-batches is loaded all the same
        self.skipped_seconds = 0.0  # the clock at the end of the latest skip
        self.clear()

    def clear(self) -> None:
        self.passes: list[BackwardPass] = []
        self.since_update = 0  # the number of the first pass after the latest update
        self.updates = 0
        self.vary = False  # some step's micro-batches have differed

    def on_update(self) -> None:
        self.since_update, self.updates = len(self.passes), self.updates + 1

    def repeats(self, first: int, last: int) -> dict[int, int]:
        """`FoundStep.repeats` for a step with these first and last ops."""
        times = {each.end - 1: round(each.times) for each in self.passes if first < each.end <= last + 1}
        return times if max(times.values(), default=1) > 1 else {}


class MicroBatches:
    """Those that one loop has run since the latest update."""

    def __init__(self, log: PassLog) -> None:
        self._log, self._updates = log, log.updates
        self._next_pass, self._start = len(log.passes), log.recorder.position()
        self._history = [Holding(0, self._start, {})]
        self._seen: list[list[BackwardPass]] = []
        self._samples: list[list[BackwardPass]] = []
        self._counts: list[int] = []  # how many micro-batches each sample stands for
        self.skipped = 0

    @property
    def is_current(self) -> bool:
        return self._updates == self._log.updates

    @property
    def run(self) -> int:
        return len(self._seen)

    def end_one(self) -> bool:
        """Call it between two iterations. It says whether the last one ran a micro-batch."""
        log = self._log
        passes, self._next_pass = log.passes[self._next_pass :], len(log.passes)
        if not passes:
            return False
        self._seen.append(passes)
        if self.run > 2 and not self.skipped and _kind(passes) != _kind(self._seen[-2]):
            log.vary = True
        if self.run <= _VARYING or self.skipped:
            kept = log.memory.since(self._start, self)
            self._history.append(Holding(self.run + self.skipped, log.recorder.position(), kept))
        return True

    @property
    def are_sampled(self) -> bool:
        if self.run < _ALIKE:
            return False
        is_costly = self._log.recorder.position() - self._start > _MOST_VARYING_OPS
        return not self._log.vary or self.run >= _VARYING or is_costly or bool(self.skipped)

    def skip(self, count: int) -> None:
        """The samples stand for so many more, and what each micro-batch keeps is kept for those too."""
        if not self._samples:
            self._samples = self._seen[1:-1]
            self._counts = [1] * len(self._samples)
        self._count_as(self.skipped + count)
        for growth in growths_in(self._log.recorder, self._history, shapes_change=self._log.vary):
            self._log.memory.carry(growth, self._history[-1].kept, self, self.run + self.skipped)
        self._log.skipped_seconds = perf_counter()

    def take_back(self) -> None:
        """The skipped ones turn out not to belong to this step."""
        self._count_as(0)

    def _count_as(self, skipped: int) -> None:
        self.skipped = skipped
        for at, sample in enumerate(self._samples):
            count = 1 + len(range(at, skipped, len(self._samples)))
            for each in sample:
                each.times *= count / self._counts[at]
            self._counts[at] = count


def _kind(passes: list[BackwardPass]) -> list[tuple[frozenset[Any], int]]:
    return [(each.shapes, each.size) for each in passes]
