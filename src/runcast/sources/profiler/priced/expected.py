"""What the step model expects of a trace's operators on a device."""

from collections.abc import Sequence

import numpy as np

from runcast.hardware.cluster import Wiring, cluster_of
from runcast.hardware.device import Device
from runcast.runtimes.kernels import Kernel
from runcast.sources.profiler.priced.operators import MeasuredOperator
from runcast.step.costs.choosing import cost_model_for, is_only_for_local_engines
from runcast.step.costs.cost_model import Array, CostModel
from runcast.step.costs.datasheet.profiled import ProfiledFit, ProfiledModel, shipped_profiled_fit


def profiled_model(
    device: Device, wiring: Wiring | None = None, fit: ProfiledFit | None = None, clock_mhz: float | None = None
) -> CostModel:
    if device.calibration is not None or device.is_cpu or is_only_for_local_engines(device):
        return cost_model_for(device, wiring, clock_mhz)
    return ProfiledModel(cluster_of(device, wiring), fit or shipped_profiled_fit(), clock_mhz)


def seconds_of(groups: Sequence[Sequence[Kernel]], model: CostModel) -> Array:
    """Of each group of kernels. Raises RuncastError if the device lacks the arithmetic of one."""
    kernels = [kernel for group in groups for kernel in group]
    if not kernels:
        return np.zeros(len(groups))
    group_of = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    return np.bincount(group_of, model.price(kernels).seconds, len(groups)).astype(float)


def expected_seconds(operators: Sequence[MeasuredOperator], model: CostModel) -> dict[MeasuredOperator, float]:
    """Of one run, for each operator that has its shapes and a formula, and whose arithmetic the device has."""
    priced = [each for each in operators if each.kernels and can_price(each, model)]
    seconds = seconds_of([each.kernels for each in priced], model)
    seconds += queued_per_run(priced) * shipped_profiled_fit().queued_seconds(model.device)
    return dict(zip(priced, seconds.tolist(), strict=True))


def can_price(operator: MeasuredOperator, model: CostModel) -> bool:
    return all(model.device.supports(getattr(kernel, "dtype", "fp32")) for kernel in operator.kernels)


def queued_per_run(operators: Sequence[MeasuredOperator]) -> Array:
    return np.array([sum(each.queued) / len(each.runs) for each in operators])
