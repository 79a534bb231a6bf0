"""Which axes of each tensor are the batch and the tokens.

A storage is stamped with the stride at which the batch or token index runs through it. Any view of it then finds
its own axes from its strides, so views need no rules. Only operators that write new memory do.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

BATCH, TOKENS = 0, 1


class Stamp(NamedTuple):
    """Through a storage, the index of `kind` takes `extent` values, one every `stride` elements."""

    kind: int
    stride: int
    extent: int


class Mark(NamedTuple):
    """Along `axis`, the index of `kind` takes `extent` values, one every `inner` positions."""

    kind: int
    axis: int
    inner: int
    extent: int


class Marked(NamedTuple):
    shape: tuple[int, ...]
    marks: tuple[Mark, ...]


_FACTORS = {
    **dict.fromkeys(("mm", "bmm", "_grouped_mm"), ("self", "mat2")),
    **{"addmm": ("mat1", "mat2"), "baddbmm": ("batch1", "batch2")},
}
_ATTENTION = ("attention", "attention_backward")
_SCANS = ("scan", "short_convolution")
_LOGICAL_BACKWARD = tuple(f"{name}_backward" for name in ("attention", "recurrent", "rms_norm", *_SCANS))
_ONLY_SHAPED_BY_ARGUMENTS = ("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full")
_WEIGHT_GRADIENTS = ("embedding_dense_backward", "_embedding_bag_backward", "_embedding_bag_dense_backward")
_HISTOGRAMS = ("histc", "bincount")
_SCATTERS = ("index_put", "_index_put_impl", "index_add", "index_copy", "scatter", "scatter_add", "masked_scatter")


def stamps_of(marks: Sequence[Mark], strides: Sequence[int]) -> tuple[Stamp, ...]:
    return tuple(Stamp(mark.kind, strides[mark.axis] * mark.inner, mark.extent) for mark in marks if strides[mark.axis])


def marks_of(stamps: Sequence[Stamp], shape: Sequence[int], strides: Sequence[int]) -> tuple[Mark, ...]:
    found = (_locate(stamp, shape, strides) for stamp in stamps)
    return tuple(mark for mark in found if mark is not None)


def _locate(stamp: Stamp, shape: Sequence[int], strides: Sequence[int]) -> Mark | None:
    kind, step, extent = stamp
    axes = sorted((axis for axis in range(len(shape)) if strides[axis] and shape[axis]), key=lambda a: -strides[a])
    if extent == 1:  # a batch of one: an axis of size 1 at that stride, or else the axis that it was merged into
        for axis in axes:
            if shape[axis] == 1 and strides[axis] == step:
                return Mark(kind, axis, 1, 1)
        if len(shape) > 2 and shape[0] == 1:  # a view may give an axis of size 1 any stride
            return Mark(kind, 0, 1, 1)
        for axis in axes:
            if shape[axis] > 1 and strides[axis] <= step <= strides[axis] * shape[axis]:
                return Mark(kind, axis, step // strides[axis], 1)
        return Mark(kind, axes[0], shape[axes[0]], 1) if axes else None
    for axis in axes:
        inner, rest = divmod(step, strides[axis])
        if inner and not rest:
            seen = min(extent, shape[axis] // inner)
            # Most of the tokens, as in shifted labels, still grow with the prompt. A part of the batch does not.
            if seen == extent or (kind == TOKENS and seen > 1):
                return Mark(kind, axis, inner, seen)
    return None


def placed_in_product(name: str, operands: Mapping[str, Sequence[Marked]]) -> dict[str, list[Marked]]:
    """Strides cannot tell which axis a batch of one was merged into, but a product's other factor can.

    Against a weight it is in the free axis. Two matrices that both have it are summed over it, as for a weight's
    gradient. In a batched product and in attention it leads.
    """
    if name in _ATTENTION:
        return {argument: [_batch_first(operands[argument][0])] for argument in ("query", "key", "value")}
    if name.removesuffix("_backward") in _SCANS:
        return {"value": [_batch_first(operands["value"][0])]}
    if name not in _FACTORS or name == "_grouped_mm":
        return {}
    factors = [operands[factor][0] for factor in _FACTORS[name]]
    lone = [any(mark.kind == BATCH and mark.extent == 1 for mark in factor.marks) for factor in factors]
    if len(factors[0].shape) == 3:
        axes = (0, 0)
    elif all(lone):
        axes = (1, 0)
    else:
        axes = (0, 1)
    for side, ((shape, marks), axis) in enumerate(zip(factors, axes, strict=True)):
        if lone[side] and not any(mark.kind == BATCH and mark.axis == axis for mark in marks):
            others = [mark for mark in marks if mark.kind != BATCH]
            factors[side] = Marked(shape, (Mark(BATCH, axis, shape[axis], 1), *others))
    left, right = factors
    summed = tuple(mark._replace(axis=1) for mark in right.marks if mark.axis == 0)
    if len(left.shape) == 2 and summed and not set(summed) <= set(left.marks):
        left = Marked(left.shape, summed)  # both factors share the axis that is summed over
    return dict(zip(_FACTORS[name], ([left], [right]), strict=True))


def _batch_first(operand: Marked) -> Marked:
    shape, marks = operand
    lone = Mark(BATCH, 0, shape[0], 1)
    return Marked(shape, tuple(lone if mark.kind == BATCH and mark.extent == 1 else mark for mark in marks))


def output_marks(
    name: str,
    tag: str,
    operands: Mapping[str, Sequence[Marked]],
    args: Mapping[str, Any],
    shape: tuple[int, ...],
    nth: int,
) -> tuple[Mark, ...]:
    """The marks of an operator's `nth` output. `operands` holds the tensors of each argument."""
    rank = len(shape)
    sources = [operand for group in operands.values() for operand in group if operand.marks]
    if not rank or not sources or name in (*_ONLY_SHAPED_BY_ARGUMENTS, *_WEIGHT_GRADIENTS, *_HISTOGRAMS):
        return ()
    if name in _FACTORS:
        left, right = (operands[factor][0] for factor in _FACTORS[name])
        found = _after_product(left, right, rank)
    elif name.endswith("_backward") and (of_gradient := _of_gradient(name, operands, args, nth)) is not None:
        found = of_gradient
    elif name == "attention":
        leading = (mark for source in sources for mark in source.marks if mark.kind == BATCH and mark.axis == 0)
        found = [*operands["query"][0].marks, *leading]
    elif name == "recurrent":
        found = _after_recurrence(operands, nth)
    elif name in _SCANS:
        found = _after_scan(operands["value"][0], shape, is_state=nth == 1 and bool(args.get("gives_state")))
    elif (indexed := _after_indexing(name, operands, args, shape)) is not None:
        found = indexed
    elif name in ("nonzero", "masked_select"):
        found = [Mark(mark.kind, 0, max(shape[0], 1), 1) for mark in sources[0].marks]
    elif name == "stack":
        found = _after_new_axis(sources[0], args["dim"] % rank)
    elif "keepdim" in args and "dim" in args:
        found = _after_reduction(sources[0], args["dim"], args["keepdim"])
    else:
        found = []
        for source in sources:
            found += _carried(source, shape, aligned=tag == "pointwise" or len(source.shape) == rank)
    return _distinct(found, shape, pairs=name in (*_FACTORS, "cat") or tag == "pointwise")


