"""Divides a stretch of time among computing, communication, loading and the host."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import pairwise

from runcast.sources.profiler.recorded import Breakdown, ProfiledKernel, ProfiledOperator, RuntimeCall

COMMUNICATING = ("collective", "bucket_copy", "peer_copy")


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
    """What ran when, over a whole trace."""

    def __init__(self, kernels: Sequence[ProfiledKernel], loads: Sequence[ProfiledOperator]) -> None:
        # Each coverage includes those before it, so a moment counts under the first kind of work that fills it.
        self._coverages: list[Coverage] = []
        ranges: list[ProfiledKernel | ProfiledOperator] = []
        for kinds in (("compute",), COMMUNICATING, ("copy", "fill"), ("upload",)):
            count = len(ranges)
            ranges += (kernel for kernel in kernels if kernel.kind in kinds)
            if "upload" in kinds:
                ranges += loads
            is_new = len(ranges) > count or not self._coverages
            self._coverages.append(Coverage(ranges) if is_new else self._coverages[-1])

    def breakdown(self, start: float, end: float) -> Breakdown:
        totals = [0.0, *(coverage.seconds(start, end) for coverage in self._coverages), end - start]
        kernels, communication, copies, loading, host = (max(0.0, more - less) for less, more in pairwise(totals))
        return Breakdown(compute=kernels + copies, communication=communication, loading=loading, host=host)
