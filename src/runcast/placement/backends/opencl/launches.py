"""A segment as kernel launches over buffers: plain data, made without a device."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from runcast.placement.capture.flat_graph import FlatGraph, FlatNode, Value

SPAN = 1024
ACTIVATIONS = ("clip", "leaky_relu", "hardsigmoid", "hardswish", "sigmoid", "silu", "tanh", "gelu")
UNBOUNDED = (-math.inf, math.inf)


@dataclass(eq=False)
class DeviceBuffer:
    floats: int
    contents: Tensor | None = None

    @classmethod
    def holding(cls, tensor: Tensor) -> "DeviceBuffer":
        return cls(tensor.numel(), tensor.to(torch.float32))


@dataclass(frozen=True, slots=True)
class Launch:
    kernel: str
    grid: tuple[int, ...]
    arguments: tuple[DeviceBuffer | int | float | None, ...]


@dataclass
class LaunchList:
    inputs: list[DeviceBuffer] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    outputs: list[tuple[DeviceBuffer, tuple[int, ...]]] = field(default_factory=list)


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def stored_shape(value: Value) -> tuple[int, ...]:
    """A tensor of four axes is stored channels last; any other as torch has it."""
    shape = value.shape
    return (shape[0], *shape[2:], shape[1]) if len(shape) == 4 else shape


def stored_axis(value: Value, axis: int) -> int:
    axis %= len(value.shape)
    return (0, 3, 1, 2)[axis] if len(value.shape) == 4 else axis


def pair(sizes: int | list[int]) -> tuple[int, int]:
    return (sizes, sizes) if isinstance(sizes, int) else (sizes[0], sizes[-1])


class LaunchRecorder:
    """Goes through a segment in order. A layer may absorb the light operators that follow it."""

    def __init__(self, segment: FlatGraph) -> None:
        self.segment = segment
        self.buffers = {value: DeviceBuffer(math.prod(value.shape)) for value in segment.inputs}
        self.recording = LaunchList(inputs=list(self.buffers.values()))
        self.absorbed: set[FlatNode] = set()
        self._readers: dict[Value, list[FlatNode]] = {}
        for node in segment.nodes:
            for value in node.inputs:
                self._readers.setdefault(value, []).append(node)

    def read(self, value: Value) -> DeviceBuffer:
        if value not in self.buffers:
            tensor = self.constant(value)
            self.buffers[value] = DeviceBuffer.holding(tensor.permute(0, 2, 3, 1) if tensor.dim() == 4 else tensor)
        return self.buffers[value]

    def write(self, value: Value) -> DeviceBuffer:
        self.buffers[value] = DeviceBuffer(math.prod(value.shape))
        return self.buffers[value]

    def constant(self, value: Value) -> Tensor:
        if value not in self.segment.constants:
            raise NotImplementedError("its weights are computed from the input")
        return self.segment.constants[value]

    def launch(self, kernel: str, grid: tuple[int, ...], *arguments: DeviceBuffer | int | float | None) -> None:
        self.recording.launches.append(Launch(kernel, grid, arguments))

    def sole_reader(self, value: Value) -> FlatNode | None:
        readers = self._readers.get(value, [])
        return readers[0] if len(readers) == 1 and value not in self.segment.outputs else None

    def absorb(self, node: FlatNode) -> Value:
        self.absorbed.add(node)
        return node.results[0]

    def absorb_clip(self, value: Value) -> tuple[Value, tuple[float, float]]:
        """The value after the ReLU or other clipping that follows, if one does, and its bounds."""
        reader = self.sole_reader(value)
        if reader is None or (bounds := clip_bounds(reader)) is None:
            return value, UNBOUNDED
        return self.absorb(reader), bounds


def clip_bounds(node: FlatNode) -> tuple[float, float] | None:
    arguments = node.arguments
    match node.name:
        case "relu":
            return 0.0, math.inf
        case "relu6":
            return 0.0, 6.0
        case "hardtanh":
            return float(arguments["min_val"]), float(arguments["max_val"])
        case "clamp" if len(node.inputs) == 1:
            low, high = arguments["min"], arguments["max"]
            return -math.inf if low is None else float(low), math.inf if high is None else float(high)
    return None


def batch_norm_factors(recorder: LaunchRecorder, node: FlatNode) -> tuple[Tensor, Tensor]:
    """Gives the scale and the shift per channel that a batch norm amounts to at inference."""

    def tensor(name: str, default: float) -> Tensor:
        value = node.arguments[name]
        return torch.tensor(default) if value is None else recorder.constant(value)

    scale = tensor("weight", 1.0) / (tensor("running_var", 1.0) + node.arguments["eps"]).sqrt()
    return scale, tensor("bias", 0.0) - tensor("running_mean", 0.0) * scale
