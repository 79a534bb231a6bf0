"""Which left-out errors set the interval of each situation in which the datasheet model predicts."""

import math
from collections.abc import Mapping, Sequence

from runcast.fit.intervals import Interval, LeftOutError, interval
from runcast.step.costs.datasheet.evidence import HOST_BOUND_TRAINING, NEW_GPU, SCALED, TRAINING_SITUATIONS, UNFAMILIAR

_NEW_GPU_MARGIN = 1.01  # a new GPU's interval is wider than a measured one's


def model_intervals(errors: Sequence[LeftOutError]) -> dict[str, Interval]:
    """For one pass of a whole model. Each error's kind is its situation. New GPUs borrow only from new GPUs."""
    on_measured = [each for each in errors if not each.kind.endswith(NEW_GPU)]
    on_new = [each for each in errors if each.kind.endswith(NEW_GPU)]
    intervals = {}
    for situation in sorted({each.kind for each in errors}):
        if not situation.endswith(NEW_GPU):
            # Scaling the other way round gives the reciprocal error.
            intervals[situation] = interval(on_measured, situation, symmetric=situation == SCALED)
            continue
        low, high = interval(on_new, situation)
        if measured := intervals.get(situation.removesuffix(NEW_GPU)):
            low, high = min(low, measured.low / _NEW_GPU_MARGIN), max(high, measured.high * _NEW_GPU_MARGIN)
        intervals[situation] = Interval(low, high)
    return intervals


def training_intervals(errors: Sequence[LeftOutError], of_models: Mapping[str, Sequence[float]]) -> dict[str, Interval]:
    """From errors with their whole origin left out, whose kinds are situations. Each interval holds the one before it.

    A loop whose ways are not known is no surer than a bare one on one GPU, whose intervals are among `of_models`.
    """
    intervals, surer = {}, Interval(1, 1)
    for situation in TRAINING_SITUATIONS:
        intervals[situation] = surer = _spanning(surer, interval(errors, situation))
    # On a GPU without training runs, the error of its kernels comes on top.
    kernels = Interval(*of_models.get("eager" + NEW_GPU, (1, 1)))
    intervals |= {name + NEW_GPU: _combined(each, kernels) for name, each in intervals.items()}
    for name, known in list(intervals.items()):
        bare = ["train", "host-bound"] if name.startswith(HOST_BOUND_TRAINING) else ["train"]
        suffix = NEW_GPU if name.endswith(NEW_GPU) else ""
        intervals[UNFAMILIAR + name] = _spanning(known, *(of_models.get(each + suffix, known) for each in bare))
    return intervals


def _spanning(*intervals: Sequence[float]) -> Interval:
    return Interval(min(low for low, _ in intervals), max(high for _, high in intervals))


def _combined(one: Interval, other: Interval) -> Interval:
    """Of two independent errors."""
    below, above = (math.hypot(math.log(first), math.log(second)) for first, second in zip(one, other, strict=True))
    return Interval(math.exp(-below), math.exp(above))
