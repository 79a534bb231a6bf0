"""The tensors that take the most memory at a script's peak."""

from collections import Counter
from dataclasses import dataclass, replace

from runcast.runtimes.passes.what_if.editing import untouched_activations
from runcast.step.step import Step
from runcast.trace.blocks import across_blocks
from runcast.trace.lifetimes import live_bytes
from runcast.trace.trace import Segment

_LISTED = 6
_HELD_AS = {"weight": "parameter", "gradient": "gradient of", "optimizer": "optimizer state of"}


@dataclass(frozen=True, slots=True)
class HeldTensors:
    """Equal tensors from one place."""

    size_bytes: int  # of them all
    count: int
    shape: tuple[int, ...] | None  # None where they were made before the step, and are no parameter's
    dtype: str
    what: str  # the operator that made them, "gradient", or whose state they are
    module: str = ""  # that ran the operator, with "*" for the number of a block
    line: str | None = None  # of the script, such as "model.py:52"


def largest_tensors(step: Step) -> tuple[HeldTensors, ...]:
    pairs = zip(step.trace.segments, step.lowered.lifetimes, strict=False)
    segment, lifetimes = max(pairs, key=lambda pair: pair[1].live_bytes().sum(axis=0).max())
    peak = int(lifetimes.live_bytes().sum(axis=0).argmax())
    # What a compiler fuses away is in the trace, and not among the lifetimes.
    sizes = Counter(lifetimes.size_bytes[(lifetimes.born <= peak) & (peak <= lifetimes.freed)].tolist())
    if lifetimes.positions != len(segment.ops):
        totals = list(map(sum, zip(*live_bytes(segment).values(), strict=True)))
        peak = totals.index(max(totals))
    shapes = {each.name: each.shape for each in step.trace.parameters}
    counts: Counter[HeldTensors] = Counter()
    growth_line = step.trace.loop.memory_outlook.growth_line if step.trace.loop else ""
    leftovers, kept_bytes = untouched_activations(segment) if growth_line else set(), 0
    is_engines = bool(step.trace.job_options)  # it keeps the state in partitions of its own, which the trace lacks
    for index, storage in enumerate(segment.storages):
        if is_engines and storage.role in _HELD_AS:
            continue
        if storage.born <= peak <= max(storage.freed, 0) and storage.size_bytes and sizes[storage.size_bytes]:
            sizes[storage.size_bytes] -= 1
            if index in leftovers:
                kept_bytes += storage.size_bytes
            else:
                counts[_described(segment, index, shapes.get(storage.name))] += 1
    held = [replace(one, size_bytes=one.size_bytes * count, count=count) for one, count in counts.items()]
    if is_engines:
        memory = step.memory
        state = {
            "weights": memory.weights_bytes,
            "gradients": memory.gradients_bytes,
            "optimizer state": memory.optimizer_bytes,
        }
        held += [HeldTensors(size_bytes, 1, None, "", what) for what, size_bytes in state.items() if size_bytes]
    if kept_bytes:
        held.append(HeldTensors(kept_bytes, 1, None, "", "kept from earlier iterations", line=growth_line))
    return tuple(sorted(held, key=lambda each: -each.size_bytes)[:_LISTED])


def _described(segment: Segment, index: int, parameter_shape: tuple[int, ...] | None) -> HeldTensors:
    storage = segment.storages[index]
    one = HeldTensors(storage.size_bytes, 1, parameter_shape, storage.dtype, f"{storage.role}, made earlier")
    if storage.name and storage.role in _HELD_AS:
        return replace(one, what=f"{_HELD_AS[storage.role]} {across_blocks(storage.name)}")
    if not 0 <= storage.born < len(segment.ops):
        return one
    maker = segment.ops[storage.born]
    if len(segment.ops) == 1 and storage.role == "weight":
        return replace(one, dtype="", what="all that the setting up holds", line=maker.line or None)
    if index not in maker.writes:
        return replace(one, line=maker.line or None)
    return replace(
        one,
        shape=maker.call.outputs[maker.writes.index(index)].shape,
        what="gradient" if maker.phase == "backward" and not maker.recomputed else maker.call.name.strip("_"),
        module=across_blocks(f"{maker.module}.").removesuffix("."),
        line=maker.line or None,
    )
