"""How much of a step's kernel time is spent multiplying, which decides how hot the chip runs."""

import numpy as np

from runcast.runtimes.kernels import Kernel, MemoryBoundKernel, Transfer
from runcast.runtimes.lower import Lowered
from runcast.step.costs.cost_model import Array


def multiplies(kernel: Kernel) -> bool:
    return not isinstance(kernel, MemoryBoundKernel | Transfer)


def matrix_share_of(lowered: Lowered, kernel_seconds: Array) -> float:
    """`kernel_seconds` are those of the lowering's kernels. Collectives are left out."""
    counts = sum(np.bincount(each.kernel, minlength=len(kernel_seconds)) * each.repeats for each in lowered.schedules)
    seconds = np.where([isinstance(each, Transfer) for each in lowered.kernels], 0, kernel_seconds * counts)
    return float(seconds[[*map(multiplies, lowered.kernels)]].sum() / seconds.sum()) if seconds.any() else 0.0
