"""The allocator's numbers, from reserved memory and from the runs that ran out of it."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.optimize import least_squares

from runcast.runtimes.caching_allocator import RUNTIME_BYTES, Allocator
from runcast.runtimes.peak import total_bytes

from .training_runs import TrainingRun

_SHARES = np.arange(0.01, 0.3, 0.005)
_BELIEVED, _DOUBT = np.array([0.2, 1, 0.5]), 2  # each may well be several times more or less


def reserved_bytes(run: TrainingRun, allocator: Allocator) -> int:
    family = run.lowered.target.runtime.framework
    return allocator.reserved_bytes(run.memory, run.cache_causes, family, run.cluster.device.memory_bytes)


def judges_rightly(run: TrainingRun, allocator: Allocator) -> bool:
    return (allocator.needed_bytes(run.memory) > run.cluster.device.memory_bytes) == (run.row["oom"] == "1")


def _measured_bytes(run: TrainingRun) -> float:
    """nvidia-smi also counts the runtime."""
    shown = run.measured("nvidia_smi_gib")
    return shown * 2**30 - RUNTIME_BYTES if shown else (run.measured("peak_reserved_gib") or 0) * 2**30


def _cached(runs: Sequence[TrainingRun]) -> list[float]:
    sizes = Counter(run.table for run in runs)
    weights = np.array([min(1, 50 / sizes[run.table]) for run in runs])
    peaks, causes = np.array([total_bytes(run.memory) for run in runs]), np.array([run.cache_causes for run in runs])
    most = np.maximum(peaks, [run.cluster.device.memory_bytes - RUNTIME_BYTES for run in runs])
    measured = np.array([*map(_measured_bytes, runs)])

    def misfit(logarithms: np.ndarray) -> np.ndarray:
        errors = np.log(np.minimum(peaks + causes @ (_BELIEVED * np.exp(logarithms)), most) / measured) / 0.02
        return np.concatenate((np.sqrt(weights * 2 * (np.sqrt(1 + errors**2) - 1)), logarithms / _DOUBT))

    return (_BELIEVED * np.exp(least_squares(misfit, np.zeros(3)).x)).round(3).tolist()


def fit_allocator(runs: Sequence[TrainingRun]) -> Allocator:
    """The stranded share is the middle of those that misjudge the fewest runs."""
    wrong = np.array([sum(not judges_rightly(run, Allocator(share, {})) for run in runs) for share in _SHARES])
    groups = {"any": [run for run in runs if _measured_bytes(run)]}
    for run in groups["any"]:
        groups.setdefault(run.lowered.target.runtime.framework, []).append(run)
    share = round(float(np.median(_SHARES[wrong == wrong.min()])), 3)
    return Allocator(share, {name: _cached(alike) for name, alike in groups.items()})
