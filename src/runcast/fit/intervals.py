"""The rule for every 80% interval: from the errors of measurements that were left out of a fit."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from runcast.base.quantiles import weighted_quantile
from runcast.step.costs.cost_model import Array

COVERAGE = 0.8

_MOST_SPANNED = 0.9  # the errors beyond are a few outliers, which would decide the whole width
_FULL_SOURCE_ROWS = 20
_FULL_KIND_ROWS = 100
_LEAST_MARGIN = 1.04  # two runs of one workload differ by this much


class LeftOutError(NamedTuple):
    ratio: float  # measured over predicted
    source: Hashable  # such as one GPU in one table
    group: Hashable  # what was left out of the fit together, such as a model
    kind: str = ""  # of prediction


class Interval(NamedTuple):
    """Factors on a prediction."""

    low: float
    high: float

    def holds(self, ratio: float) -> bool:
        return self.low <= ratio <= self.high

    def rounded(self) -> list[float]:
        """As fitted files store it."""
        return [round(self.low, 3), round(self.high, 3)]


def interval(errors: Sequence[LeftOutError], kind: str | None = None, *, symmetric: bool = False) -> Interval:
    """The factors that hold about 80% of new measurements of one kind, or of any.

    A kind with few rows borrows the rest of its weight from all the errors. `symmetric` counts each error both ways.
    """
    ratios, weights = np.array([each.ratio for each in errors]), _weights(errors)
    if own := [position for position, each in enumerate(errors) if each.kind == kind]:
        own_share = min(1, len(own) / _FULL_KIND_ROWS)
        weights *= 1 - own_share
        weights[own] += own_share * _weights([errors[position] for position in own])
    if symmetric:
        ratios, weights = np.concatenate((ratios, 1 / ratios)), np.concatenate((weights, weights))
    # The rows of a group err together. As in conformal prediction, a new group ranks among n known ones and itself.
    groups = len({each.group for each in errors})
    tail = (1 - min(COVERAGE * (groups + 1) / groups, _MOST_SPANNED)) / 2
    low, high = (weighted_quantile(ratios, weights, share) for share in (tail, 1 - tail))
    return Interval(min(low, 1 / _LEAST_MARGIN), max(high, _LEAST_MARGIN))


def _weights(errors: Sequence[LeftOutError]) -> Array:
    """Each source counts alike, unless it has only a few rows, so that no large table decides."""
    sizes = Counter(each.source for each in errors)
    weights = np.array([1 / max(sizes[each.source], _FULL_SOURCE_ROWS) for each in errors])
    return np.asarray(weights / weights.sum())
