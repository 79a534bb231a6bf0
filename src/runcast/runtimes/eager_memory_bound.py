"""The eager kernels of operators that mostly move memory."""

from math import prod
from typing import cast

from runcast.runtimes.kernels import MemoryBoundKernel, MemoryBoundKind
from runcast.trace.trace import Call, Tensor
from runcast.trace.work import Work

FLOATS = ("fp64", "fp32", "fp16", "bf16")

_OWN_KIND = ("concat", "reduce", "softmax", "layer_norm", "batch_norm", "pool", "index", "random", "sort")
_DENSE_INNERMOST = ("contiguous", "strided")


def memory_bound_kernel_of(call: Call, work: Work) -> MemoryBoundKernel:
    operands = (*call.inputs, *call.outputs)
    largest = max(operands, key=lambda tensor: tensor.elements)
    elements = largest.elements
    read_bytes, written_bytes = work.read_bytes, work.written_bytes
    if work.family == "index":  # it touches only the rows that it selects
        if call.mutated and len(call.inputs) > 1:
            read_bytes = sum(tensor.stored_bytes for tensor in call.inputs[1:])
            written_bytes = min(written_bytes, read_bytes)
        elements = min(elements, max(1, written_bytes * elements // max(1, largest.stored_bytes)))
    batch_statistics = work.family == "batch_norm" and bool(call.args.get("training", "with_update" in call.name))
    return MemoryBoundKernel(
        kind=_kind(call, work),
        read_bytes=read_bytes,
        written_bytes=written_bytes,
        elements=elements,
        dtype=largest.dtype if largest.dtype in FLOATS else "fp32",
        flops=work.flops,
        row_length=_row_length(call, work.family, largest),
        channels_last=largest.layout == "channels_last",
        backward="backward" in call.name or batch_statistics,
        name=f"{call.name}_" if call.mutated else call.name,
    )


def copy_of(tensor: Tensor, *, reorders: bool) -> MemoryBoundKernel:
    """The copy that an operator makes when its kernel cannot read an operand's layout."""
    kind: MemoryBoundKind = "transpose" if reorders else "strided"
    dtype = tensor.dtype if tensor.dtype in FLOATS else "fp32"
    size = tensor._replace(broadcast_axes=()).stored_bytes
    return MemoryBoundKernel(kind, tensor.stored_bytes, size, tensor.elements, dtype, name="clone")


def needs_dense_input(call: Call, work: Work) -> list[Tensor]:
    """Operands that softmax and norm kernels make contiguous first."""
    if work.family not in ("softmax", "layer_norm") or not call.inputs:
        return []
    full = max(tensor.elements for tensor in call.inputs)
    return [tensor for tensor in call.inputs if tensor.elements == full and tensor.layout != "contiguous"]


def _kind(call: Call, work: Work) -> MemoryBoundKind:
    if call.name == "dropout_backward":
        return "elementwise"
    if call.name.startswith(("triton::", "cuda::")):  # written for its own operands, whatever their layouts
        return "fused"
    if work.family in _OWN_KIND:
        return cast(MemoryBoundKind, work.family)
    if work.family == "fill" or not call.outputs:
        return "elementwise"
    out = call.outputs[0]
    inputs = [tensor for tensor in call.inputs if tensor.shape]
    full = [tensor for tensor in inputs if tensor.elements == out.elements and not tensor.broadcast_axes]
    if len({_innermost(tensor) for tensor in (out, *full)}) > 1:
        return "transpose"
    mixed = work.family != "copy" and len({tensor.dtype for tensor in inputs} - {"bool"}) > 1
    alike = len(full) == len(inputs) and all(tensor.layout == out.layout for tensor in full)
    return "elementwise" if alike and not mixed else "strided"


def _innermost(tensor: Tensor) -> str:
    return "last" if tensor.layout in _DENSE_INNERMOST else tensor.layout


def _row_length(call: Call, family: str, largest: Tensor) -> int:
    shape, args = largest.shape, call.args
    if not shape or not largest.elements:
        return 0
    if family == "reduce":
        return largest.elements // max(1, call.outputs[0].elements) if call.outputs else largest.elements
    if family in ("softmax", "sort"):
        axis = args.get("dim")
        return shape[axis % len(shape) if isinstance(axis, int) else -1]
    if family == "layer_norm":
        if "group" in args:
            return largest.elements // (shape[0] * args["group"])
        return prod(args.get("normalized_shape") or shape[-1:])
    if family == "batch_norm":
        return largest.elements // shape[min(1, len(shape) - 1)]
    if family == "pool":
        if window := args.get("kernel_size"):
            sizes = window if isinstance(window, tuple) else (window,)
            return prod(sizes) if len(sizes) > 1 else sizes[0] ** max(1, len(shape) - 2)
        return max(1, call.inputs[0].elements // max(1, call.outputs[0].elements))
    return 0
