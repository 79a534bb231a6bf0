"""Triton kernels, whose loads, stores and products were counted in a sample of their programs."""

from typing import Any

from runcast.trace.trace import Tensor
from runcast.trace.work import Count, Product


def sampled_kernel(
    tensors: tuple[Tensor, ...],
    out: tuple[Tensor, ...],
    read_shares: tuple[float, ...],
    written_shares: tuple[float, ...],
    macs_per_element: float = 0,
    **_: Any,
) -> Count:
    """A share is the part of a tensor that the kernel touches. The MACs are per element of the largest tensor."""

    def touched_bytes(operands: tuple[Tensor, ...], shares: tuple[float, ...]) -> int:
        return round(sum(each.stored_bytes * share for each, share in zip(operands, shares, strict=True)))

    macs = round(macs_per_element * max(each.elements for each in (*tensors, *out)))
    parts = (Product(1, macs, 1, 1),) if macs else ()
    return Count(0, parts, touched_bytes(tensors, read_shares), touched_bytes(out, written_shares))