def _after_product(left: Marked, right: Marked, rank: int) -> list[Mark]:
    """Each factor hands on the marks of all its axes but the one that is summed over."""
    from_left = [mark for mark in left.marks if mark.axis != len(left.shape) - 1]
    from_right = [mark for mark in right.marks if mark.axis != len(right.shape) - 2]
    return [*_shifted(from_left, rank - len(left.shape)), *_shifted(from_right, rank - len(right.shape))]


def _of_gradient(
    name: str, operands: Mapping[str, Sequence[Marked]], args: Mapping[str, Any], nth: int
) -> list[Mark] | None:
    """The marks of a backward operator's `nth` output, or None where the rules of the forward pass apply."""
    if name in _LOGICAL_BACKWARD:
        wanted = zip((each for group in operands.values() for each in group), args["needs"], strict=True)
        return list([operand for operand, needed in wanted if needed][nth].marks)
    if nth or not args.get("output_mask", (True,))[0]:
        return []  # the gradients of a convolution's or a norm's weights
    return None


def _after_recurrence(operands: Mapping[str, Sequence[Marked]], nth: int) -> list[Mark]:
    marks = operands["input"][0].marks
    if 1 <= nth <= len(operands["state"]):  # a last state is [layers, batch, hidden]
        return [mark._replace(axis=1) for mark in marks if mark.kind == BATCH]
    return list(marks)


