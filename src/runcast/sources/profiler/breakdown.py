"""Divides a stretch of time among computing, communication, loading and the host."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

from runcast.sources.profiler.recorded import Breakdown, ProfiledKernel, ProfiledOperator, RuntimeCall

COMPUTING = ("compute", "copy", "fill")
COMMUNICATING = ("collective", "peer_copy")


class Coverage:
    """The union of some intervals, which says how much of any stretch they cover."""

    def __init__(self, intervals: Iterable[ProfiledKernel | ProfiledOperator | RuntimeCall]) -> None:
        self._starts: list[float] = []
        self._ends: list[float] = []
        self._before: list[float] = []  # the seconds covered before each start
        covered = 0.0
        for each in sorted(intervals, key=lambda interval: interval.start):
            if self._ends and each.start <= self._ends[-1]:
                if each.end > self._ends[-1]:
                    covered += each.end - self._ends[-1]
                    self._ends[-1] = each.end
            else:
                self._starts.append(each.start)
                self._ends.append(each.end)
                self._before.append(covered)
                covered += each.end - each.start

    def seconds(self, start: float, end: float) -> float:
        return max(0.0, self._until(end) - self._until(start))

    def _until(self, time: float) -> float:
        at = bisect_right(self._starts, time) - 1
        if at < 0:
            return 0.0
        return self._before[at] + min(time, self._ends[at]) - self._starts[at]


class Activity:
    """What ran when, over a whole trace. Each coverage includes the one before it."""

    def __init__(self, kernels: Sequence[ProfiledKernel], loads: Sequence[ProfiledOperator]) -> None:
        computing = [kernel for kernel in kernels if kernel.kind in COMPUTING]
        communicating = [kernel for kernel in kernels if kernel.kind in COMMUNICATING]
        loading = [*(kernel for kernel in kernels if kernel.kind == "upload"), *loads]
        self._computing = Coverage(computing)
        self._or_communicating = Coverage(computing + communicating) if communicating else self._computing
        self._or_loading = Coverage([*computing, *communicating, *loading]) if loading else self._or_communicating

    def breakdown(self, start: float, end: float) -> Breakdown:
        compute = self._computing.seconds(start, end)
        with_communication = max(compute, self._or_communicating.seconds(start, end))
        with_loading = max(with_communication, self._or_loading.seconds(start, end))
        return Breakdown(
            compute=compute,
            communication=with_communication - compute,
            loading=with_loading - with_communication,
            host=max(0.0, end - start - with_loading),
        )
