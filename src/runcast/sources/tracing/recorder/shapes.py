"""The shapes that an operator returns, worked out on the meta device once per distinct invocation."""

from collections.abc import Callable
from typing import Any

import torch

from runcast.sources.tracing.recorder.describing import Operand
from runcast.sources.tracing.recorder.dispatch_mode import Invocation
from runcast.sources.workloads.tensors import map_arguments
from runcast.trace.strides import dense_strides

META = torch.device("meta")


def call_with(invocation: Invocation, change: Callable[[torch.Tensor], torch.Tensor], device: torch.device) -> Any:
    """Run the operator on other tensors, and let it make its results on `device`."""
    args, kwargs = map_arguments(change, (invocation.args, invocation.kwargs))
    if "device" in invocation.schema.arguments:
        kwargs["device"] = device
        kwargs.pop("pin_memory", None)
    if "generator" in kwargs:
        kwargs["generator"] = None  # the user's generator keeps its state
    return invocation.operator(*args, **kwargs)


def meta_like(tensor: torch.Tensor | Operand) -> torch.Tensor:
    strides = tensor.strides if isinstance(tensor, Operand) else tensor.stride()
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=META)


def operands_of(result: Any) -> Any:
    """The result with an `Operand` in place of each tensor."""
    return map_arguments(lambda tensor: Operand(tensor.shape, tensor.stride(), tensor.dtype), result)


def build(shapes: Any) -> Any:
    """Meta tensors for what `operands_of` describes."""
    if isinstance(shapes, Operand):
        return meta_like(shapes)
    return type(shapes)([build(item) for item in shapes]) if isinstance(shapes, list | tuple) else shapes


def infer(invocation: Invocation) -> Any:
    """Raises NotImplementedError if torch cannot tell without values."""
    name = invocation.schema.name
    if name == "_grouped_mm":  # its meta kernel takes bf16 only, unlike the real ones
        shapes = operands_of(call_with(invocation, _as_bf16, META))
        return shapes._replace(dtype=invocation.tensors[0].dtype, strides=dense_strides(shapes.shape))
    shapes = operands_of(call_with(invocation, meta_like, META))
    if name == "convolution" and any(map(_is_channels_last, invocation.tensors[:2])):
        return _channels_last(shapes)  # as cuDNN and oneDNN do, and the meta kernel does not
    if name == "convolution_backward" and any(map(_is_channels_last, invocation.tensors[1:3])):
        return (*(gradient and _channels_last(gradient) for gradient in shapes[:2]), shapes[2])
    return shapes


def _as_bf16(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point():
        return meta_like(tensor)
    # It also wants strides of whole 16 bytes, which a narrower type may spoil.
    strides = tuple(stride if stride == 1 else 8 * stride for stride in tensor.stride())
    return meta_like(Operand(tensor.shape, strides, torch.bfloat16))


def _is_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.ndim in (4, 5) and torch._prims_common.suggest_memory_format(tensor) != torch.contiguous_format


def _channels_last(operand: Operand) -> Operand:
    rank = len(operand.shape)
    return operand._replace(strides=dense_strides(operand.shape, (rank + 1, 1, *range(rank, 2, -1))))
