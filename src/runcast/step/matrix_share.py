"""How much of a step's kernel time is spent multiplying at full power, which decides how hot the chip runs."""

import numpy as np

from runcast.runtimes.kernels import Convolution, Experts, Kernel, Matmul, MemoryBoundKernel, Transfer
from runcast.runtimes.lower import Lowered
from runcast.step.costs.cost_model import Array

# Attention keeps the matrix cores busy for about half of its time. Products in fp8 draw less than those in 16 bits.
_ATTENTION_LOAD, _FP8_LOAD = 0.5, 0.8


def multiplies(kernel: Kernel) -> bool:
    return not isinstance(kernel, MemoryBoundKernel | Transfer)


def matrix_load(kernel: Kernel) -> float:
    """The share of its time that counts as that of a product in 16 bits."""
    if isinstance(kernel, Matmul | Convolution | Experts):
        return _FP8_LOAD if kernel.dtype == "fp8" else 1.0
    return _ATTENTION_LOAD if multiplies(kernel) else 0.0


def matrix_share_of(lowered: Lowered, kernel_seconds: Array) -> float:
    """`kernel_seconds` are those of the lowering's kernels. Collectives are left out."""
    counts = sum(np.bincount(each.kernel, minlength=len(kernel_seconds)) * each.repeats for each in lowered.schedules)
    seconds = np.where([isinstance(each, Transfer) for each in lowered.kernels], 0, kernel_seconds * counts)
    return float(seconds @ [*map(matrix_load, lowered.kernels)] / seconds.sum()) if seconds.any() else 0.0
