"""The candidates of a plan as points of cost against time."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from runcast.jobs.planning.candidate import Candidate
from runcast.jobs.planning.limits import Limits
from runcast.jobs.planning.result import Tradeoff, TradeoffPoint
from runcast.jobs.prediction.result import Prediction

_DAY_SECONDS = 86_400


class _Axes(NamedTuple):
    time_title: str
    work: str  # what the cost is of
    time_limit: float | None = None
    time_factor: float = 1.0  # on a candidate's seconds
    cost_factor: float = 1.0


def tradeoff_of(
    candidates: Sequence[Candidate[Any]], frontier: Sequence[Candidate[Any]], chosen: Candidate[Any], limits: Limits
) -> Tradeoff:
    """Costs are in money if the chosen candidate has a price, and otherwise in device-hours."""
    axes, price = _axes(chosen, limits), chosen.job.rental

    def point(candidate: Candidate[Any]) -> TradeoffPoint:
        cost = candidate.cost if chosen.has_price else candidate.device_hours
        return TradeoffPoint(
            device=candidate.job.device.name,
            description=candidate.description,
            time=candidate.seconds * axes.time_factor,
            cost=cost * axes.cost_factor,
            meets_limits=not candidate.misses,
        )

    running = [each for each in candidates if each.fits and math.isfinite(each.seconds)]
    return Tradeoff(
        time_title=axes.time_title,
        cost_title=f"Cost {axes.work}, {price.currency}" if price else f"Device-hours {axes.work}",
        points=tuple(point(each) for each in running if each.has_price or not chosen.has_price),
        frontier=tuple(map(point, frontier)),
        time_limit=axes.time_limit,
    )


def _axes(chosen: Candidate[Any], limits: Limits) -> _Axes:
    answer = chosen.answer
    if not isinstance(answer, Prediction):
        return _Axes("Mean latency, seconds", "per hour")
    per_million = f"per million {'tokens' if answer.tokens_per_second else 'samples'}"
    if chosen.job.trace.options.mode != "train":
        return _Axes("Latency, seconds", per_million, limits.max_latency_seconds)
    if not answer.job_hours:
        return _Axes(f"Seconds {per_million}", per_million)
    millions = answer.job_hours * 3600 / chosen.seconds
    deadline_days = limits.max_job_seconds and limits.max_job_seconds / _DAY_SECONDS
    return _Axes("Days", "of the job", deadline_days, time_factor=millions / _DAY_SECONDS, cost_factor=millions)
