"""The batch and token axes that nobody asked about: how far they can vary, and where to race them."""

import math
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor, nn

from runcast.placement.capture.exporting import CaptureError
from runcast.placement.ranges.dynamic_graph import Forward, Guards, export_failure, export_symbolic
from runcast.placement.ranges.shape_range import AXIS_NAMES, MAX_AXES, Axis, ShapeRange, Sizes, resized

_GREATEST = {"batch": 1024, "length": 8192}
_TOKEN_RANKS = (2, 3)  # ids, or their embeddings
# The farthest probe lies this many times above the example: the greatest factor that is quick enough.
_FACTORS = (16, 64)
_MOST_PROBE_SECONDS = 0.25


def with_free_axes(
    model: nn.Module, forward: Forward, example: Sequence[Tensor], base: ShapeRange, given: Collection[str]
) -> ShapeRange:
    """Widens `base` to every size of the batch and the length at which the model takes the example's path."""
    taken = {*given, *(axis.name for axis in base.axes)}
    names = [name for name in AXIS_NAMES if name not in taken][: MAX_AXES - len(base.axes)]
    places = {name: found for name in names if (found := _places(base, AXIS_NAMES.index(name)))}
    while places:
        try:
            return _widened(model, forward, example, base, places)
        except Exception as error:
            if len(places) == 1:
                raise export_failure(error) from error
            places.popitem()
    raise CaptureError("its inputs have no such axes")


def _places(base: ShapeRange, dim: int) -> list[tuple[int, int]]:
    """Finds axis `dim` of the first tensor, and of every other that has the same size there."""
    first = next((shape for shape in base.shapes if len(shape) > dim), None)
    if first is None or isinstance(first[dim], str) or (dim == 1 and len(first) not in _TOKEN_RANKS):
        return []
    return [(number, dim) for number, shape in enumerate(base.shapes) if shape[dim : dim + 1] == (first[dim],)]


def _widened(
    model: nn.Module,
    forward: Forward,
    example: Sequence[Tensor],
    base: ShapeRange,
    places: dict[str, list[tuple[int, int]]],
) -> ShapeRange:
    """One export, in which torch may fix any size that it has to, shows what the model asks of each."""
    name_at = {place: name for name, own in places.items() for place in own}
    inputs, dynamic = [], []
    for number, tensor in enumerate(example):
        dims = [dim for dim in range(tensor.dim()) if (number, dim) in name_at]
        # torch takes a size of 1 for a constant.
        shape = tuple(max(size, 2) if dim in dims else size for dim, size in enumerate(tensor.shape))
        inputs.append(resized(tensor, shape))
        dynamic.append(dict.fromkeys(dims, torch.export.Dim.AUTO))
    guards = Guards(export_symbolic(model, forward, inputs, dynamic), name_at, len(example))
    traced = {name: inputs[own[0][0]].shape[own[0][1]] for name, own in places.items()}
    bounds = {name: (size, size) for name, size in traced.items()}
    for name, own in places.items():
        if own[0] not in guards.fixed:
            bounds[name] = _widest(guards, bounds, name)
    free = {name: Axis(name, low, high) for name, (low, high) in bounds.items() if low < high}
    if not free:
        raise CaptureError("its code fixes those sizes")
    varying = {place: name for place, name in name_at.items() if name in free and place not in guards.fixed}
    shapes = tuple(
        tuple(varying.get((number, dim), size) for dim, size in enumerate(shape))
        for number, shape in enumerate(base.shapes)
    )
    volume = base.max_volume * math.prod(axis.high for axis in free.values())
    return ShapeRange((*base.axes, *free.values()), shapes, volume)


def _widest(guards: Guards, bounds: dict[str, tuple[int, int]], name: str) -> tuple[int, int]:
    """The sizes round the traced one at which every guard holds."""
    traced = bounds[name][0]
    lows, highs = range(1, traced + 1), range(traced + 1, _GREATEST[name] + 1)
    first_holding = bisect_left(lows, True, key=lambda low: guards.hold(bounds | {name: (low, traced)}))
    low = min(1 + first_holding, traced)
    first_failing = bisect_left(highs, True, key=lambda high: not guards.hold(bounds | {name: (low, high)}))
    return low, traced + first_failing


def probes_near(shapes: ShapeRange, base: ShapeRange, example: Sequence[Tensor], seconds: float) -> list[Sizes]:
    """A free axis is too long to race at its far end. `seconds` is what the example takes on eager."""
    count, sizes = len(base.axes), dict[str, int]()
    for tensor, pattern in zip(example, shapes.shapes, strict=True):
        sizes |= {name: size for name, size in zip(pattern, tensor.shape, strict=True) if isinstance(name, str)}
    asked, free = shapes.axes[:count], shapes.axes[count:]

    def scaled(axes: Sequence[Axis], *factors: float) -> Sizes:
        pairs = zip(axes, factors, strict=True)
        return tuple(min(max(round(sizes[axis.name] * factor), axis.low), axis.high) for axis, factor in pairs)

    step = 4 if seconds <= _MOST_PROBE_SECONDS else 2
    largest = max((factor for factor in _FACTORS if factor * seconds <= _MOST_PROBE_SECONDS), default=1)
    around = {tuple(axis.low for axis in free), scaled(free, *[largest ** (1 / len(free))] * len(free))}
    around |= {scaled(free, *(step if axis is grown else 1 for axis in free)) for grown in free}
    across = replace(base, axes=asked).probes()
    pairs = [*product(across, [scaled(free, *[1] * len(free))]), *product([scaled(asked, *[1] * count)], around)]
    return sorted({(*first, *second) for first, second in pairs})
