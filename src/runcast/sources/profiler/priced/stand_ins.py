"""Kernels that stand in for one whose shapes are not known: its family's usual kernel, in all sizes.

The one that takes as long on the traced GPU says how long the kernel takes on another.
"""

from typing import cast

from runcast.runtimes.kernels import Attention, Convolution, Kernel, Matmul, MemoryBoundKernel, MemoryBoundKind
from runcast.sources.profiler.priced.kernel_names import UNKNOWN

ARITHMETIC_FAMILIES = ("matmul", "thin matmul", "convolution", "attention", "decoding attention")

_SIDES = [round(2 ** (power / 2)) * 64 for power in (0, *range(2, 21))]
_ROW = 1024
_REQUESTS = 32


def stand_ins(family: str, dtype: str) -> list[Kernel]:
    """From one that ends as soon as it starts to one of many milliseconds."""
    return [_stand_in(family, dtype, side) for side in _SIDES]


def _stand_in(family: str, dtype: str, side: int) -> Kernel:
    if family == "matmul":
        return Matmul(1, 4 * side, side, side, dtype, layout="nt", narrow_input=True)
    if family == "thin matmul":
        return Matmul(1, _REQUESTS, 2 * side, side, dtype, layout="nt", narrow_input=True)
    if family == "convolution":
        pixels = (side // 16, side // 16)
        return Convolution(8, 128, 128, pixels, pixels, (3, 3), (1, 1), dtype, channels_last=True)
    if family == "attention":
        return Attention(((2, side, side),), 16, 16, 128, dtype, causal=True)
    if family == "decoding attention":
        return Attention(((_REQUESTS, 1, side),), 32, 8, 128, dtype, serving=True)
    # Most kernels that nobody has heard of wait for memory.
    kind = cast(MemoryBoundKind, "fused" if family == UNKNOWN else family)
    elements, row = side * side, {"pool": 4, "fused": 0}.get(kind, min(side, _ROW))
    width = 4 if dtype == "fp32" else 2
    return MemoryBoundKernel(kind, 2 * width * elements, width * elements, elements, dtype, elements, row, plane=row)
