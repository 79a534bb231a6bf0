"""What a page draws round a simulation: the same servers at other loads, and one replica over time."""

from typing import NamedTuple

import numpy as np

from runcast.jobs.serving.drawn_requests import column
from runcast.jobs.serving.fleet import STABLE_SHARE, run_brief, run_steady
from runcast.jobs.serving.saturation import saturation_rate
from runcast.jobs.serving.simulation import Simulation, run_of, summarise
from runcast.jobs.serving.traffic import Targets

_SHARES = (0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 1.0)  # of the highest rate that holds
_CURVE_REQUESTS = 1000
_MOST_MOMENTS = 400


class History(NamedTuple):
    """Each stretch of time has its highest values, so that peaks survive."""

    seconds: list[float]
    waiting: list[float]
    running: list[float]
    cache_percent: list[float]


def load_curve(simulation: Simulation) -> list[Simulation]:
    """Requests of the same lengths, at rates up to the highest that holds."""
    replica, traffic, _ = run_of(simulation)
    highest = simulation.max_requests_per_second or STABLE_SHARE * saturation_rate(replica, traffic)
    runs = (run_steady(replica, traffic, share * highest, _CURVE_REQUESTS) for share in _SHARES)
    return [summarise(replica, traffic, served, Targets(), None) for served in runs]


def history(simulation: Simulation) -> History:
    replica, traffic, served = run_of(simulation)
    served = served or run_brief(replica, traffic, traffic.offered_rate or 0)
    scheduler = next(each for each in served.schedulers if each.steps.count)
    steps = scheduler.steps.columns
    if served.rate:  # a steady load does not run out
        steps = steps[: max(steps["start"].searchsorted(column(served.sent, "arrival")[-1], "right"), 1)]
    cache_percent = steps["used_bytes"] * 100 / scheduler.cache.capacity_bytes
    values = np.column_stack((steps["end"], steps["waiting"], steps["running"], cache_percent))
    _, starts = np.unique(np.floor(values[:, 0] / values[-1, 0] * _MOST_MOMENTS), return_index=True)
    return History(*np.maximum.reduceat(values, starts).T.tolist())
