"""Gradient accumulation: several forward and backward passes for each optimizer step."""

from math import ceil

from runcast.runtimes.context import Context
from runcast.runtimes.graph import Buffer, Graph
from runcast.runtimes.kernels import MemoryBoundKernel
from runcast.runtimes.layout import SHARDS
from runcast.runtimes.parallel.data_parallel import defers_reduction


def accumulate(graph: Graph, context: Context) -> None:
    """Each fresh gradient is added to one that is kept for the whole step, unless its product adds it in place."""
    layout = context.layout
    graph.passes = layout.accumulate
    deferred = defers_reduction(layout, context.training)
    sums: dict[int, tuple[MemoryBoundKernel]] = {}
    for gradient in graph.gradients() if graph.passes > 1 or graph.summed_in_place else ():
        if (born := gradient.born) < 0:
            continue
        if not deferred:  # else its shard is made in the last pass
            gradient.born = -1
        if not graph.summed_in_place:
            size = ceil(gradient.held_bytes)
            add = MemoryBoundKernel("elementwise", 2 * size, size, size // 4 + 1, flops=size // 4, name="add_")
            graph.between_passes += sums.setdefault(size, (add,))
            if SHARDS[layout.shard] < 2:  # sharded gradients have their whole copy already
                graph.buffers.append(Buffer(gradient.size_bytes, "activation", born, born, share=gradient.share))
