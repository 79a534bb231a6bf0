"""The busiest minutes of each hour of a timed file."""

from typing import NamedTuple

import numpy as np

from runcast.base.errors import RuncastError
from runcast.jobs.serving.hours import HOUR_SECONDS, MAX_HOURS, HourOfFile, has_hours, hours_of
from runcast.jobs.serving.traffic import Traffic
from runcast.step.costs.cost_model import Array

_STRETCH_SECONDS = 300
_LEAST_REQUESTS = 300  # with fewer, one long request would decide the 99th percentile
_LONGER_WITH_PREFIXES = 3  # since a stretch starts with empty caches
# The tokens of a prompt that take about as long as one of an answer. This only picks the stretch that is simulated.
_ANSWER_TOKEN_WORK = 4


class Stretch(NamedTuple):
    rows: slice
    seconds: float
    work_per_second: float

    @property
    def rate(self) -> float:
        return (self.rows.stop - self.rows.start) / self.seconds


def busiest_stretches(traffic: Traffic) -> list[tuple[HourOfFile, Stretch | None]]:
    """Each hour with its own, if it has requests. A file that is too short for hours counts as one."""
    listed = traffic.listed
    if listed.arrivals is None or not (span := float(listed.arrivals[-1])):
        cause = "have no arrival times" if listed.arrivals is None else "all arrive at one moment"
        raise RuncastError(f"the requests {cause}, so they say nothing of a rate. Give a rate too.")
    if span > MAX_HOURS * HOUR_SECONDS:
        raise RuncastError(
            f"the requests span {span / 86400:,.0f} days, over the limit of {MAX_HOURS // 24} for a plan by the hour. "
            "Check the unit of their times, or give a rate."
        )
    hours = list(hours_of(listed)) if has_hours(listed) else [HourOfFile("0 h", slice(0, len(listed)), span)]
    work = np.append(0.0, np.cumsum(listed.prompts + _ANSWER_TOKEN_WORK * listed.outputs))
    seconds = _STRETCH_SECONDS * (_LONGER_WITH_PREFIXES if traffic.has_prefixes else 1)
    return [(hour, _busiest(hour, listed.arrivals, work, min(seconds, hour.seconds))) for hour in hours]


def _busiest(hour: HourOfFile, arrivals: Array, work_before: Array, seconds: float) -> Stretch | None:
    if hour.rows.start == hour.rows.stop:
        return None
    firsts = np.arange(hour.rows.start, hour.rows.stop)
    ends = hour.rows.start + arrivals[hour.rows].searchsorted(arrivals[hour.rows] + seconds)
    if seconds == hour.seconds:  # the last request ends the file, so it is inside
        ends[:] = hour.rows.stop
    work = work_before[ends] - work_before[firsts]
    at = work.argmax()
    if ends[at] - firsts[at] < _LEAST_REQUESTS and seconds < hour.seconds:
        return _busiest(hour, arrivals, work_before, min(2 * seconds, hour.seconds))
    return Stretch(slice(int(firsts[at]), int(ends[at])), seconds, float(work[at]) / seconds)
