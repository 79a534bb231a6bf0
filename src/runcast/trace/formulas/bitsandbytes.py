"""The operators behind bitsandbytes' 8-bit and 4-bit layers."""

from typing import Any

from runcast.trace.formulas.products import linear
from runcast.trace.formulas.registry import formula
from runcast.trace.trace import Tensor, tensors_in
from runcast.trace.work import Count


def _named(names: str) -> str:
    return " ".join(f"bitsandbytes::{name}" for name in names.split())


@formula("matmul", _named("gemm_4bit gemv_4bit int8_linear_matmul int8_scaled_mm int8_mixed_scaled_mm"))
def packed_linear(A: Tensor, out: tuple[Tensor, ...], bias: Tensor | None = None, **_: Any) -> Count:
    return linear(A, out[0], bias)


@formula(
    "elementwise",
    _named("quantize_4bit dequantize_4bit quantize_blockwise dequantize_blockwise"),
)
@formula("elementwise", _named("int8_vectorwise_quant int8_vectorwise_dequant int8_mm_dequant int8_double_quant"))
def rescale(**args: Any) -> Count:
    """One multiplication for each value, on whichever side they are not packed."""
    return Count(max(tensor.elements for tensor in tensors_in(tuple(args.values()))))
