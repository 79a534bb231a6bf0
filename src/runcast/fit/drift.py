"""Take the drift of a machine's speed out of its timings, using the readings that were taken beside them.

How much a busy neighbour slows a kernel depends on the kernel, so that is fitted for each family. On a steady machine
the readings do not vary, and nothing changes.
"""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from runcast.measure.recordings import Measurement
from runcast.runtimes.kernels import Kernel
from runcast.step.costs.calibrated.features import features_of
from runcast.step.costs.calibrated.regression import Floats, KernelTimes
from runcast.step.costs.calibrated.stored import SpeedDrift

HOST = "host"  # the class of short calls, and of the time between calls

_SHORT_SECONDS = 1e-4
_LEAST_FLOPS_PER_BYTE = 4
_TRUSTED_SECONDS = 3.0  # a recording this long says as much about the speed to come as all that came before it
_DRAG = 0.3  # towards the parent's sensitivity: the evidence of about ten rows on a noisy machine
_MOST_CHANGE = 2.0


def class_of(kernel: Kernel, seconds: float) -> str:
    if seconds < _SHORT_SECONDS:
        return HOST
    features = features_of(kernel)
    waits_for_memory = features.flops < _LEAST_FLOPS_PER_BYTE * features.moved_bytes
    return f"{features.path[0]} from memory" if waits_for_memory else features.path[0]


def slowdown(drift: SpeedDrift, reading: Sequence[float], name: str) -> float:
    """How many times its average a kernel of this class takes while the references take `reading`."""
    if not reading:
        return 1.0
    sensitivity = drift.sensitivities.get(name, drift.sensitivities.get("", (0.0, 0.0)))
    factor = 1 + np.dot(sensitivity, np.divide(reading, drift.mean_seconds) - 1)
    return float(np.clip(factor, 1 / _MOST_CHANGE, _MOST_CHANGE))


def _mean_reading(rows: Sequence[Measurement]) -> tuple[Floats, float]:
    """The average over the run rather than over rows, and the seconds that it rests on."""
    readings = np.array([each.pace_seconds for each in rows if each.pace_seconds])
    lasted = [min(sum(each.samples_seconds), 1.0) for each in rows if each.pace_seconds]
    return np.average(np.minimum(readings, 3 * np.median(readings, axis=0)), axis=0, weights=lasted), sum(lasted)


def updated_reading(drift: SpeedDrift, rows: Sequence[Measurement]) -> tuple[float, float]:
    """The reading to expect after a new recording. Speed drifts over minutes, so the newer counts for more."""
    if not any(each.pace_seconds for each in rows):
        return drift.mean_seconds
    mean, seconds = _mean_reading(rows)
    arithmetic, interpreted = np.average([drift.mean_seconds, mean], axis=0, weights=[_TRUSTED_SECONDS, seconds])
    return float(arithmetic), float(interpreted)


def without_drift(row: Measurement, measured: Mapping[Kernel, float], drift: SpeedDrift) -> Measurement:
    """What the row's kernels do not account for is the host's time."""
    parts = [
        (class_of(kernel, measured[kernel]), measured[kernel] * count)
        for kernel, count in row.kernels
        if kernel in measured
    ]
    parts.append((HOST, max(0.0, row.seconds - sum(seconds for _, seconds in parts))))
    factors = [slowdown(drift, row.pace_seconds, name) for name, _ in parts]
    return replace(row, samples_seconds=(row.seconds / statistics.fmean(factors, [seconds for _, seconds in parts]),))


def fit_drift(rows: Sequence[Measurement], measured: Mapping[Kernel, float]) -> SpeedDrift | None:
    """Compares each row's readings with how far it lies from a fit that knows nothing of drift."""
    if not (rows := [each for each in rows if each.pace_seconds]):
        return None
    costed = dict(zip(measured, KernelTimes(measured).modelled_seconds(list(measured), corrected=False), strict=True))
    expected = np.array([sum(costed[kernel] * count for kernel, count in each.kernels) for each in rows])
    mean = _mean_reading(rows)[0]
    slower = np.clip(np.array([each.pace_seconds for each in rows]) / mean - 1, -0.6, 1)
    longer = np.clip(np.array([each.seconds for each in rows]) / expected - 1, -0.6, 1)
    members: defaultdict[str, list[int]] = defaultdict(list)
    for index, each in enumerate(rows):
        heaviest = max((kernel for kernel, _ in each.kernels), key=costed.__getitem__)
        members[class_of(heaviest, costed[heaviest])].append(index)
    overall = _sensitivity(slower, longer, np.zeros(2))
    by_class = {name: _sensitivity(slower[own], longer[own], overall) for name, own in members.items()}
    sensitivities = {name: tuple(values.round(3)) for name, values in {"": overall, **by_class}.items()}
    return SpeedDrift(mean_seconds=tuple(mean), sensitivities=sensitivities)


def _sensitivity(slower: Floats, longer: Floats, parent: Floats) -> Floats:
    slower = slower - slower.mean(axis=0)
    return parent + np.linalg.solve(slower.T @ slower + _DRAG * np.eye(2), slower.T @ (longer - slower @ parent))
