"""80% intervals from the errors of rows left out of the fit."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from .cases import DEFAULT_NORMS
from .outcomes import OPERATORS_ONLY, Outcome

# Rows of one GPU err together, and there are few GPUs. The middle 80% of known errors held only 60 to 70% of new ones.
_QUANTILES = (0.05, 0.95)
_LEAST_ROWS = 100  # fewer come from a handful of GPUs and models, so the errors of all kinds stand in for them
_FULL_VOTE_ROWS = 20
# No interval is narrower than two runs of one workload differ, and a new GPU's is wider than a measured one's.
_LEAST_MARGIN = 1.04
_NEW_GPU_MARGIN = 1.01
_NEW = ", new GPU"


def _quantiles(outcomes: Sequence[Outcome]) -> list[float]:
    """Each GPU of each table counts alike, unless it has only a few rows, so that no one table decides."""
    sizes = Counter((each.case.table, each.case.device) for each in outcomes)
    weights = [1 / max(sizes[each.case.table, each.case.device], _FULL_VOTE_ROWS) for each in outcomes]
    ratios = [each.case.seconds / each.seconds for each in outcomes]
    low, high = np.quantile(ratios, _QUANTILES, weights=weights, method="inverted_cdf")
    return [min(low, 1 / _LEAST_MARGIN), max(high, _LEAST_MARGIN)]


def intervals_from(outcomes: Sequence[Outcome]) -> dict[str, list[float]]:
    usable = [each for each in outcomes if each.method != OPERATORS_ONLY and not each.case.anomalous]
    usable = [each for each in usable if each.case.table != DEFAULT_NORMS]
    intervals = {}
    for situation in sorted({each.situation for each in outcomes}):
        own = [each for each in usable if each.situation == situation]
        kindred = [each for each in usable if each.situation.endswith(_NEW) == situation.endswith(_NEW)]
        low, high = _quantiles(own if len(own) >= _LEAST_ROWS else kindred or usable)
        if situation == "scaled":  # scaling the other way round gives the reciprocal error
            low, high = min(low, 1 / high), max(high, 1 / low)
        if situation.endswith(_NEW) and (measured := intervals.get(situation.removesuffix(_NEW))):
            low, high = min(low, measured[0] / _NEW_GPU_MARGIN), max(high, measured[1] * _NEW_GPU_MARGIN)
        intervals[situation] = [round(float(low), 3), round(float(high), 3)]
    return intervals


def inside_interval(outcomes: Sequence[Outcome]) -> dict[Outcome, bool]:
    """Each row is judged by an interval set without its own fold or architecture."""
    inside = {}
    for left_out in {each.left_out for each in outcomes}:
        intervals = intervals_from([each for each in outcomes if each.left_out != left_out])
        for each in outcomes:
            if each.left_out == left_out and each.situation in intervals:
                low, high = intervals[each.situation]
                inside[each] = low <= each.case.seconds / each.seconds <= high
    return inside
