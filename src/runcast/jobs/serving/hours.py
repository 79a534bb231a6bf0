"""A replayed file, hour by hour."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from runcast.jobs.serving.drawn_requests import column
from runcast.jobs.serving.fleet import Served, latencies
from runcast.jobs.serving.request_files import Listed
from runcast.jobs.serving.traffic import Targets, Traffic

HOUR_SECONDS = 3600
MAX_HOURS = 24 * 62
_LEAST_SECONDS = 60  # of an hour that a file only touches, for its rate


@dataclass(frozen=True, kw_only=True)
class Hour:
    """The requests that arrived in it. An hour without any has no latencies."""

    start: str  # such as "2024-05-10 18:00" in UTC, or "3 h" after the first request
    requests: int
    requests_per_second: float
    ttft_p99_seconds: float | None = None
    tpot_p99_seconds: float | None = None
    e2el_p99_seconds: float | None = None
    goodput_share: float | None = None  # of the requests, within the limits
    prefix_hit_share: float | None = None


class HourOfFile(NamedTuple):
    start: str
    rows: slice
    seconds: float  # of it that the file covers


def has_hours(listed: Listed) -> bool:
    return listed.arrivals is not None and bool(1.5 <= listed.arrivals[-1] / HOUR_SECONDS <= MAX_HOURS)


def hours_of(listed: Listed) -> Iterator[HourOfFile]:
    """By the clock, if the file has one."""
    assert listed.arrivals is not None
    last = float(listed.arrivals[-1])
    edges = np.arange(-((listed.start or 0) % HOUR_SECONDS), last + HOUR_SECONDS + 1, HOUR_SECONDS)
    firsts = listed.arrivals.searchsorted(edges).tolist()
    for number, edge in enumerate(edges[edges <= last].tolist()):
        name = f"{number} h"
        if listed.start is not None:
            name = f"{datetime.fromtimestamp(round(listed.start + edge), UTC):%Y-%m-%d %H:%M}"
        seconds = max(min(edge + HOUR_SECONDS, last) - max(edge, 0), _LEAST_SECONDS)
        yield HourOfFile(name, slice(firsts[number], firsts[number + 1]), seconds)


def by_the_hour(traffic: Traffic, served: Served, targets: Targets) -> tuple[Hour, ...]:
    """Empty unless the load is a replayed file of two hours to two months."""
    if not (traffic.replays and has_hours(traffic.listed)):
        return ()
    times = latencies(served)
    met = targets.met_by(*times)
    prompt, cached = column(served.requests, "prompt"), column(served.requests, "cached_tokens")
    hours = []
    for start, rows, seconds in hours_of(traffic.listed):
        requests, figures = rows.stop - rows.start, {}
        for name, values in times._asdict().items():
            if len(own := values[rows][values[rows] > 0]) and (traffic.generates or name == "e2el"):
                figures[f"{name}_p99_seconds"] = float(np.percentile(own, 99))
        if requests and targets.any:
            figures["goodput_share"] = float(met[rows].mean())
        if requests and traffic.has_prefixes:
            figures["prefix_hit_share"] = float(cached[rows].sum() / prompt[rows].sum())
        hours.append(Hour(start=start, requests=requests, requests_per_second=requests / seconds, **figures))
    return tuple(hours)


def overloaded_hours_note(hours: Sequence[Hour], highest_rate: float) -> str | None:
    if not (over := [hour for hour in hours if hour.requests_per_second > highest_rate]):
        return None
    busiest = max(over, key=lambda hour: hour.requests_per_second)
    return (
        f"In {len(over):,} of {len(hours):,} hours the rate is above the {highest_rate:.3g} a second that holds, so "
        f"the queue grows. The busiest starts at {busiest.start}, with {busiest.requests_per_second:.3g}."
    )
