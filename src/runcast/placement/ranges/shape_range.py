"""Which axes of a call's tensors vary together, and between which sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from runcast.base.errors import RuncastError
from runcast.placement.capture.exporting import CaptureError
from runcast.placement.capture.structure import Structure

Shape = tuple[int, ...]
Sizes = tuple[int, ...]  # one for each axis of a range
Bounds = tuple[int, int]

MAX_AXES = 3
# A large batch of short texts and one long text do not mean that a large batch of long texts fits in memory.
_MAX_VOLUME_OVER_EXAMPLES = 4
AXIS_NAMES = ("batch", "length")


@dataclass(frozen=True, slots=True)
class Axis:
    name: str
    low: int
    high: int

    def spread(self, count: int) -> list[int]:
        """Picks both ends of the axis, and sizes between them at equal ratios."""
        return sorted({round(self.low * (self.high / self.low) ** (step / (count - 1))) for step in range(count)})


@dataclass(frozen=True, slots=True)
class ShapeRange:
    """The shapes that a call's tensors may have.

    In `shapes`, a name stands for the size of that axis. `max_volume` bounds the product of a call's sizes.
    """

    axes: tuple[Axis, ...]
    shapes: tuple[tuple[int | str, ...], ...]
    max_volume: int

    def sizes_of(self, shapes: Sequence[Sequence[int]]) -> Sizes | None:
        """Gives the size of each axis, or None for shapes outside the range."""
        if list(map(len, shapes)) != list(map(len, self.shapes)):
            return None
        found: dict[str, int] = {}
        for shape, pattern in zip(shapes, self.shapes, strict=True):
            for size, wanted in zip(shape, pattern, strict=True):
                if size != (found.setdefault(wanted, size) if isinstance(wanted, str) else wanted):
                    return None
        sizes = tuple(found[axis.name] for axis in self.axes)
        is_inside = all(axis.low <= size <= axis.high for axis, size in zip(self.axes, sizes, strict=True))
        return sizes if is_inside and math.prod(sizes) <= self.max_volume else None

    def named(self, sizes: Sizes) -> dict[str, int]:
        return {axis.name: size for axis, size in zip(self.axes, sizes, strict=True)}

    def shapes_at(self, sizes: Sizes) -> list[Shape]:
        named = self.named(sizes)
        return [tuple(named[size] if isinstance(size, str) else size for size in shape) for shape in self.shapes]

    def probes(self) -> list[Sizes]:
        """Picks the sizes to try: the corners of the range and its middle."""
        count = {1: 5, 2: 3}.get(len(self.axes), 2)
        grid = {*product(*(axis.spread(count) for axis in self.axes))}
        grid.add(tuple(round(math.sqrt(axis.low * axis.high)) for axis in self.axes))
        return sorted(sizes for sizes in grid if math.prod(sizes) <= self.max_volume)

    def __str__(self) -> str:
        text = ", ".join(f"{axis.name} {axis.low} to {axis.high}" for axis in self.axes)
        if self.max_volume < math.prod(axis.high for axis in self.axes):
            text += f", with a product of at most {self.max_volume:,}"
        return text or "the example's shapes"


def nearest(probes: Sequence[Sizes], sizes: Sizes) -> Sizes:
    return min(probes, key=lambda probe: sum(math.log(a / b) ** 2 for a, b in zip(probe, sizes, strict=True)))


def without_sizes(layout: Structure) -> Structure:
    """Equal for calls that differ only in the sizes of their tensors."""
    if len(layout) == 4 and layout[0] == "tensor" and isinstance(layout[1], torch.Size):
        return ("tensor", len(layout[1]), *layout[2:])
    if len(layout) == 3 and layout[0] == "constant":
        return layout
    return tuple([without_sizes(part) if type(part) is tuple else part for part in layout])


class _TensorAxis(NamedTuple):
    tensor: int  # its position among the call's tensors
    dim: int


_TiedAxes = tuple[_TensorAxis, ...]  # these always have the same size
_SeenSizes = tuple[int, ...]  # an axis's size in each example


def infer_range(examples: Sequence[Sequence[Shape]], batches: Bounds | None, lengths: Bounds | None) -> ShapeRange:
    """Finds the range that the examples span, or that `batches` and `lengths` give.

    Axes that have the same size in every example are one. Batch and length are the first tensor's first two.
    """
    seen = {
        _TensorAxis(tensor, dim): tuple(shapes[tensor][dim] for shapes in examples)
        for tensor, shape in enumerate(examples[0])
        for dim in range(len(shape))
    }
    varying: dict[_SeenSizes, list[_TensorAxis]] = {}
    for axis, sizes in seen.items():
        if len(set(sizes)) > 1:
            varying.setdefault(sizes, []).append(axis)
    given = _given_bounds(seen, varying, batches, lengths)
    bounds = {tuple(tied): (max(min(sizes), 1), max(sizes)) for sizes, tied in varying.items()} | given
    if len(bounds) > MAX_AXES:
        raise CaptureError(f"its examples vary in {len(bounds)} ways, and a range has at most {MAX_AXES}")
    axes, size_or_name = _name_axes(bounds)
    volume = math.prod(axis.high for axis in axes)
    if not given:
        largest_example = max(map(math.prod, zip(*varying, strict=True)), default=1)
        volume = min(volume, _MAX_VOLUME_OVER_EXAMPLES * largest_example)
    shapes = tuple(
        tuple(size_or_name.get(_TensorAxis(tensor, dim), size) for dim, size in enumerate(shape))
        for tensor, shape in enumerate(examples[0])
    )
    return ShapeRange(tuple(axes), shapes, volume)


def _given_bounds(
    seen: dict[_TensorAxis, _SeenSizes],
    varying: dict[_SeenSizes, list[_TensorAxis]],
    batches: Bounds | None,
    lengths: Bounds | None,
) -> dict[_TiedAxes, Bounds]:
    """Finds the axes that the options `batches` and `lengths` are about."""
    given: dict[_TiedAxes, Bounds] = {}
    for dim, (option, bounds) in enumerate([("batches", batches), ("lengths", lengths)]):
        if bounds is None:
            continue
        sizes = next((sizes for axis, sizes in seen.items() if axis.dim == dim), ())
        if not sizes:
            raise RuncastError(f"{option} is for axis {dim} of the inputs, but none of them has that axis.")
        same = [axis for axis in seen if axis.dim == dim and seen[axis] == sizes]
        tied = tuple(varying.get(sizes, same))
        if tied in given:
            raise RuncastError("batch and length are equal in every example. Give one example in which they differ.")
        given[tied] = bounds
    return given


def _name_axes(bounds: dict[_TiedAxes, Bounds]) -> tuple[list[Axis], dict[_TensorAxis, int | str]]:
    """Gives the range's axes, and what stands for each tensor's axis: a name, or the one size that it may have."""
    axes: list[Axis] = []
    size_or_name: dict[_TensorAxis, int | str] = {}
    for tied, (low, high) in sorted(bounds.items()):
        if low >= high:
            size_or_name |= dict.fromkeys(tied, low)
            continue
        tensor, dim = tied[0]
        is_usual = dim < len(AXIS_NAMES) and all(axis.name != AXIS_NAMES[dim] for axis in axes)
        name = AXIS_NAMES[dim] if is_usual else f"input_{tensor}_axis_{dim}"
        axes.append(Axis(name, low, high))
        size_or_name |= dict.fromkeys(tied, name)
    return axes, size_or_name


def resized(tensor: Tensor, shape: Shape) -> Tensor:
    """Cut short or repeated, so that it holds only values that the model is known to take."""
    for dim, size in enumerate(shape):
        if size != tensor.shape[dim]:
            tensor = tensor.index_select(dim, torch.arange(size) % tensor.shape[dim])
    return tensor.detach().clone()
