"""The fit of PyTorch's caching allocator, on reserved memory and on the runs that ran out of it."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from runcast.fit.least_squares import Belief, solve_numbers
from runcast.runtimes.caching_allocator import RUNTIME_BYTES, Allocator
from runcast.runtimes.peak import Memory, total_bytes
from runcast.step.costs.cost_model import Array

# The factors on `cache_causes`, in their order. Each may well be several times more or less.
_CACHED = {
    "transient_bytes": Belief(0.2, least=0.001, most=20, spread=2),
    "largest_transient_bytes": Belief(1, least=0.001, most=20, spread=2),
    "fixed_bytes": Belief(0.5, least=0.001, most=20, spread=2),
}
_NOISE = 0.02
_WORTH_OF_A_TABLE = 20  # in independent measurements, at most
_STRANDED_SHARES = np.arange(0.01, 0.3, 0.005)


class MemoryRun(NamedTuple):
    """A training run's predicted tensors, and what was seen of its memory."""

    table: str
    memory: Memory
    cache_causes: Array
    capacity_bytes: int
    reserved_bytes: float | None
    out_of_memory: bool

    def is_judged_rightly(self, allocator: Allocator) -> bool:
        return (allocator.needed_bytes(self.memory) > self.capacity_bytes) == self.out_of_memory


def fit_allocator(runs: Sequence[MemoryRun]) -> Allocator:
    return Allocator(_stranded_share(runs), _cached([run for run in runs if run.reserved_bytes]))


def _stranded_share(runs: Sequence[MemoryRun]) -> float:
    """The middle of the shares that misjudge the fewest runs. A run says whether it fitted, and not by how much."""
    right = np.array([sum(run.is_judged_rightly(Allocator(share, [])) for run in runs) for share in _STRANDED_SHARES])
    return round(float(np.median(_STRANDED_SHARES[right == right.max()])), 3)


def _cached(runs: Sequence[MemoryRun]) -> list[float]:
    if not runs:
        return [belief.value for belief in _CACHED.values()]
    peaks = np.array([total_bytes(run.memory) for run in runs])
    causes = np.array([run.cache_causes for run in runs])
    most = np.maximum(peaks, [run.capacity_bytes - RUNTIME_BYTES for run in runs])
    measured = np.array([run.reserved_bytes for run in runs])

    def errors(factors: dict[str, float]) -> Array:
        reserved = np.minimum(peaks + causes @ list(factors.values()), most)
        return np.asarray(np.log(reserved / measured) / _NOISE)

    sizes = Counter(run.table for run in runs)
    weights = np.array([min(1, _WORTH_OF_A_TABLE / sizes[run.table]) for run in runs])
    return [round(factor, 3) for factor in solve_numbers(_CACHED, errors, weights).values()]
