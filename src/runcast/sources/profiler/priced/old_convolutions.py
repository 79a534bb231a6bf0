"""Convolutions in traces from before torch 2.1, which record no stride or padding. The result's shape tells them."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from operator import attrgetter

from runcast.sources.profiler.recorded import ProfiledInput, ProfiledOperator

Invocation = tuple[str, tuple[ProfiledInput, ...]]

_FORWARD = ("aten::convolution", "aten::cudnn_convolution", "aten::miopen_convolution", "aten::_conv_depthwise2d")
_ONE_GRADIENT = {
    "aten::cudnn_convolution_backward_input": (True, False, False),
    "aten::cudnn_convolution_backward_weight": (False, True, False),
    "aten::miopen_convolution_backward_input": (True, False, False),
    "aten::miopen_convolution_backward_weight": (False, True, False),
}
_NAMES = frozenset((*_FORWARD, *_ONE_GRADIENT, "aten::convolution_backward"))
_OPERATORS_SEARCHED = 32  # after a convolution, for one that takes its result
_IMAGE_CHANNELS = 4


def completed_convolution(operator: ProfiledOperator, operators: Sequence[ProfiledOperator]) -> Invocation | None:
    """The operator as a newer trace would have it. None for any other, or if no result fits its shapes."""
    if operator.name not in _NAMES or any(each.value is not None for each in operator.inputs or ()):
        return None
    if operator.name not in _FORWARD:
        return _backward(operator)
    if len(tensors := _tensors(operator)) < 2:
        return None
    image, weight = tensors[:2]
    for result in _later_inputs(operator, operators):
        if settings := _settings(image, weight, result):
            return "aten::convolution", (image, weight, ProfiledInput(), *settings)
    return None


def _backward(operator: ProfiledOperator) -> Invocation | None:
    if operator.name in _ONE_GRADIENT:  # only the operator around it has all three tensors
        if operator.parent is None or len(tensors := _tensors(operator.parent)) < 3:
            return None
        image, gradient, weight = tensors[:3]
        wanted = _ONE_GRADIENT[operator.name]
    else:
        if len(tensors := _tensors(operator)) < 3:
            return None
        gradient, image, weight = tensors[:3]
        wanted = (image.shape[1] > _IMAGE_CHANNELS, True, False)  # a model's input needs no gradient
    settings = _settings(image, weight, gradient)
    if not settings:
        return None
    inputs = (gradient, image, weight, ProfiledInput(), *settings, ProfiledInput(value=wanted))
    return "aten::convolution_backward", inputs


def _tensors(operator: ProfiledOperator) -> list[ProfiledInput]:
    return [each for each in operator.inputs or () if len(each.shape) > 2]


def _later_inputs(operator: ProfiledOperator, operators: Sequence[ProfiledOperator]) -> Iterator[ProfiledInput]:
    first = bisect_left(operators, operator.end, key=attrgetter("start"))
    for later in operators[first : first + _OPERATORS_SEARCHED]:
        if later.thread == operator.thread:
            yield from _tensors(later)


def _settings(image: ProfiledInput, weight: ProfiledInput, result: ProfiledInput) -> list[ProfiledInput]:
    """Stride, padding, dilation, transposed, output padding and groups. Empty if nothing gives that result."""
    if not len(image.shape) == len(weight.shape) == len(result.shape) or min(weight.shape) < 1:
        return []
    groups, rest = divmod(image.shape[1], weight.shape[1])
    if rest or not groups or result.shape[:2] != (image.shape[0], weight.shape[0]):
        return []
    axes = [_stride_and_padding(*sizes) for sizes in zip(image.shape, weight.shape, result.shape, strict=True)][2:]
    found = [axis for axis in axes if axis]
    if len(found) < len(axes):
        return []
    strides, paddings = zip(*found, strict=True)
    values = (strides, paddings, (1,) * len(axes), False, (0,) * len(axes), groups)
    return [ProfiledInput(value=value) for value in values]


def _stride_and_padding(size: int, window: int, result_size: int) -> tuple[int, int] | None:
    nearest = round(size / max(result_size, 1))
    for stride in (nearest, nearest - 1, nearest + 1):
        for padding in (window // 2, 0, 1, 2):
            if 0 < stride <= max(window, 2) and (size + 2 * padding - window) // stride + 1 == result_size:
                return stride, padding
    return None
