"""Gradient accumulation: several micro-batches for each optimizer step."""

from functools import lru_cache
from math import ceil

from runcast.runtimes.context import Context
from runcast.runtimes.graph import Buffer, Graph
from runcast.runtimes.kernels import Collective, MemoryBoundKernel
from runcast.runtimes.parallel.sharding import sharding_of


def accumulate(graph: Graph, context: Context) -> None:
    """Each fresh gradient is added to one that is kept for the whole step, unless its product adds it in place."""
    graph.num_micro_batches = context.layout.accumulate
    if graph.num_micro_batches == 1 and not graph.summed_in_place:
        return
    sharding = sharding_of(context.layout, context.training)
    offloaded_bytes = 0.0
    for gradient in graph.gradients():
        born = gradient.born
        if born < 0:
            continue
        if not sharding.defers_reduction:  # or its shard is made in the last micro-batch
            gradient.born = -1
        if gradient.on_host:
            offloaded_bytes += gradient.size_bytes * gradient.share
        if graph.summed_in_place or gradient.on_host:
            continue
        graph.between_micro_batches += (gradient_addition(ceil(gradient.held_bytes)),)
        if sharding.zero_stage < 2:  # sharded gradients have their whole copy already
            graph.buffers.append(Buffer(gradient.size_bytes, "activation", born, born, share=gradient.share))
    if offloaded_bytes:  # the sum so far comes to the device for each addition, and goes back
        graph.between_micro_batches += (Collective("offload", ceil(2 * offloaded_bytes), context.layout.devices),)


@lru_cache(maxsize=256)
def gradient_addition(size_bytes: int) -> MemoryBoundKernel:
    """The kernel that adds a fresh gradient to the one that is kept."""
    elements = size_bytes // 4
    return MemoryBoundKernel("elementwise", 2 * size_bytes, size_bytes, elements + 1, flops=elements, name="add_")
