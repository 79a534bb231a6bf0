"""Convolutions. Products with padding, or that a transposed convolution crops away, are counted."""

from typing import Any

from runcast.trace.formulas.registry import formula
from runcast.trace.trace import Tensor
from runcast.trace.work import ConvolutionPass, Count

_MIRRORED = {"forward": "input_gradient", "input_gradient": "forward", "weight_gradient": "weight_gradient"}


def _pass(source: Tensor, weight: Tensor, result: Tensor, stride: Any, transposed: bool, which: str) -> ConvolutionPass:
    if transposed:
        source, result, which = result, source, _MIRRORED[which]
    rank = len(source.shape) - 2
    stride = tuple(stride or (1,))
    return ConvolutionPass(
        batch=source.shape[0],
        in_channels=source.shape[1],
        out_channels=result.shape[1],
        in_size=source.shape[2:],
        out_size=result.shape[2:],
        window=weight.shape[-rank:],
        stride=stride * rank if len(stride) == 1 else stride[-rank:],
        groups=max(source.shape[1] // max(weight.shape[1], 1), 1),
        which=which,
    )


def _forward(args: dict[str, Any], out: tuple[Tensor, ...], transposed: bool) -> Count:
    """Backends name the operands in many ways, but the input always comes first."""
    weight = next(args[name] for name in ("weight", "packed_weight", "W", "qw") if name in args)
    part = _pass(next(iter(args.values())), weight, out[0], args.get("stride"), transposed, "forward")
    return Count(out[0].elements if args.get("bias") or args.get("B") else 0, (part,))


@formula(
    "convolution",
    """convolution _convolution convolution_overrideable _conv_depthwise2d conv_depthwise3d _slow_conv2d_forward
    slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d _nnpack_spatial_convolution _mps_convolution
    cudnn_convolution cudnn_convolution_relu cudnn_convolution_add_relu mkldnn_convolution
    miopen_convolution miopen_convolution_relu miopen_convolution_add_relu miopen_depthwise_convolution
    mkldnn::_convolution_pointwise onednn::qconv_pointwise onednn::qconv1d_pointwise onednn::qconv2d_pointwise
    onednn::qconv3d_pointwise quantized::conv1d quantized::conv1d_relu quantized::conv1d_dynamic
    quantized::conv2d quantized::conv2d_relu quantized::conv2d_dynamic quantized::conv2d_add quantized::conv2d_add_relu
    quantized::conv3d quantized::conv3d_relu quantized::conv3d_dynamic
    _quantized::conv2d _quantized::conv2d_relu _quantized::conv3d _quantized::conv3d_relu
    torchvision::deform_conv2d""",
)
def convolution(out: tuple[Tensor, ...], transposed: bool = False, **args: Any) -> Count:
    return _forward(args, out, transposed)


@formula(
    "convolution",
    """slow_conv_transpose2d slow_conv_transpose3d cudnn_convolution_transpose miopen_convolution_transpose
    _mps_convolution_transpose mkldnn::_convolution_transpose_pointwise
    quantized::conv_transpose1d quantized::conv_transpose2d quantized::conv_transpose3d
    quantized::conv_transpose1d_dynamic quantized::conv_transpose2d_dynamic quantized::conv_transpose3d_dynamic
    _quantized::conv_transpose1d _quantized::conv_transpose2d""",
)
def transposed_convolution(out: tuple[Tensor, ...], **args: Any) -> Count:
    return _forward(args, out, transposed=True)


@formula(
    "convolution",
    "convolution_backward convolution_backward_overrideable _slow_conv2d_backward mps_convolution_backward",
)
def convolution_backward(
    grad_output: Tensor,
    weight: Tensor,
    stride: Any,
    output_mask: Any = (True, True, True),
    transposed: bool = False,
    **args: Any,
) -> Count:
    """Each gradient costs what the forward pass did, whatever the groups."""
    source = args.get("input") or args["self"]
    wanted = zip(("input_gradient", "weight_gradient"), output_mask, strict=False)
    parts = tuple(_pass(source, weight, grad_output, stride, transposed, which) for which, needed in wanted if needed)
    return Count(grad_output.elements if any(output_mask[2:]) else 0, parts)


@formula("convolution", "mps_convolution_transpose_backward")
def transposed_convolution_backward(**args: Any) -> Count:
    return convolution_backward(transposed=True, **args)


@formula("convolution", "torchvision::_deform_conv2d_backward")
def deformable_convolution_backward(grad: Tensor, input: Tensor, weight: Tensor, **_: Any) -> Count:
    return convolution_backward(grad, weight, stride=None, input=input)


@formula("convolution", "conv_tbc")
def time_major_convolution(self: Tensor, weight: Tensor, out: tuple[Tensor, ...], **_: Any) -> Count:
    window, in_channels, out_channels = weight.shape
    part = ConvolutionPass(
        self.shape[1], in_channels, out_channels, self.shape[:1], out[0].shape[:1], (window,), (1,), 1
    )
    return Count(out[0].elements, (part,))
