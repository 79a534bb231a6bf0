"""Which operators the kernels cover, and the launches for each."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from runcast.placement.backends.opencl.convolution_launches import conv2d, linear
from runcast.placement.backends.opencl.launches import (
    ACTIVATIONS,
    SPAN,
    DeviceBuffer,
    LaunchList,
    LaunchRecorder,
    batch_norm_factors,
    blocks,
    clip_bounds,
    pair,
    stored_axis,
    stored_shape,
)
from runcast.placement.capture.flat_graph import FlatGraph, FlatNode
from runcast.placement.capture.operator_facts import why_torch_only

# Kernels count in 32 bits, and padding or a Winograd transform enlarges a tensor.
_MAX_FLOATS = 2**28


def _rank(node: FlatNode) -> int:
    return len(node.inputs[0].shape)


def _is_image(node: FlatNode) -> bool:
    return _rank(node) == 4


def _activate(recorder: LaunchRecorder, node: FlatNode) -> None:
    bounds = clip_bounds(node)
    kind, factors = ("clip", bounds) if bounds else (node.name, (float(node.arguments.get("negative_slope", 0)), 0.0))
    source, target = recorder.read(node.inputs[0]), recorder.write(node.results[0])
    count = target.floats
    recorder.launch("activate", (blocks(count, SPAN),), source, target, count, ACTIVATIONS.index(kind), *factors)


def _add(recorder: LaunchRecorder, node: FlatNode) -> None:
    value, bounds = recorder.absorb_clip(node.results[0])
    sources, target = map(recorder.read, node.inputs), recorder.write(value)
    recorder.launch("add", (blocks(target.floats, SPAN),), *sources, target, target.floats, *bounds)


def _is_plain_add(node: FlatNode) -> bool:
    return len(node.inputs) == 2 and node.inputs[0].shape == node.inputs[1].shape and node.arguments["alpha"] == 1


def _batch_norm(recorder: LaunchRecorder, node: FlatNode) -> None:
    value, bounds = recorder.absorb_clip(node.results[0])
    factors = map(DeviceBuffer.holding, batch_norm_factors(recorder, node))
    source, target, channels = recorder.read(node.inputs[0]), recorder.write(value), value.shape[1]
    recorder.launch("scale_and_shift", (target.floats // channels,), source, *factors, target, channels, *bounds)


def _is_frozen_norm(node: FlatNode) -> bool:
    frozen = node.arguments.get("running_mean") is not None and not node.arguments.get("training")
    return frozen and _rank(node) in (2, 4) and len(node.results) == 1


def _pool(recorder: LaunchRecorder, node: FlatNode) -> None:
    (images, channels, height, width), arguments = node.inputs[0].shape, node.arguments
    window = pair(arguments["kernel_size"])
    kind = 0 if node.name == "max_pool2d" else 2 if arguments["count_include_pad"] else 1
    sizes = (height, width, channels, *window, *pair(arguments["stride"] or [*window]), *pair(arguments["padding"]))
    buffers = recorder.read(node.inputs[0]), recorder.write(node.results[0])
    recorder.launch("pool", (*node.results[0].shape[:1:-1], images), *buffers, *sizes, kind)


def _is_plain_pool(node: FlatNode) -> bool:
    arguments = node.arguments
    return _is_image(node) and pair(arguments.get("dilation", 1)) == (1, 1) and not arguments.get("divisor_override")


def _adaptive_mean(recorder: LaunchRecorder, node: FlatNode) -> None:
    images, channels, height, width = node.inputs[0].shape
    across_and_down = node.results[0].shape[:1:-1] or (1, 1)
    buffers = recorder.read(node.inputs[0]), recorder.write(node.results[0])
    recorder.launch("adaptive_mean", (*across_and_down, images), *buffers, height, width, channels)


def _is_spatial_mean(node: FlatNode) -> bool:
    return _is_image(node) and {axis % 4 for axis in node.arguments.get("dim") or ()} == {2, 3}


def _local_response_norm(recorder: LaunchRecorder, node: FlatNode) -> None:
    source, target, channels = recorder.read(node.inputs[0]), recorder.write(node.results[0]), node.inputs[0].shape[1]
    settings = (node.arguments["size"], *(float(node.arguments[name]) for name in ("alpha", "beta", "k")))
    recorder.launch("local_response_norm", (target.floats // channels,), source, target, channels, *settings)


def _softmax(recorder: LaunchRecorder, node: FlatNode) -> None:
    shape, axis = stored_shape(node.inputs[0]), stored_axis(node.inputs[0], node.arguments["dim"])
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    buffers = recorder.read(node.inputs[0]), recorder.write(node.results[0])
    recorder.launch("softmax", (blocks(inner, 8), outer), *buffers, shape[axis], inner)


def _concatenate(recorder: LaunchRecorder, node: FlatNode) -> None:
    target, axis = recorder.write(node.results[0]), stored_axis(node.results[0], node.arguments["dim"])
    rows, offset = math.prod(stored_shape(node.results[0])[:axis]), 0
    for part in map(recorder.read, node.inputs):
        length = part.floats // rows
        recorder.launch(
            "concatenate", (blocks(length, SPAN), rows), part, target, length, offset, target.floats // rows
        )
        offset += length


def _reshape(recorder: LaunchRecorder, node: FlatNode) -> None:
    """Free, unless an image has to leave or enter the channels-last order."""
    before, after, buffer = node.inputs[0].shape, node.results[0].shape, recorder.read(node.inputs[0])
    for shape, is_leaving in ((before, True), (after, False)):
        if before != after and len(shape) == 4 and shape[1] > 1 and shape[2] * shape[3] > 1:
            rows, columns = (shape[2] * shape[3], shape[1])[:: 1 if is_leaving else -1]
            source, buffer = buffer, DeviceBuffer(buffer.floats)
            recorder.launch("transpose", (columns, shape[0]), source, buffer, rows, columns)
    recorder.buffers[node.results[0]] = buffer


@dataclass(frozen=True, slots=True)
class _LayerRule:
    record: Callable[[LaunchRecorder, FlatNode], None]
    covers: Callable[[FlatNode], bool] = lambda node: True


_RULES = {
    "conv2d": _LayerRule(conv2d, lambda node: _is_image(node) and not isinstance(node.arguments["padding"], str)),
    "linear": _LayerRule(linear, lambda node: not _is_image(node) and len(node.arguments["weight"].shape) == 2),
    "batch_norm": _LayerRule(_batch_norm, _is_frozen_norm),
    "add": _LayerRule(_add, _is_plain_add),
    "cat": _LayerRule(_concatenate),
    "local_response_norm": _LayerRule(_local_response_norm),
    "adaptive_avg_pool2d": _LayerRule(_adaptive_mean, _is_image),
    "mean": _LayerRule(_adaptive_mean, _is_spatial_mean),
    "softmax": _LayerRule(_softmax, lambda node: _rank(node) > 0),
    "gelu": _LayerRule(_activate, lambda node: node.arguments["approximate"] == "none"),
    "clamp": _LayerRule(_activate, lambda node: len(node.inputs) == 1),
    **dict.fromkeys(("max_pool2d", "avg_pool2d"), _LayerRule(_pool, _is_plain_pool)),
    **dict.fromkeys(("relu", "relu6", "hardtanh", "leaky_relu", "hardsigmoid", "hardswish"), _LayerRule(_activate)),
    **dict.fromkeys(("sigmoid", "silu", "tanh"), _LayerRule(_activate)),
    **dict.fromkeys(("reshape", "flatten", "squeeze", "unsqueeze"), _LayerRule(_reshape)),
    **dict.fromkeys(("dropout", "feature_dropout", "clone", "contiguous", "alias", "detach"), _LayerRule(_reshape)),
}


def why_not_covered(node: FlatNode) -> str | None:
    if reason := why_torch_only(node):
        return reason
    if node.name not in _RULES:
        return "there is no kernel for it"
    values = (*node.inputs, *node.results)
    if any(value.dtype != torch.float32 or not 0 < math.prod(value.shape) <= _MAX_FLOATS for value in values):
        return "the kernels take fp32 tensors of up to 1 GiB"
    return None if _RULES[node.name].covers(node) else "the kernel does not cover these arguments"


def record(segment: FlatGraph) -> LaunchList:
    recorder = LaunchRecorder(segment)
    for node in segment.nodes:
        if reason := why_not_covered(node):
            raise NotImplementedError(f"{node.name}: {reason}")
    for node in segment.nodes:
        if node not in recorder.absorbed:
            _RULES[node.name].record(recorder, node)
    recorder.recording.outputs += [(recorder.read(value), value.shape) for value in segment.outputs]
    return recorder.recording
