"""Weighted quantiles, which NumPy has only from its release 2."""

import numpy as np
from numpy.typing import ArrayLike


def weighted_quantile(values: ArrayLike, weights: ArrayLike, share: float) -> float:
    """The least value that has at least this share of the weight at or below it."""
    order = np.argsort(values)
    reached = np.cumsum(np.asarray(weights, dtype=float)[order])
    position = np.searchsorted(reached / reached[-1], share)
    return float(np.asarray(values)[order][position])
