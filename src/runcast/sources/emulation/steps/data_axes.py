"""The batch axis of data that is made or copied before a model has shown which axis that is."""

from dataclasses import replace
from functools import cache
from typing import Any

from runcast.trace.trace import Call, Segment, Tensor

_DATA = ("input", "activation")


def with_batched_data(segment: Segment, batch: int | None) -> Segment:
    """Outside the models, what comes from data alone and starts with the batch's size is taken to grow with it."""
    if batch is None or batch < 2:
        return segment

    def batched(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value._replace(batch_axes=(0,)) if value.shape[:1] == (batch,) else value
        return tuple(map(batched, value)) if type(value) is tuple else value

    @cache
    def batched_call(call: Call) -> Call:
        args = {name: batched(value) for name, value in call.args.items()}
        return replace(call, args=args, outputs=batched(call.outputs))

    ops, storages, from_models = list(segment.ops), list(segment.storages), set[int]()
    for at, op in enumerate(ops):
        reads_data = from_models.isdisjoint(op.reads) and all(storages[index].role in _DATA for index in op.reads)
        if op.module or op.phase != "forward" or not reads_data:
            from_models.update(op.writes)
        elif any(each.shape[:1] == (batch,) and not each.batch_axes for each in op.call.outputs):
            ops[at] = op._replace(call=batched_call(op.call))
            for index, output in zip(op.writes, ops[at].call.outputs, strict=True):
                if output.batch_axes and not storages[index].batch_power:
                    storages[index] = storages[index]._replace(batch_power=1)
    return replace(segment, ops=tuple(ops), storages=tuple(storages))
