"""Raw timings and the statistics that are reported of them."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

CONFIDENCE = 0.95


def median_interval(values: Sequence[float], confidence: float = CONFIDENCE) -> tuple[float, float]:
    """A confidence interval for the median, from order statistics, so it assumes no distribution.

    Five values or fewer cannot give 95%: the interval is then their whole range.
    """
    from scipy.special import bdtr

    ordered = sorted(values)
    # The number of values under the true median is binomial. Drop from each end while its tail stays small enough.
    dropped = int((bdtr(range(1, len(ordered) // 2), len(ordered), 0.5) <= (1 - confidence) / 2).sum())
    return ordered[dropped], ordered[-1 - dropped]


@dataclass(frozen=True, slots=True)
class Samples:
    """Seconds per call, in the order taken. A sample of a short call is the mean of `calls_per_sample` calls."""

    seconds: tuple[float, ...]
    calls_per_sample: int = 1

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.seconds)

    @property
    def interval_seconds(self) -> tuple[float, float]:
        """The 95% confidence interval of the median."""
        return median_interval(self.seconds)

    @property
    def uncertainty(self) -> float:
        """Half the interval's width, as a share of the median."""
        low, high = self.interval_seconds
        return self._share((high - low) / 2)

    @property
    def spread(self) -> float:
        """The interquartile range as a share of the median. Unlike `uncertainty`, more samples do not shrink it."""
        if len(self.seconds) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.seconds, n=4, method="inclusive")
        return self._share(high - low)

    def _share(self, seconds: float) -> float:
        return seconds / self.median_seconds if self.median_seconds > 0 else 0.0
