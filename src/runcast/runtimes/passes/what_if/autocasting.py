"""A trace in fp32 as it would run under autocast: products in 16 bits, with the casts that they need."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from runcast.runtimes.passes.what_if.editing import SegmentEdit, each_segment
from runcast.trace.counting import work_of
from runcast.trace.trace import Call, Op, Segment, Tensor, Trace

_PRODUCTS = ("matmul", "convolution", "attention", "recurrent")
# What torch's policy runs in fp32, by the start of the operator's name. Cross-entropy's log-softmax is not among them.
_WIDE = (
    *("_softmax", "native_layer_norm", "native_group_norm", "rms_norm", "nll_loss", "mse_loss", "smooth_l1_loss"),
    *("huber_loss", "binary_cross_entropy", "upsample", "softplus"),
)
_WIDE_FORWARD = ("exp", "log", "log1p", "pow", "rsqrt", "reciprocal", "sum", "cumsum", "linalg_vector_norm")
_STATISTICS = ("attention", "native_batch_norm")  # their later outputs stay in fp32


def with_autocast(trace: Trace, half: str) -> Trace:
    """`half` is bf16 or fp16."""
    calls = _Calls()
    cast = each_segment(trace, lambda segment: _Casting(segment, half, calls).edited())
    return replace(cast, options=replace(trace.options, dtype=f"amp-{half}"))


class _Calls:
    """Equal calls stay one object."""

    def __init__(self) -> None:
        self.retyped, self.cast = cache(_retyped), cache(_cast)
        self.family = cache(lambda call: work_of(call).family)


def _retyped(call: Call, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Call:
    def typed(value: Any, types: Iterator[str]) -> Any:
        if isinstance(value, Tensor):
            return value._replace(dtype=next(types))
        return tuple(typed(each, types) for each in value) if type(value) is tuple else value

    args = dict(zip(call.args, typed(tuple(call.args.values()), iter(inputs)), strict=True))
    return replace(call, args=args, outputs=typed(call.outputs, iter(outputs)))


def _cast(tensor: Tensor, dtype: str) -> Call:
    dense = tensor._replace(layout="contiguous") if tensor.layout == "transposed" else tensor
    return Call("_to_copy", {"self": dense, "dtype": dtype}, (dense._replace(dtype=dtype),))


class _Casting:
    def __init__(self, segment: Segment, half: str, calls: _Calls) -> None:
        self._ops, self._half, self._calls, self._edit = segment.ops, half, calls, SegmentEdit(segment)
        self._narrow: set[int] = set()  # the storages that were fp32
        self._saved: dict[tuple[int, str], list[int]] = defaultdict(list)  # by original and type: the forward casts
        self._shared: dict[tuple[int, str], int] = {}  # the same for weights and gradients, which are cast once
        self._widened: set[int] = set()  # what the ops that widened their input read and made
        self._from_forward: set[int] = set()
        self._added: list[Op] = []

    def edited(self) -> Segment:
        for at, op in enumerate(self._ops):
            if op.phase != "optimizer" and any(each.dtype == "fp32" for each in op.call.inputs):
                self._added = []
                self._run(op, is_forward=op.phase != "backward" or op.recomputed)
                self._edit.ops_at[at] = self._added
        return self._edit.edited()

    def _type_of(self, index: int, tensor: Tensor) -> str:
        return self._half if index in self._narrow and tensor.dtype == "fp32" else tensor.dtype

    def _forced_type(self, op: Op, *, is_forward: bool) -> str | None:
        """The type that its inputs are cast to, if any."""
        if op.call.name == "_grouped_mm":  # the policy leaves it out, so the experts' weights decide
            return "fp32"
        if self._calls.family(op.call) in _PRODUCTS:
            return self._half
        if op.call.name.startswith(_WIDE) or (is_forward and op.call.name in _WIDE_FORWARD):
            return "fp32"
        saved = [index for index in op.reads if index in self._from_forward] if not is_forward else []
        is_pointwise = "batch_norm" not in op.call.name and not op.call.mutated
        return self._half if saved and is_pointwise and self._narrow.issuperset(saved) else None

    def _run(self, op: Op, *, is_forward: bool) -> None:
        forced, call = self._forced_type(op, is_forward=is_forward), op.call
        reads, types = list(op.reads), [self._type_of(*each) for each in zip(op.reads, call.inputs, strict=True)]
        for position, tensor in enumerate(call.inputs):
            if forced and tensor.dtype == "fp32" and types[position] != forced:
                source = tensor._replace(dtype=types[position])
                reads[position] = self._copy(op, reads[position], source, forced, is_forward=is_forward)
                types[position] = forced
        floats = [dtype for dtype, each in zip(types, call.inputs, strict=True) if each.dtype == "fp32" and each.shape]
        if call.mutated or "batch_norm" in call.name:
            floats = floats[:1]
        is_narrow = bool(floats) and "fp32" not in floats
        outputs = [self._half if is_narrow and each.dtype == "fp32" else each.dtype for each in call.outputs]
        if call.name in _STATISTICS or call.name == "native_batch_norm_backward":
            outputs[1:] = [each.dtype for each in call.outputs[1:]]
        changed = op._replace(call=self._calls.retyped(call, tuple(types), tuple(outputs)), reads=tuple(reads))
        if is_forward:
            self._from_forward.update(
                index for index, each in zip(op.writes, call.outputs, strict=True) if each.dtype == "fp32"
            )
        if is_forward and forced == "fp32" and changed.reads != op.reads:
            self._widened.update(op.reads[:1] + op.writes)
        narrows_result = not is_forward and forced == "fp32" and not self._widened.isdisjoint(op.reads)
        self._write(changed, call, narrows_result=narrows_result)

    def _copy(self, op: Op, index: int, source: Tensor, dtype: str, *, is_forward: bool) -> int:
        """The storage of a cast. The backward pass reads those that the forward pass made, the latest first."""
        key, edit = (index, dtype), self._edit
        if not is_forward and (saved := self._saved.get(key)):
            edit.release([index])
            return saved.pop() if len(saved) > 1 else saved[0]
        if key in self._shared:
            return self._shared[key]
        cast = self._calls.cast(source, dtype)
        copy = edit.add_storage(cast.outputs[0])
        self._added.append(op._replace(call=cast, reads=(index,), writes=(copy,), views=0, module_calls=0))
        if is_forward and edit.storages[index].role != "weight":
            self._saved[key].append(copy)
        else:
            self._shared[key] = copy
        return copy

    def _write(self, op: Op, before: Call, *, narrows_result: bool) -> None:
        """A gradient has the type of what it is for, so it is cast where the op gives another."""
        edit, writes, casts = self._edit, list(op.writes), []
        for position, (index, old, new) in enumerate(zip(op.writes, before.outputs, op.call.outputs, strict=True)):
            if before.mutated:
                self._shared.pop((index, self._half), None)
            if before.mutated or old.dtype != "fp32":
                continue
            stays_wide = edit.storages[index].role != "activation"
            is_narrow = not stays_wide and (new.dtype != "fp32" or (narrows_result and position == 0))
            if (dtype := self._half if is_narrow else "fp32") != new.dtype:
                writes[position] = edit.add_storage(new)
                cast = self._calls.cast(new, dtype)
                casts.append(op._replace(call=cast, reads=(writes[position],), writes=(index,), views=0))
            if is_narrow and index not in self._narrow:
                self._narrow.add(index)
                storage = edit.storages[index]
                edit.storages[index] = storage._replace(size_bytes=storage.size_bytes // 2, dtype=self._half)
        self._added += [op._replace(writes=tuple(writes)), *casts]
