"""A trace whose attention is written out, as it would run through scaled_dot_product_attention."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from runcast.runtimes.eager import factors
from runcast.runtimes.passes.what_if.editing import SegmentEdit, each_segment
from runcast.trace.trace import Call, Op, Segment, Tensor, Trace

_PRODUCTS = ("bmm", "baddbmm")
_SOFTMAXES = ("_softmax", "_safe_softmax")


class _Written(NamedTuple):
    """The positions of one attention's ops."""

    forward: list[int]  # from the product that makes the scores to the one that uses them
    softmax: int
    backward: list[int]


class _Flow:
    """Which ops use each storage."""

    def __init__(self, segment: Segment) -> None:
        self.ops = segment.ops
        self.maker: dict[int, int] = {}
        self.readers: dict[int, list[int]] = defaultdict(list)
        for at, op in enumerate(self.ops):
            for index in op.reads:
                self.readers[index].append(at)
            for index in op.writes:
                self.maker.setdefault(index, at)

    def over_scores(self, start: int, scores: int) -> set[int]:
        """The ops that tensors of this many elements join to this one, up to and with the products."""
        found, pending = {start}, [start]
        while pending:
            op = self.ops[pending.pop()]
            operands = zip(op.reads + op.writes, op.call.inputs + op.call.outputs, strict=True)
            for index, tensor in operands:
                if tensor.elements != scores or tensor.broadcast_axes or index not in self.maker:
                    continue
                for at in {self.maker[index], *self.readers[index]} - found:
                    found.add(at)
                    if self.ops[at].call.name not in _PRODUCTS:
                        pending.append(at)
        return found


def _is_forward(op: Op) -> bool:
    return op.phase != "backward" or op.recomputed


def _written_out(flow: _Flow) -> Iterator[_Written]:
    ops = flow.ops
    for at, op in enumerate(ops):
        if op.call.name not in _SOFTMAXES or len(op.call.outputs[0].shape) < 3:
            continue
        joined = sorted(flow.over_scores(at, op.call.outputs[0].elements))
        forward, backward = ([each for each in joined if _is_forward(ops[each]) == side] for side in (True, False))
        products = [each for each in forward if ops[each].call.name in _PRODUCTS]
        gradients = sum(ops[each].call.name in _PRODUCTS for each in backward)
        if len(products) == 2 and products[0] < at < products[1] == forward[-1] and gradients in (0, 4):
            yield _Written(forward, at, backward)


def lines_of_unfused_attention(trace: Trace) -> list[str]:
    has_softmax = (each for each in trace.segments if any(op.call.name in _SOFTMAXES for op in each.ops))
    flows = [_Flow(each) for each in has_softmax]
    return list(dict.fromkeys(flow.ops[each.softmax].line for flow in flows for each in _written_out(flow)))


def with_fused_attention(trace: Trace) -> Trace:
    calls = cache(_calls)

    def fused(segment: Segment) -> Segment:
        flow, edit = _Flow(segment), SegmentEdit(segment)
        for each in _written_out(flow):
            operands = _operands(flow, each, edit)
            mask = _mask(flow, each)
            forward, backward = calls(
                *(tensor for _, tensor in operands), segment.ops[each.softmax].call.outputs[0], mask and mask[1]
            )
            reads = tuple(index for index, _ in operands) + ((mask[0],) if mask and forward.args["mask"] else ())
            _replace(flow, each, edit, reads, forward, backward)
        return edit.edited()

    return each_segment(trace, fused)


def _operands(flow: _Flow, written: _Written, edit: SegmentEdit) -> list[tuple[int, Tensor]]:
    """The query, the key and the value. The copies that only the products needed are dropped."""
    first, last = (flow.ops[at] for at in written.forward if flow.ops[at].call.name in _PRODUCTS)
    own, found = {*written.forward, *written.backward}, []
    for op, side in ((first, 0), (first, 1), (last, 1)):
        position = factors(op.call)[side]
        index, maker = op.reads[position], flow.maker.get(op.reads[position])
        if maker is not None and flow.ops[maker].call.name == "clone" and own.issuperset(flow.readers[index]):
            edit.ops_at[maker] = ()
            edit.release([index])
            index = flow.ops[maker].reads[0]
        found.append((index, op.call.inputs[position]))
    return found


def _mask(flow: _Flow, written: _Written) -> tuple[int, Tensor] | None:
    """What else goes into the scores ahead of the softmax, with an entry for each key."""
    made = {index for at in written.forward for index in flow.ops[at].writes}
    before = (flow.ops[at] for at in written.forward if at < written.softmax)
    operands = (
        pair for op in before if op.call.name not in _PRODUCTS for pair in zip(op.reads, op.call.inputs, strict=True)
    )
    return next(((index, tensor) for index, tensor in operands if index not in made and len(tensor.shape) > 1), None)


def _calls(query: Tensor, key: Tensor, value: Tensor, scores: Tensor, mask: Tensor | None) -> tuple[Call, Call]:
    """A square mask that all the heads share is taken to hide the future. The products' first axis is all the heads."""
    (stacked, queries, width), keys = query.shape, key.shape[2]
    batch = scores.shape[0] if len(scores.shape) == 4 else stacked
    axes = {"batch_axes": (0,) if query.batch_axes else (), "token_axes": (2,) if query.token_axes else ()}

    def by_heads(*sizes: int, dtype: str = value.dtype) -> Tensor:
        return Tensor((batch, stacked // batch, *sizes), dtype, **axes)  # type: ignore[arg-type]

    is_shared = mask is not None and (mask.shape[-3:-2] in ((), (1,)) or len(mask.shape) - 3 in mask.broadcast_axes)
    is_causal = mask is not None and is_shared and mask.shape[-2:] == (keys, keys) and keys == queries
    tensors = {"query": by_heads(queries, width), "key": by_heads(keys, width), "value": by_heads(keys, value.shape[2])}
    args = {**tensors, "mask": None if is_causal else mask, "causal": is_causal, "dropout": 0.0, "window": 0}
    forward = Call("attention", args, (by_heads(queries, value.shape[2]), by_heads(queries, dtype="fp32")))
    needs = (True, True, True, False)[: len(forward.inputs)]
    return forward, Call("attention_backward", args | {"needs": needs}, tuple(tensors.values()))


def _replace(
    flow: _Flow, written: _Written, edit: SegmentEdit, reads: tuple[int, ...], forward: Call, backward: Call
) -> None:
    ops, last = flow.ops, written.forward[-1]
    for at in written.forward + written.backward:
        edit.ops_at[at] = ()
        edit.release(index for index in ops[at].writes if at != last)
    writes = (ops[last].writes[0], edit.add_storage(forward.outputs[1]))
    edit.ops_at[last] = [ops[last]._replace(call=forward, reads=reads, writes=writes)]
    products = [at for at in written.backward if ops[at].call.name in _PRODUCTS]
    if products:
        own = set(written.backward)
        gradients = tuple(ops[at].writes[0] for at in products if not own.intersection(flow.readers[ops[at].writes[0]]))
        edit.ops_at[products[0]] = [ops[products[0]]._replace(call=backward, reads=reads, writes=gradients)]
        result = edit.storages[writes[0]]  # which the backward kernel reads too
        edit.storages[writes[0]] = result._replace(freed=max(result.freed, products[0]))
