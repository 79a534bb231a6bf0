"""Launches for convolutions and fully connected layers, with the batch norm, add and ReLU that follow fused in."""

import math
from dataclasses import astuple, dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from runcast.placement.backends.opencl.launches import (
    UNBOUNDED,
    DeviceBuffer,
    LaunchRecorder,
    batch_norm_factors,
    blocks,
    pair,
)
from runcast.placement.capture.flat_graph import FlatNode, Value

_TILE_PIXELS, _PANEL = 6, 16
# Weights of up to this many floats stay in a core's own cache while the pixels stream past.
_CACHED_FLOATS = 32 * 1024
# Transformed weights are four times as large, so with few tiles reading them costs more than is saved.
_MIN_WINOGRAD_TILES, _MIN_WINOGRAD_CHANNELS = 9, 32
_WINOGRAD_FILTER = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]  # in 24ths


@dataclass(frozen=True, slots=True)
class _Layer:
    source: DeviceBuffer
    weight: Tensor
    bias: Tensor
    skip: DeviceBuffer | None
    target: DeviceBuffer
    bounds: tuple[float, float]


@dataclass(frozen=True, slots=True)
class _Walk:
    """How `convolve` steps through memory, in floats. The fields are in the order of its arguments."""

    pixels: int
    out_height: int
    out_width: int
    out_channels: int  # of one group
    in_image: int
    in_down: int
    in_across: int
    in_group: int
    out_pixel: int
    out_group: int
    rows: int
    columns: int
    run: int
    row_step: int = 0
    column_step: int = 0

    @classmethod
    def matrix(cls, rows: int, depth: int, width: int, in_group: int = 0, out_group: int = 0) -> "_Walk":
        return cls(rows, 1, rows, width, 0, 0, depth, in_group, width, out_group, 1, 1, depth)


def _fuse(recorder: LaunchRecorder, node: FlatNode) -> _Layer:
    weight, given_bias = recorder.constant(node.arguments["weight"]), node.arguments["bias"]
    bias = weight.new_zeros(len(weight)) if given_bias is None else recorder.constant(given_bias)
    value, skip = node.results[0], None
    reader = recorder.sole_reader(value)
    if reader is not None and reader.name == "batch_norm":
        scale, shift = batch_norm_factors(recorder, reader)
        weight, bias = weight * scale.view(-1, *[1] * (weight.dim() - 1)), bias * scale + shift
        value = recorder.absorb(reader)
        reader = recorder.sole_reader(value)
    if reader is not None and reader.name == "add":
        other: Value = next(part for part in reader.inputs if part is not value)
        if other in recorder.buffers:  # else the layer that makes it comes later, and takes the add
            value, skip = recorder.absorb(reader), recorder.buffers[other]
    value, bounds = recorder.absorb_clip(value)
    return _Layer(recorder.read(node.inputs[0]), weight, bias, skip, recorder.write(value), bounds)


def _panels(weight: Tensor) -> DeviceBuffer:
    """Repacks a weight from [group, output channel, depth] to [group, panel, depth, 16]."""
    groups, channels, depth = weight.shape
    padded = functional.pad(weight, (0, 0, 0, -channels % _PANEL)) if channels % _PANEL else weight
    return DeviceBuffer.holding(padded.reshape(groups, -1, _PANEL, depth).transpose(2, 3))


