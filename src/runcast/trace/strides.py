"""How a tensor lies in memory, from its strides."""

from collections.abc import Sequence


def dense_strides(shape: Sequence[int], like: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides without gaps, with the axes in the order of the strides `like`. By default, row-major."""
    order = sorted(range(len(shape)), key=lambda axis: -like[axis]) if like and all(like) else range(len(shape))
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def layout_of(shape: Sequence[int], strides: Sequence[int]) -> str:
    axes = [axis for axis in range(len(shape)) if shape[axis] > 1 and strides[axis]]
    order = sorted(axes, key=lambda axis: -strides[axis])
    packed = dense_strides([shape[axis] for axis in order]) == tuple(strides[axis] for axis in order)
    if order[-1:] == axes[-1:]:
        return "contiguous" if packed and order == axes else "strided"
    if len(shape) in (4, 5) and order == [axis for axis in (0, *range(2, len(shape)), 1) if axis in axes]:
        return "channels_last"
    return "transposed" if order[-1] == len(shape) - 2 else "permuted"


def broadcast_axes_of(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape) if size > 1 and not strides[axis])
