"""FSDP's weights: each device holds a shard, and gathers one unit at a time, a unit ahead of the one that runs.

Each repeated block is a unit. The weights outside them are the root's, which stays gathered, unless the framework makes
a unit of each. A pipeline's stage stays gathered whole.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import ceil
from typing import NamedTuple

from runcast.runtimes.block_spans import spans_of
from runcast.runtimes.context import Context
from runcast.runtimes.graph import Background, Buffer, Graph
from runcast.runtimes.kernels import Collective, MemoryBoundKernel
from runcast.runtimes.parallel.sharding import Holders, gathered_share, sharding_of
from runcast.runtimes.training_facts import TrainingFacts
from runcast.trace.blocks import block_of

# Collectives, each with the position of the node after which it starts.
Positioned = list[tuple[int, Collective]]
# The bytes that are gathered for each unit, by the devices that hold them.
_UnitSizes = dict[str, dict[Holders, float]]

_ROOT = ""


class Casts(NamedTuple):
    forward: tuple[MemoryBoundKernel, ...]
    backward: tuple[MemoryBoundKernel, ...]


class _FirstReads(NamedTuple):
    """The position at which each unit is first needed in each direction, in that order."""

    forward: dict[str, int]
    backward: dict[str, int]


def gather_weights(graph: Graph, holders: Mapping[str, Holders], context: Context) -> Positioned:
    """Divides the weights, and adds the forward pass's gathers. Returns those of the backward pass."""
    sharding = sharding_of(context.layout, context.training)
    stays_gathered, from_host = sharding.keeps_weights_gathered, sharding.offloads_weights
    sizes = _divide_weights(graph, holders, context)
    reads = _first_reads(graph, context.training)
    if forward := _gathers(reads.forward, sizes, from_host=from_host):
        (_, awaited), *prefetched = forward
        graph.nodes[0].collectives += (awaited,)
        graph.background.append(Background(prefetched, graph.forward_end(), every_micro_batch=not stays_gathered))

    unit_bytes = {unit: sum(size.values()) for unit, size in sizes.items()}
    if stays_gathered:
        graph.buffers.append(_whole_weights(sum(unit_bytes.values()), 0, graph.backward_end()))
        return []
    graph.buffers += _gathered_buffers(graph, unit_bytes, reads)
    undivided_bytes = sum(size for unit in sizes.values() for group, size in unit.items() if group.shards == 1)
    casts = undivided_casts(0 if from_host else undivided_bytes)
    graph.nodes[0].before += casts.forward
    graph.nodes[graph.backward_end()].before += casts.backward
    return _gathers(reads.backward, sizes, from_host=from_host)


def _unit_of(parameter: str, framework: TrainingFacts) -> str:
    return block_of(parameter) or (parameter if framework.wraps_head_alone else _ROOT)


def _divide_weights(graph: Graph, holders: Mapping[str, Holders], context: Context) -> _UnitSizes:
    framework, cast = context.training, gathered_share(context.trace.options, context.training)
    on_host = sharding_of(context.layout, framework).offloads_weights
    sizes: _UnitSizes = defaultdict(lambda: defaultdict(float))
    for index, source in graph.weights.items():
        buffer = graph.buffers[index]
        if index != source:  # the gathered copy takes the place of autocast's
            buffer.size_bytes = 0
            continue
        group = holders[buffer.name]
        is_narrowed = framework.always_fsdp and buffer.narrowed * cast < 1
        if group.shards > 1 or is_narrowed or on_host:
            sizes[_unit_of(buffer.name, framework)][group] += buffer.held_bytes * buffer.narrowed * cast
            buffer.share /= group.shards
            buffer.on_host = on_host
    return sizes


def _first_reads(graph: Graph, framework: TrainingFacts) -> _FirstReads:
    reads = _FirstReads({}, {})
    for position, node in enumerate(graph.nodes):
        for name in _weights_read(graph, node.reads):
            unit = _unit_of(name, framework)
            if node.op.phase == "forward":
                reads.forward.setdefault(unit, position)
            elif node.op.phase == "backward" and block_of(unit):  # the others are still gathered
                reads.backward.setdefault(unit, position)
    return reads


def _weights_read(graph: Graph, reads: tuple[int, ...]) -> list[str]:
    return [graph.buffers[graph.weights[index]].name for index in reads if index in graph.weights]


def _gathers(first_reads: dict[str, int], sizes: _UnitSizes, *, from_host: bool) -> Positioned:
    """Each unit is gathered once the one before it has started."""
    gathers: Positioned = []
    start = min(first_reads.values(), default=0)
    for unit, first_read in first_reads.items():
        for group, size_bytes in sizes[unit].items():
            if from_host:
                gathers.append((start, Collective("offload", ceil(size_bytes / group.shards), group.shards)))
            gathers += [(start, each) for each in group.among_shards("all_gather", size_bytes)]
        start = first_read
    return gathers


def undivided_casts(narrow_bytes: float) -> Casts:
    """With no collective to do it, kernels narrow the weights twice a pass, and widen and average the gradients."""
    if not (size := ceil(narrow_bytes)):
        return Casts((), ())
    narrowing = MemoryBoundKernel("elementwise", 2 * size, size, size // 2, name="_to_copy")
    widening = MemoryBoundKernel("elementwise", size, 2 * size, size // 2, name="_to_copy")
    averaging = MemoryBoundKernel("elementwise", 2 * size, 2 * size, size // 2, flops=size // 2, name="div")
    return Casts(forward=(narrowing,), backward=(narrowing, widening, averaging))


def _whole_weights(size_bytes: float, born: int, freed: int) -> Buffer:
    return Buffer(size_bytes, "weight", born, freed)


def _gathered_buffers(graph: Graph, unit_bytes: dict[str, float], reads: _FirstReads) -> Iterator[Buffer]:
    """The whole weights that are held at a time: the block that runs, the next one, and the units outside them."""
    end = graph.backward_end()
    two_blocks = sum(sorted(size for unit, size in unit_bytes.items() if block_of(unit))[-2:])
    if _ROOT in unit_bytes:
        yield _whole_weights(unit_bytes[_ROOT] + two_blocks, 0, end)
        return

    outer_units = {unit: position for unit, position in reads.forward.items() if not block_of(unit)}
    forward_start = min((position for unit, position in reads.forward.items() if block_of(unit)), default=end)
    forward_end = min((each for each in outer_units.values() if each > forward_start), default=graph.forward_end())
    backward_start = min(reads.backward.values(), default=end)
    backward_end = max((span.backward.last for span in spans_of(graph).values() if span.backward), default=end)
    yield _whole_weights(two_blocks, 0, forward_end)
    yield _whole_weights(two_blocks, backward_start, backward_end)
    if backward_end < end:  # the first block's gradients are still on their way
        yield _whole_weights(two_blocks / 2, backward_end + 1, end)

    last_reads = {
        name: position
        for position, node in enumerate(graph.nodes[: end + 1])
        for name in _weights_read(graph, node.reads)
    }
    for unit, first_read in outer_units.items():
        size_bytes, is_embedding = unit_bytes.get(unit, 0), first_read < forward_start
        if is_embedding and last_reads[unit] > forward_start:  # tied to the head
            yield _whole_weights(size_bytes, first_read, end)
            continue
        yield _whole_weights(size_bytes, first_read, last_reads[unit])
        if is_embedding and backward_end < end:  # gathered for its backward pass, which does not read it
            yield _whole_weights(size_bytes, backward_end + 1, end)
