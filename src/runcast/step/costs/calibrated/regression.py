"""Kernel times from measured ones: a cost per unit of each kind of work, then a correction from nearby shapes.

The costs are positive, so they extrapolate as hardware does, and each variant's start from those of the kind above
it, so a variant with few measurements cannot stray. The correction is a Gaussian process on the logarithm of what
the costs miss. A kernel that was itself measured gets its measurement.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve
from scipy.spatial.distance import cdist

from runcast.runtimes.kernels import Kernel
from runcast.step.costs.calibrated.features import Features, features_of

Floats = NDArray[np.float64]

MAX_NEIGHBOURS = 1500  # per family; the correction's cost is cubic in it
FAR = 10  # times the most work that was measured

# Priors, as standard deviations of natural logarithms.
_NOISE_SCALE = 0.15  # of a measurement about the costs
_OPEN_SCALE = 3.0  # of a cost about a blind first guess
_VARIANT_SCALE = 0.5  # of a variant's cost about its parent's
# These two gave the least error on single operators left out of the fit.
_SHAPE_SCALE = 2.5  # of the correction for each level of kinship, relative to its noise
_REACH = 16.0  # how many doublings of a size the correction carries over
_ITERATIONS = 30


def fit_costs(terms: Floats, seconds: Floats, *, known: Floats | float = 0.0, like: Floats | None = None) -> Floats:
    """Positive costs that, added to what is `known`, come near `seconds`, with little regard for outliers."""
    if like is None:
        # No cost can exceed the least time per unit that was seen. A term that never occurs costs nothing.
        most = (terms / seconds[:, None]).max(axis=0)
        prior, scale = np.log(np.where(most > 0, 0.3 / np.maximum(most, 1e-300), 1e-30)), _OPEN_SCALE
    else:
        prior, scale = np.log(like), _VARIANT_SCALE
    logs, pull = prior.copy(), (_NOISE_SCALE / scale) ** 2
    for _ in range(_ITERATIONS):  # Gauss-Newton on the logarithms of both costs and times
        parts = terms * np.exp(logs)
        fitted = known + parts.sum(axis=1)
        missed, shares = np.log(seconds / fitted), parts / fitted[:, None]
        weighted = shares.T / np.hypot(1, missed / _NOISE_SCALE)
        step = np.linalg.solve(weighted @ shares + pull * np.eye(len(logs)), weighted @ missed + pull * (prior - logs))
        logs += step / max(1, abs(step).max())
        if abs(step).max() < 0.01:
            break
    return np.exp(logs)


class _Family:
    def __init__(self, features: Sequence[Features], seconds: Floats) -> None:
        members: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
        for index, each in enumerate(features):
            for depth in range(1, len(each.path) + 1):
                members[each.path[:depth]].append(index)
        terms = np.array([each.terms for each in features], dtype=float)
        self._groups = {path: number for number, path in enumerate(members)}
        self._costs: dict[tuple[str, ...], Floats] = {}
        for path, rows in members.items():  # a parent always comes before its variants
            self._costs[path] = fit_costs(terms[rows], seconds[rows], like=self._costs.get(path[:-1]))
        kept = np.unique(np.linspace(0, len(features) - 1, MAX_NEIGHBOURS).round().astype(int))
        neighbours = [features[index] for index in kept]
        self._paths = self._path_numbers(neighbours)
        self._places = np.array([each.place for each in neighbours])
        missed = np.log(seconds[kept] / self.costed_seconds(neighbours))
        # A timing far off the costs is more likely a disturbance than a trait of its neighbours too.
        noise = np.diag(np.hypot(1, missed / _NOISE_SCALE))
        self._weights = cho_solve(cho_factor(self._covariance(neighbours) + noise), missed)

    def seconds(self, features: Sequence[Features]) -> Floats:
        return self.costed_seconds(features) * np.exp(self._covariance(features) @ self._weights)

    def costed_seconds(self, features: Sequence[Features]) -> Floats:
        return np.array([self._nearest_costs(each.path) @ each.terms for each in features])

    def _nearest_costs(self, path: tuple[str, ...]) -> Floats:
        return next(self._costs[path[:depth]] for depth in range(len(path), 0, -1) if path[:depth] in self._costs)

    def _path_numbers(self, features: Sequence[Features]) -> NDArray[np.int64]:
        depths = range(3, len(features[0].path) + 1)
        return np.array([[self._groups.get(each.path[:depth], -1) for depth in depths] for each in features])

    def _covariance(self, features: Sequence[Features]) -> Floats:
        paths = self._path_numbers(features)
        kinship = sum(paths[:, None, level] == self._paths[None, :, level] for level in range(paths.shape[1]))
        # Past the measured range, a shape keeps the correction of the edge.
        places = np.clip([each.place for each in features], self._places.min(axis=0), self._places.max(axis=0))
        return kinship * _SHAPE_SCALE**2 * np.exp(-cdist(places, self._places) / _REACH)


class KernelTimes:
    def __init__(self, measured: Mapping[Kernel, float]) -> None:
        self.measured = measured
        self.features = [features_of(kernel) for kernel in measured]
        self._seconds = np.array(list(measured.values()))
        self._rows: defaultdict[str, list[int]] = defaultdict(list)  # by family
        for index, each in enumerate(self.features):
            self._rows[each.path[0]].append(index)
        self._families: dict[str, _Family | None] = {}
        self._roofline = fit_costs(_roofline_terms(self.features), self._seconds)

    def seconds(self, kernels: Sequence[Kernel]) -> Floats:
        seconds = np.array([self.measured.get(kernel, np.nan) for kernel in kernels])
        unmeasured = np.flatnonzero(np.isnan(seconds)).tolist()
        seconds[unmeasured] = self.modelled_seconds([kernels[index] for index in unmeasured])
        return seconds

    def modelled_seconds(self, kernels: Sequence[Kernel], *, corrected: bool = True) -> Floats:
        """A family with no measurement is priced from its arithmetic and its bytes alone."""
        features = [features_of(kernel) for kernel in kernels]
        names = np.array([each.path[0] for each in features])
        seconds = self._roofline_seconds(features)
        for name in set(names):
            if (family := self._family(name)) is not None:
                rows = np.flatnonzero(names == name)
                for chunk in np.array_split(rows, len(rows) // MAX_NEIGHBOURS + 1):
                    seconds[chunk] = (family.seconds if corrected else family.costed_seconds)(
                        [features[index] for index in chunk]
                    )
                seconds[rows] = np.minimum(seconds[rows], self._ceiling(name, [features[index] for index in rows]))
        return seconds

    def _roofline_seconds(self, features: Sequence[Features]) -> Floats:
        return np.maximum(_roofline_terms(features) @ self._roofline, 1e-9)

    def _ceiling(self, name: str, features: Sequence[Features]) -> Floats:
        """Tiny kernels show only the cost of a call, so a family of them cannot price a far larger one.

        That one is taken to fall no further behind the device's roofline than any of them did.
        """
        rows = self._rows[name]
        timed = [self.features[row] for row in rows]
        lag = (self._seconds[rows] / self._roofline_seconds(timed)).max()
        largest = max(each.flops + each.moved_bytes for each in timed)
        far = [each.flops + each.moved_bytes > FAR * largest for each in features]
        return np.where(far, lag * self._roofline_seconds(features), np.inf)

    def _family(self, name: str) -> _Family | None:
        if name not in self._families:
            rows = self._rows[name]
            self._families[name] = _Family([self.features[row] for row in rows], self._seconds[rows]) if rows else None
        return self._families[name]


def _roofline_terms(features: Sequence[Features]) -> Floats:
    return np.array([(1, each.flops, each.moved_bytes) for each in features], dtype=float).reshape(-1, 3)
