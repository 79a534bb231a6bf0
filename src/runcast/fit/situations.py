"""Which left-out errors set the interval of each situation in which the datasheet model predicts."""

import math
from collections.abc import Mapping, Sequence

from runcast.fit.intervals import Interval, LeftOutError, interval
from runcast.step.costs.datasheet.evidence import NEW_GPU, PARALLEL_TRAINING, SCALED

_NEW_GPU_MARGIN = 1.01  # a new GPU's interval is wider than a measured one's
_LEAST_RUNS, _LEAST_MODELS = 20, 2  # with fewer, a framework counts as one that was not measured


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


def training_intervals(
    new_models: Sequence[LeftOutError], new_frameworks: Sequence[LeftOutError], of_models: Mapping[str, Sequence[float]]
) -> dict[str, Interval]:
    """For training at scale, from the errors with a model left out, and with a framework left out.

    A framework with enough runs has an interval of its own. Any other gets that of frameworks which the fit had not
    seen. `of_models` are the stored `model_intervals`.
    """
    intervals = {PARALLEL_TRAINING: interval(new_frameworks)}
    for situation in sorted({each.kind for each in new_models}):
        own = [each for each in new_models if each.kind == situation]
        if len(own) >= _LEAST_RUNS and len({each.group for each in own}) >= _LEAST_MODELS:
            intervals[situation] = interval(new_models, situation)
    # On a GPU that ran no whole model, the error of its kernels comes on top.
    kernels = Interval(*of_models.get("eager" + NEW_GPU, (1, 1)))
    return intervals | {name + NEW_GPU: _combined(each, kernels) for name, each in intervals.items()}


def _combined(one: Interval, other: Interval) -> Interval:
    """Of two independent errors."""
    below, above = (math.hypot(math.log(first), math.log(second)) for first, second in zip(one, other, strict=True))
    return Interval(math.exp(-below), math.exp(above))
