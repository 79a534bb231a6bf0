"""A recorded step with its work divided otherwise: among more micro-batches, or among more GPUs."""

from dataclasses import replace
from functools import cache

from runcast.runtimes.passes.what_if.editing import each_segment, without_ops
from runcast.trace.selecting import selected
from runcast.trace.trace import Call, Op, RecordedLayout, Segment, Storage, Tensor, Trace

_STATE = ("weight", "gradient", "optimizer")


def with_more_micro_batches(trace: Trace, factor: int) -> Trace:
    """Each micro-batch runs so many times, and the gradients stay from the first to the update."""
    loop, segments = trace.loop, []
    assert loop is not None
    for segment in trace.segments:
        before_update = [at for at, op in enumerate(segment.ops) if op.phase != "optimizer"]
        if segment.aside:
            segments.append(segment)
        elif len(before_update) == len(segment.ops):
            segments.append(replace(segment, steps=segment.steps * factor))
        else:
            earlier = _adding_gradients(selected(segment, before_update))
            segments += [replace(earlier, steps=segment.steps * (factor - 1)), segment]
    layout = replace(loop.layout, accumulate=loop.layout.accumulate * factor)
    loop = replace(loop, samples=loop.samples * factor, tokens=loop.tokens * factor, layout=layout)
    return replace(trace, segments=tuple(segments), loop=loop)


@cache
def _addition(elements: int, dtype: str) -> Call:
    tensor = Tensor((elements,), dtype)
    return Call("add", {"self": tensor, "other": tensor}, (tensor,), mutated=("self",))


def _adding_gradients(segment: Segment) -> Segment:
    fresh = {at: each for at, each in enumerate(segment.storages) if each.role == "gradient" and each.born >= 0}
    additions = [
        Op(_addition(each.size_bytes // 4, "fp32"), "", "backward", (index, index), (index,))
        for index, each in fresh.items()
    ]
    end = len(segment.ops)

    def kept(index: int, storage: Storage) -> Storage:
        storage = storage._replace(freed=end + len(additions)) if storage.freed >= end else storage
        return storage._replace(born=-1) if index in fresh else storage

    return Segment((*segment.ops, *additions), tuple(kept(*each) for each in enumerate(segment.storages)))


def as_one_replica(trace: Trace) -> Trace:
    """A step under DistributedDataParallel without its exchanges and its buckets, so that it can be sharded."""
    loop = trace.loop
    assert loop is not None

    def without_buckets(segment: Segment) -> Segment:
        storages = (
            each._replace(size_bytes=0) if each.role == "gradient" and not each.name else each
            for each in segment.storages
        )
        return replace(segment, storages=tuple(storages))

    alone = each_segment(without_ops(trace, lambda op: "ranks" in op.call.args), without_buckets)
    return replace(alone, loop=replace(loop, layout=RecordedLayout(accumulate=loop.layout.accumulate)))


def with_more_shards(trace: Trace, replicas: int) -> Trace:
    """A step under FSDP on more GPUs. The gathered weights stay as large, and so does the optimizer's time."""
    loop = trace.loop
    assert loop is not None
    before = loop.layout.dp

    @cache
    def among_more(call: Call) -> Call:
        return replace(call, args={**call.args, "ranks": replicas}) if call.args.get("ranks") == before else call

    def divided(segment: Segment) -> Segment:
        storages = (
            each._replace(size_bytes=each.size_bytes * before // replicas)
            if each.role in _STATE and each.name
            else each
            for each in segment.storages
        )
        ops = (op._replace(call=among_more(op.call)) for op in segment.ops)
        return replace(segment, ops=tuple(ops), storages=tuple(storages))

    return replace(each_segment(trace, divided), loop=replace(loop, layout=replace(loop.layout, dp=replicas)))