def _after_scan(value: Marked, shape: tuple[int, ...], *, is_state: bool) -> list[Mark]:
    if is_state:
        return [mark for mark in value.marks if mark.kind == BATCH]
    return list(value.marks) if len(shape) == len(value.shape) else []


def _after_indexing(
    name: str, operands: Mapping[str, Sequence[Marked]], args: Mapping[str, Any], shape: tuple[int, ...]
) -> list[Mark] | None:
    """The marks of a lookup's or a scatter's result. It is None for other operators, and where no rule fits."""
    if name == "embedding":
        return list(operands["indices"][0].marks)
    if name in ("index", "index_select"):
        return _picked(name, operands, args, shape)
    if name in _SCATTERS and operands["self"][0].marks:
        return list(operands["self"][0].marks)
    return None


def _after_new_axis(source: Marked, axis: int) -> list[Mark]:
    return [mark._replace(axis=mark.axis + 1) if mark.axis >= axis else mark for mark in source.marks]


def _picked(
    name: str, operands: Mapping[str, Sequence[Marked]], args: Mapping[str, Any], shape: tuple[int, ...]
) -> list[Mark] | None:
    """Where one list of indices picks along an axis, that axis grows as the list does."""
    source, indices = operands["self"][0], operands.get("indices") or operands.get("index", ())
    if len(indices) != 1 or len(indices[0].shape) != 1 or not indices[0].marks or len(source.shape) != len(shape):
        return None
    axis = args["dim"] % len(shape) if name == "index_select" else len(args["indices"]) - 1
    if indices[0].shape[0] != shape[axis]:  # a mask
        return None
    return [*_shifted(indices[0].marks, axis), *(mark for mark in source.marks if mark.axis != axis)]


def _shifted(marks: Sequence[Mark], by: int) -> list[Mark]:
    return [mark._replace(axis=mark.axis + by) for mark in marks]


def _after_reduction(source: Marked, dim: Any, keepdim: bool) -> list[Mark]:
    rank = len(source.shape)
    dims = [dim] if isinstance(dim, int) else dim or range(rank)
    reduced = {axis % rank for axis in dims}
    kept = [mark for mark in source.marks if mark.axis not in reduced]
    return kept if keepdim else [mark._replace(axis=mark.axis - sum(a < mark.axis for a in reduced)) for mark in kept]


def _carried(source: Marked, shape: tuple[int, ...], *, aligned: bool) -> list[Mark]:
    """Moves an operand's marks to a result: by position if `aligned`, else to the first free axis of that size."""
    if aligned:
        offset = len(shape) - len(source.shape)
        return [
            mark._replace(axis=mark.axis + offset)
            for mark in source.marks
            if mark.axis + offset >= 0
            and (source.shape[mark.axis] > 1 or shape[mark.axis + offset] == 1)
            and shape[mark.axis + offset] >= (mark.inner * mark.extent if mark.kind == BATCH else 2)
            and (mark.kind == TOKENS or shape[mark.axis + offset] % mark.extent == 0)
        ]
    places: dict[int, int | None] = {}
    for axis in sorted({mark.axis for mark in source.marks}):
        free = (at for at, size in enumerate(shape) if size == source.shape[axis] and at not in places.values())
        places[axis] = next(free, None)
    return [mark._replace(axis=at) for mark in source.marks if (at := places[mark.axis]) is not None]


def _distinct(marks: Sequence[Mark], shape: tuple[int, ...], *, pairs: bool) -> tuple[Mark, ...]:
    """One token mark on each axis, and one batch mark. With `pairs`, a second where each sample meets every other."""
    kept: dict[tuple[int, int], Mark] = {}
    for mark in marks:
        if 0 <= mark.axis < len(shape):
            first = kept.setdefault((mark.kind, mark.axis if mark.kind == TOKENS else 0), mark)
            if pairs and mark.kind == BATCH and mark.extent == first.extent > 1:
                low, high = sorted((mark.inner, first.inner))
                if mark.axis != first.axis or high == low * mark.extent:
                    kept.setdefault((BATCH, 1), mark)
    return tuple(sorted(kept.values()))