def _convolve(recorder: LaunchRecorder, layer: _Layer, walk: _Walk) -> None:
    """The layer's weight is [group, output channel, depth]."""
    groups, channels, depth = layer.weight.shape
    bias = DeviceBuffer.holding(functional.pad(layer.bias.view(groups, channels), (0, -channels % _PANEL)))
    tiles, panels = blocks(walk.pixels, _TILE_PIXELS), blocks(channels, _PANEL)
    panels_per_item = min(max(_CACHED_FLOATS // (depth * _PANEL), 1), panels)
    grid = (tiles, blocks(panels, panels_per_item), groups)
    buffers = (layer.source, _panels(layer.weight), bias, layer.skip, layer.target)
    recorder.launch("convolve", grid, *buffers, *astuple(walk), panels_per_item, blocks(_PANEL, tiles), *layer.bounds)


def linear(recorder: LaunchRecorder, node: FlatNode) -> None:
    layer = _fuse(recorder, node)
    width, depth = layer.weight.shape
    rows = math.prod(node.inputs[0].shape[:-1])
    if rows == 1:
        buffers = (
            layer.source,
            _panels(layer.weight[None]),
            DeviceBuffer.holding(layer.bias),
            layer.skip,
            layer.target,
        )
        recorder.launch("fully_connected", (blocks(width, _PANEL), rows), *buffers, depth, width, *layer.bounds)
    else:
        _convolve(recorder, replace(layer, weight=layer.weight[None]), _Walk.matrix(rows, depth, width))


def conv2d(recorder: LaunchRecorder, node: FlatNode) -> None:
    layer, arguments = _fuse(recorder, node), node.arguments
    stride, padding, dilation = (pair(arguments[name]) for name in ("stride", "padding", "dilation"))
    (images, channels, height, width), (_, filters, out_height, out_width) = node.inputs[0].shape, node.results[0].shape
    groups, window = arguments["groups"], tuple(layer.weight.shape[2:])
    tiles = images * blocks(out_height, 4) * blocks(out_width, 4)
    if groups == channels == filters:
        weight, zeros = (
            DeviceBuffer.holding(layer.weight.permute(2, 3, 0, 1)),
            DeviceBuffer.holding(torch.zeros(_PANEL)),
        )
        buffers = (layer.source, weight, DeviceBuffer.holding(layer.bias), layer.skip, layer.target, zeros)
        sizes = (height, width, channels, out_height, out_width, *window, *stride, *padding, *dilation)
        recorder.launch("depthwise", (blocks(out_width, 4), out_height, images), *buffers, *sizes, *layer.bounds)
    elif (
        (window, stride, dilation, groups) == ((3, 3), (1, 1), (1, 1), 1)
        and tiles >= _MIN_WINOGRAD_TILES
        and all(count >= _MIN_WINOGRAD_CHANNELS and count % 8 == 0 for count in (channels, filters))
    ):
        _winograd(recorder, layer, node, padding)
    else:
        _direct(recorder, layer, node)


def _direct(recorder: LaunchRecorder, layer: _Layer, node: FlatNode) -> None:
    stride, padding, dilation = (pair(node.arguments[name]) for name in ("stride", "padding", "dilation"))
    (images, channels, height, width), (_, filters, out_height, out_width) = node.inputs[0].shape, node.results[0].shape
    groups, (depth, rows, columns) = node.arguments["groups"], layer.weight.shape[1:]
    source, padded_height, line = layer.source, height + 2 * padding[0], (width + 2 * padding[1]) * channels
    if any(padding):
        source = DeviceBuffer(images * padded_height * line)
        sizes = (height, width * channels, padding[0], padding[1] * channels)
        recorder.launch("pad", (padded_height, images), layer.source, source, *sizes)
    is_unbroken = groups == 1 and dilation[1] == 1  # a row of the window is then one run in memory
    walk = _Walk(
        pixels=images * out_height * out_width,
        out_height=out_height,
        out_width=out_width,
        out_channels=filters // groups,
        in_image=padded_height * line,
        in_down=stride[0] * line,
        in_across=stride[1] * channels,
        in_group=depth,
        out_pixel=filters,
        out_group=filters // groups,
        rows=rows,
        columns=1 if is_unbroken else columns,
        run=columns * depth if is_unbroken else depth,
        row_step=dilation[0] * line,
        column_step=dilation[1] * channels,
    )
    weight = layer.weight.permute(0, 2, 3, 1).reshape(groups, filters // groups, -1)
    _convolve(recorder, replace(layer, source=source, weight=weight), walk)


def _winograd(recorder: LaunchRecorder, layer: _Layer, node: FlatNode, padding: tuple[int, int]) -> None:
    (images, channels, height, width), (_, filters, out_height, out_width) = node.inputs[0].shape, node.results[0].shape
    grid = (blocks(out_width, 4), blocks(out_height, 4), images)
    tiles = math.prod(grid)
    # One cache line between planes keeps the 36 streams out of each other's cache sets.
    in_plane, out_plane = tiles * channels + _PANEL, tiles * filters + _PANEL
    patches, products = DeviceBuffer(36 * in_plane), DeviceBuffer(36 * out_plane)
    transform = torch.tensor(_WINOGRAD_FILTER, dtype=torch.float64) / 24
    weight = torch.kron(transform, transform).float() @ layer.weight.reshape(-1, 9).T
    product = _Layer(patches, weight.view(36, filters, channels), torch.zeros(36, filters), None, products, UNBOUNDED)
    recorder.launch("winograd_input", grid, layer.source, patches, height, width, channels, *padding, in_plane)
    _convolve(recorder, product, _Walk.matrix(tiles, channels, filters, in_plane, out_plane))
    buffers = (products, DeviceBuffer.holding(layer.bias), layer.skip, layer.target)
    recorder.launch("winograd_output", grid, *buffers, out_height, out_width, filters, out_plane, *layer.bounds)
