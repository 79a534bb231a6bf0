"""How long each measured kernel would take on another GPU."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from runcast.hardware.device import Device
from runcast.sources.profiler.priced.expected import seconds_of
from runcast.sources.profiler.priced.operators import MeasuredOperator
from runcast.sources.profiler.priced.stand_ins import ARITHMETIC_FAMILIES, stand_ins
from runcast.step.costs.cost_model import Array, CostModel
from runcast.step.costs.datasheet.profiled import ProfiledFit

_SHORTEST_SECONDS = 1e-7  # old traces round to microseconds, so a kernel may have no duration at all
# What they cost depends on the values in their tensors, which the model does not see and the measurement does.
BY_VALUES = ("index", "sort")
_LEAST_WORKING_SHARE = 0.3
_MOST_PECULIAR = float(np.log(1.5))


def moved_factors(
    operators: Sequence[MeasuredOperator], source: CostModel, target: CostModel, fit: ProfiledFit
) -> Iterator[Array]:
    """For each operator, the factor on the time of each of its runs."""
    kernels = [each.kernels for each in operators]
    here, there = seconds_of(kernels, source), seconds_of(kernels, target)

    @cache
    def ladder(family: str, dtype: str) -> tuple[Array, Array]:
        rungs = [(kernel,) for kernel in stand_ins(family, dtype)]
        own = seconds_of(rungs, source)
        return np.log(np.maximum.accumulate(own)), np.log(seconds_of(rungs, target) / own)

    for operator, expected, moved in zip(operators, here, there, strict=True):
        measured, working = run_seconds(operator), working_seconds(operator, source.device, fit)
        if operator.kernels:
            distance = float(np.log(working.mean() / expected))
            carried = working * moved / expected * np.exp(-_lost(distance, operator, source.device, target.device, fit))
        else:
            rungs = ladder(operator.family, _stand_in_dtype(operator, source.device))
            carried = working * np.exp(np.interp(np.log(working), *rungs))
        if source.device.vendor == target.device.vendor:
            queueing = measured - working
        else:
            queueing = np.minimum(operator.queued, 1) * fit.queued_seconds(target.device)
        yield (carried + queueing) / measured


def run_seconds(operator: MeasuredOperator) -> Array:
    return np.maximum([sum(kernel.seconds for kernel in run) for run in operator.runs], _SHORTEST_SECONDS)


def working_seconds(operator: MeasuredOperator, device: Device, fit: ProfiledFit) -> Array:
    """Of each run, without the wait in the queue that its time may include."""
    measured = run_seconds(operator)
    return np.maximum(
        measured - np.array(operator.queued) * fit.queued_seconds(device), _LEAST_WORKING_SHARE * measured
    )


def authorship(operator: MeasuredOperator) -> str:
    """Whether each vendor's library has its own kernels for it, or PyTorch has one for all."""
    return "library" if operator.family in ARITHMETIC_FAMILIES else "own"


def may_be_lost(distance: float, kind: str) -> float:
    """The part of an operator's logarithmic distance from the model that may be peculiar to one GPU.

    A library may pick a kernel that is many times too slow. Where one of PyTorch's own is far off, the model is.
    """
    return distance if kind == "library" else min(max(distance, -_MOST_PECULIAR), _MOST_PECULIAR)


def _lost(distance: float, operator: MeasuredOperator, source: Device, target: Device, fit: ProfiledFit) -> float:
    """A kernel that is slower than the model says is so on a like GPU too. Another vendor's kernel need not be."""
    if source.architecture == target.architecture or operator.family in BY_VALUES:
        return 0.0
    kind = authorship(operator)
    across_vendors = (1 - fit.kept_shares[kind]) * may_be_lost(distance, kind)
    return across_vendors if source.vendor != target.vendor else across_vendors / 2


def _stand_in_dtype(operator: MeasuredOperator, source: Device) -> str:
    if operator.family not in ARITHMETIC_FAMILIES:
        return "fp32" if operator.dtype == "fp32" else "fp16"
    if operator.family == "convolution" and operator.dtype == "fp32" and not _chose_fp32(source):
        return "tf32"  # cuDNN would use it on a GPU that has it
    if "attention" in operator.family and operator.dtype not in ("bf16", "fp16"):
        return "fp16" if source.supports("fp16") else "fp32"  # the name's fp32 is that of its sums
    known = operator.dtype in ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8") and source.supports(operator.dtype)
    return operator.dtype if known else "fp16" if source.supports("fp16") else "fp32"


def _chose_fp32(source: Device) -> bool:
    """Whether a convolution in fp32 on this GPU shows that TF32 was forbidden."""
    return source.vendor == "nvidia" and "tf32" in source.flops_per_second
