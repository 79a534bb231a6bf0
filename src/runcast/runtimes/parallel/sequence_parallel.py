"""What a framework adds to tensor parallelism in training: dividing the rest by tokens, and hiding the exchanges."""

from bisect import bisect_right
from dataclasses import replace

from runcast.runtimes.context import Context
from runcast.runtimes.graph import Background, Graph, scaled_traffic
from runcast.runtimes.kernels import Collective, MemoryBoundKernel


def split_sequences(graph: Graph, context: Context) -> None:
    """Norms and residuals are divided too. Each all-reduce becomes a reduce-scatter and an all-gather."""
    devices = context.layout.tp
    if devices == 1 or not context.training.sequence_parallel or context.trace.options.mode == "generate":
        return
    buffers = graph.buffers
    whole = {
        index
        for index, each in enumerate(buffers)
        if each.share == 1 and each.role == "activation" and each.token_power == 1 and index not in graph.weights
    }
    by_dtensor = context.training.dtensor_sequences
    # Collectives join their parts along the first axis. So DTensor copies what it has gathered into the order of
    # tokens and, with several samples, also what it is about to scatter.
    copies = 2 if (context.trace.options.batch or 1) > 1 else 1
    for node in graph.nodes:
        tensors = node.reads + node.op.writes
        if (
            node.family not in ("matmul", "routing")
            and not whole.isdisjoint(tensors)
            and all(buffers[i].share == 1 for i in tensors)
        ):
            node.kernels = scaled_traffic(node.kernels, 1 / devices)
        if node.collectives:
            if by_dtensor:
                node.before += copies * tuple(_copy_of(each) for each in node.collectives if each.kind == "all_reduce")
            node.collectives = tuple(part for each in node.collectives for part in _scatter_and_gather(each))
    if by_dtensor:  # each layer keeps its gathered input
        forward = (node for node in graph.nodes if node.op.phase == "forward" or node.op.recomputed)
        whole -= {index for node in forward if node.family == "matmul" for index in node.reads}
    for index in whole:
        buffers[index].share = 1 / devices


def _copy_of(collective: Collective) -> MemoryBoundKernel:
    size = collective.size_bytes
    return MemoryBoundKernel("concat", size, size, size // 2, name="cat")


def _scatter_and_gather(collective: Collective) -> tuple[Collective, ...]:
    if collective.kind != "all_reduce":
        return (collective,)
    return replace(collective, kind="reduce_scatter"), replace(collective, kind="all_gather")


def overlap_layers(graph: Graph, context: Context) -> None:
    """In the backward pass, an input's gradient is reduced while the weight's is worked out.

    With `overlap_tp`, a scatter runs behind the product that feeds it, and a gather behind the one that it feeds.
    """
    framework = context.training
    pipelines_products = framework.overlap_tp and framework.sequence_parallel
    if context.layout.tp == 1 or not (framework.overlaps_layers or pipelines_products):
        return
    products = [at for at, node in enumerate(graph.nodes) if node.family == "matmul" and node.kernels]
    for position, node in enumerate(graph.nodes):
        following = bisect_right(products, position)
        if not node.collectives or not following:
            continue
        is_backward = node.op.phase == "backward" and not node.op.recomputed
        awaited = []
        for order, each in enumerate(node.collectives):
            is_sum = each.kind in ("all_reduce", "reduce_scatter")
            if is_sum and (pipelines_products or (is_backward and order == 0)):
                product = products[following - 1]
            elif each.kind == "all_gather" and pipelines_products and following < len(products):
                product = products[following]
            else:
                awaited.append(each)
                continue
            graph.background.append(Background([(product - 1, each)], product))
        node.collectives = tuple(awaited)
