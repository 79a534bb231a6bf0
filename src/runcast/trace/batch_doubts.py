"""Whether the batch axes of a trace account for everything that grows with the batch."""

from collections.abc import Sequence

from runcast.trace.counting import work_of
from runcast.trace.lifetimes import live_bytes
from runcast.trace.trace import Call, Op, Segment, Tensor

_MACS_SHARE = 0.01
_BYTES_SHARE = 0.05
_PAIRS_SHARE = 0.01
_BY_VALUE = ("nonzero", "_unique2", "unique_dim", "unique_consecutive", "_pack_padded_sequence")
_OVER_PAIRS = ("_cdist_forward", "_pdist_forward", "_euclidean_dist")
_SIZED_BY_PYTHON = ("repeat", "new_empty", "new_zeros", "new_ones", "new_full")


def why_not_rescalable(segments: Sequence[Segment], batch: int) -> str | None:
    """Why the segments, which were traced at `batch`, do not tell what another batch runs."""
    ops = [op for segment in segments for op in segment.ops if _is_forward(op)]
    calls = {op.call for op in ops}
    if any(op.call.name in _BY_VALUE and (op.module or op.phase == "forward") for op in ops):
        return "what it runs depends on the values in the batch"
    if any(_pairs_samples(call, batch) for call in calls):
        return "its samples meet each other, so its cost is not in proportion to the batch"
    macs = {call: work_of(call).macs for call in calls}
    written = {call: sum(each.stored_bytes for each in call.outputs) for call in calls}
    unexplained = [pair for segment in segments for pair in _without_batch(segment)]
    unexplained_macs = sum(macs[op.call] for op, _ in unexplained if not _has_batch(op.call.inputs))
    if unexplained_macs > _MACS_SHARE * sum(macs[op.call] for op in ops):
        return "some of its products run on tensors whose batch axis could not be followed"
    may_grow = (op for op, lost in unexplained if lost or any(_may_be_batched(each, batch) for each in op.call.outputs))
    if sum(written[op.call] for op in may_grow) > _BYTES_SHARE * sum(written[op.call] for op in ops):
        return "it makes large tensors whose batch axis could not be followed"
    return None


def pairs_matter(segments: Sequence[Segment]) -> bool:
    """Whether tensors with a row and a column for each sample are large. Masks of that shape cannot be followed."""
    for segment in segments:
        if pairs := sum(each.size_bytes for each in segment.storages if each.batch_power > 1):
            peak = max(map(sum, zip(*live_bytes(segment).values(), strict=True)))
            if pairs > _PAIRS_SHARE * peak:
                return True
    return False


def _is_forward(op: Op) -> bool:
    return op.phase not in ("backward", "optimizer")


def _has_batch(tensors: Sequence[Tensor]) -> bool:
    return any(each.batch_axes for each in tensors)


def _pairs_samples(call: Call, batch: int) -> bool:
    if call.name in _OVER_PAIRS:
        return all(each.batch_axes for each in call.inputs)
    if call.name == "repeat" and (source := call.inputs[0]).batch_axes:
        added = len(call.args["repeats"]) - len(source.shape)
        return batch in (*call.args["repeats"][:added], call.args["repeats"][added + source.batch_axes[0]])
    # At a batch of 1, a product of two batches cannot be told from a sum over one.
    return batch == 1 and call.name in ("mm", "addmm") and all(each.batch_axes for each in call.inputs[-2:])


def _may_be_batched(tensor: Tensor, batch: int) -> bool:
    """The batch leads, or follows the time axis."""
    leading = tensor.shape[: 1 if tensor.shape[:1] == (1,) else 2]
    return not tensor.dtype.startswith("int") and any(size % batch == 0 for size in leading)


def _without_batch(segment: Segment) -> list[tuple[Op, bool]]:
    """Ops whose results have no batch axis and do not come from the weights alone, and whether an input had one."""
    fixed = {index for index, each in enumerate(segment.storages) if each.role in ("weight", "buffer")}
    found = []
    for op in filter(_is_forward, segment.ops):
        call = op.call
        if _has_batch(call.outputs):
            continue
        repeats = call.name in _SIZED_BY_PYTHON or any(each.broadcast_axes for each in call.inputs)
        # FSDP gathers weights into these.
        is_flat_buffer = call.name == "empty" and all(len(each.shape) == 1 for each in call.outputs)
        if is_flat_buffer or (op.reads and fixed.issuperset(op.reads) and not repeats):
            fixed.update(op.writes)
        else:
            found.append((op, any(segment.storages[index].batch_power for index in op.reads)))
    return found
