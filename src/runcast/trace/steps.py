"""Decode steps whose shapes grow linearly: the call at any step, and exact sums over all of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from math import comb
from typing import Any

from runcast.trace.trace import Call, Segment, Tensor, is_bookkeeping


class NotLinear(Exception):
    """Two calls are not the same operator on sizes that a whole number per step separates."""


def call_at(first: Call, last: Call, step: int, steps: int) -> Call:
    """The call at `step`, counted from 0, on the line from `first` to `last`, which is at `steps - 1`."""
    if first is last or step == steps - 1:
        return last
    if first.name != last.name or first.args.keys() != last.args.keys() or first.declared != last.declared:
        raise NotLinear

    def between(a: Any, b: Any) -> Any:
        if a == b or type(a) is type(b) is float:
            return b
        if isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype == b.dtype:
            return b._replace(shape=between(a.shape, b.shape))
        if type(a) is type(b) is tuple and len(a) == len(b):
            return tuple(map(between, a, b))
        if type(a) is type(b) is int and steps > 1 and (b - a) % (steps - 1) == 0:
            return a + (b - a) // (steps - 1) * step
        raise NotLinear

    args = {name: between(value, last.args[name]) for name, value in first.args.items()}
    return replace(last, args=args, outputs=between(first.outputs, last.outputs))


def extended(segment: Segment, later: Segment, gap: int = 1) -> Segment | None:
    """`segment` carried on to the single step `later`, which comes `gap` steps after its last. None if out of line."""
    steps = segment.steps + gap
    if len(segment.ops) != len(later.ops) or (segment.steps == 1 and gap > 1):
        return None
    pairs = list(zip(segment.ops, later.ops, strict=True))
    if any(op.module != new.module or op.phase != new.phase for op, new in pairs):
        return None
    held = set()
    for first, last, new_call in {(op.first_call or op.call, op.call, new.call) for op, new in pairs}:
        if first is last and gap > 1 and last.name == new_call.name and is_bookkeeping(last):
            # Beam search sizes its records by the tokens to come, and a step reached by a longer prompt has fewer.
            held.add(last)
        elif not _in_line(first, last, new_call, segment.steps - 1, steps):
            return None
    ops = []
    for op, new in pairs:
        if op.first_call is None and op.call in held:
            new = new._replace(call=op.call)
        first = op.first_call or op.call
        if first is not new.call:
            new = new._replace(first_call=first)
        if op.seconds is not None and new.seconds is not None:
            new = new._replace(seconds=(op.seconds * segment.steps + new.seconds * gap) / steps)
        ops.append(new)
    return Segment(tuple(ops), later.storages, steps)


def _in_line(first: Call, middle: Call, last: Call, step: int, steps: int) -> bool:
    try:
        expected = call_at(first, last, step, steps)
    except NotLinear:
        return False
    return middle is expected or _shapes(middle) == _shapes(expected)


def _shapes(call: Call) -> list[tuple[int, ...]]:
    return [tensor.shape for tensor in (*call.inputs, *call.outputs)]


def sum_over_steps(figures: Callable[[int], Sequence[int]], steps: int) -> list[int]:
    """The exact sum of `figures(step)` over `range(steps)`, from a few steps wherever they lie on a cubic."""
    if steps > 8:
        rows, differences = [list(figures(step)) for step in range(4)], []
        while rows:
            differences.append(rows[0])
            rows = [[b - a for a, b in zip(*pair, strict=True)] for pair in pairwise(rows)]

        def newton(at: int, shift: int) -> list[int]:
            columns = zip(*differences, strict=True)
            return [sum(comb(at, order + shift) * value for order, value in enumerate(column)) for column in columns]

        if all(newton(step, 0) == list(figures(step)) for step in (steps // 2, steps - 1)):
            return newton(steps, 1)
    return [sum(column) for column in zip(*map(figures, range(steps)), strict=True)]
