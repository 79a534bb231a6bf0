"""From torch's arguments to a trace's plain `Call`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from runcast.sources.tracing.recorder.axes import (
    BATCH,
    TOKENS,
    Mark,
    Marked,
    Stamp,
    marks_of,
    output_marks,
    placed_in_product,
    stamps_of,
)
from runcast.sources.tracing.recorder.storages import dtype_name
from runcast.trace.strides import broadcast_axes_of, dense_strides, layout_of
from runcast.trace.trace import Call, Tensor


class Operand(NamedTuple):
    """All that is known of a tensor without its values. Hashable, so that equal calls are worked out once."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    stamps: tuple[Stamp, ...] = ()


class Described(NamedTuple):
    call: Call
    stamps: tuple[tuple[Stamp, ...], ...]  # for each output


def flat_operands(shapes: Any) -> list[Operand]:
    if isinstance(shapes, Operand):
        return [shapes]
    return [each for item in shapes for each in flat_operands(item)] if isinstance(shapes, list | tuple) else []


def opaque_operand(tensor: torch.Tensor) -> Operand:
    """A sparse, nested or opaque tensor, as the dense one that would hold it."""
    if tensor.is_nested:
        shape = (tensor.size(0), *map(max, zip(*(part.shape for part in tensor.unbind()), strict=True)))
    else:
        shape = tuple(tensor.shape)
    return Operand(shape, dense_strides(shape), tensor.dtype)


def _tensor(operand: Operand, marks: Sequence[Mark]) -> Tensor:
    shape, strides = tuple(operand.shape), operand.strides
    return Tensor(
        shape=shape,
        dtype=dtype_name(operand.dtype),
        layout=layout_of(shape, strides),
        broadcast_axes=broadcast_axes_of(shape, strides),
        batch_axes=tuple(mark.axis for mark in marks if mark.kind == BATCH),
        token_axes=tuple(sorted({mark.axis for mark in marks if mark.kind == TOKENS})),
    )


def _scalar(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value).removeprefix("torch.") if isinstance(value, float | complex | torch.memory_format) else None


@dataclass(slots=True)
class Describer:
    """Makes calls, and keeps one object for all equal ones."""

    _calls: dict[Any, Call] = field(default_factory=dict)
    _forward_marks: dict[tuple[int, ...], tuple[Mark, ...]] = field(default_factory=dict)

    def describe(
        self, name: str, args: Mapping[str, Any], outputs: Sequence[Operand], phase: str, **details: Any
    ) -> Described:
        """`args` holds an `Operand` for each tensor. `details` are the call's other fields."""
        operands = {
            argument: [Marked(tuple(each.shape), self._input_marks(each, phase)) for each in tensors]
            for argument, value in args.items()
            if (tensors := flat_operands(value))
        }
        operands |= placed_in_product(name, operands)
        queues = {argument: iter(marked) for argument, marked in operands.items()}

        def plain(argument: str, value: Any) -> Any:
            if isinstance(value, Operand):
                return _tensor(value, next(queues[argument]).marks)
            return tuple(plain(argument, item) for item in value) if isinstance(value, tuple) else _scalar(value)

        plain_args = {argument: plain(argument, value) for argument, value in args.items()}
        marks = []
        for nth, output in enumerate(outputs):
            shape = tuple(output.shape)
            found = output_marks(name, details.get("tag", ""), operands, plain_args, shape, nth)
            if phase == "backward":  # a gradient has its tensor's token axes, even where it was broadcast over them
                has_batch = any(mark.kind == BATCH for mark in found)
                found = max(found, self._forward_marks.get(shape, ()), key=len) if has_batch else ()
            elif found:
                self._forward_marks[shape] = found
            marks.append(found)
        results = tuple(map(_tensor, outputs, marks))
        key = (name, repr(plain_args), results, *details.values())
        call = self._calls.setdefault(key, Call(name, plain_args, results, **details))
        return Described(call, tuple(stamps_of(each, out.strides) for each, out in zip(marks, outputs, strict=True)))

    def _input_marks(self, operand: Operand, phase: str) -> tuple[Mark, ...]:
        shape = tuple(operand.shape)
        if phase == "backward" and not any(operand.strides):  # the loss's gradient, spread over the output
            if shape in self._forward_marks or len(shape) < 2:
                return self._forward_marks.get(shape, ())
            swap = {len(shape) - 1: len(shape) - 2, len(shape) - 2: len(shape) - 1}
            transposed = self._forward_marks.get((*shape[:-2], shape[-1], shape[-2]), ())
            return tuple(mark._replace(axis=swap.get(mark.axis, mark.axis)) for mark in transposed)
        marks = marks_of(operand.stamps, shape, operand.strides)
        return tuple(mark for mark in marks if mark.kind == BATCH) if phase == "decode" else marks
