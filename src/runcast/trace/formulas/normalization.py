"""Softmax and norms."""

from typing import Any

from runcast.trace.formulas.registry import formula
from runcast.trace.trace import Tensor
from runcast.trace.work import Count

SOFTMAX_FLOPS = 5  # maximum, subtract, exponential, sum, divide
NORM_FLOPS = 7  # mean, centre, square, sum, divide, scale, shift


@formula(
    "softmax",
    """_softmax _safe_softmax _log_softmax _masked_softmax _sparse_softmax _sparse_log_softmax _softmax_backward_data
    _log_softmax_backward_data _masked_softmax_backward _sparse_softmax_backward_data
    _sparse_log_softmax_backward_data""",
)
def softmax(out: tuple[Tensor, ...], **_: Any) -> Count:
    return Count(SOFTMAX_FLOPS * out[0].elements)


@formula(
    "layer_norm",
    """native_layer_norm native_group_norm _weight_norm_interface quantized::layer_norm quantized::group_norm
    quantized::instance_norm""",
)
def layer_norm(out: tuple[Tensor, ...], **_: Any) -> Count:
    return Count(NORM_FLOPS * out[0].elements)


@formula("layer_norm", "rms_norm _fused_rms_norm renorm")
def rms_norm(out: tuple[Tensor, ...], **_: Any) -> Count:
    """Square, sum, divide, scale."""
    return Count(4 * out[0].elements)


@formula("layer_norm", "rms_norm_backward")
def rms_norm_backward(input: Tensor, **_: Any) -> Count:
    """It also reads the incoming gradient, which is no argument of a logical operator."""
    return Count(8 * input.elements, read_bytes=2 * input.stored_bytes)


def _norm_backward(**args: Any) -> Count:
    """Twice the forward pass. The incoming gradient or the input, which are of one size, comes first."""
    return Count(2 * NORM_FLOPS * next(iter(args.values())).elements)


formula(
    "layer_norm",
    "native_layer_norm_backward native_group_norm_backward _fused_rms_norm_backward _weight_norm_interface_backward",
)(_norm_backward)
formula(
    "batch_norm",
    """native_batch_norm_backward batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward
    batch_norm_backward_elemt""",
)(_norm_backward)


@formula(
    "batch_norm",
    """native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit batch_norm_elemt
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _batch_norm_no_update
    quantized_batch_norm quantized::batch_norm quantized::batch_norm1d quantized::batch_norm2d quantized::batch_norm3d
    quantized::batch_norm_relu quantized::batch_norm1d_relu quantized::batch_norm2d_relu
    quantized::batch_norm3d_relu""",
)
def batch_norm(out: tuple[Tensor, ...], training: bool = False, **_: Any) -> Count:
    """With stored statistics it is one scale and one shift."""
    return Count((NORM_FLOPS if training else 2) * out[0].elements)


@formula("batch_norm", "_batch_norm_with_update _batch_norm_with_update_functional")
def updating_batch_norm(out: tuple[Tensor, ...], **_: Any) -> Count:
    return batch_norm(out, training=True)
