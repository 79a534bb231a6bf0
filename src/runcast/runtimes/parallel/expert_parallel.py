"""Expert parallelism: each device holds whole experts, and tokens travel to them and back."""

from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from math import ceil
from typing import Any

from runcast.base.errors import RuncastError
from runcast.runtimes.context import Context
from runcast.runtimes.eager import among_experts
from runcast.runtimes.graph import Graph, Node
from runcast.runtimes.kernels import Kernel, Matmul
from runcast.runtimes.layout import Layout, must_divide
from runcast.trace.work import GroupedProduct


def spread_experts(graph: Graph, context: Context) -> None:
    if (layout := context.layout).ep == 1:
        return
    grouped = [node for node in graph.nodes if any(isinstance(each, GroupedProduct) for each in node.facts.work.parts)]
    if not grouped:
        raise RuncastError(f"ep spreads the experts of a mixture, and {context.trace.name} has none that run together.")
    if layout.ep % layout.tp and layout.tp % layout.ep:
        raise RuncastError(f"one of ep={layout.ep} and tp={layout.tp} must divide the other.")
    # The ranks of tp see the same tokens, and have divided each expert already. The other ranks bring their own.
    others = max(1, layout.ep // layout.tp)
    modules = {node.op.module for node in grouped}
    for node in grouped:
        node.kernels = _local(node.kernels, node.facts.work.parts[0], layout)
    for buffer in graph.buffers:
        if buffer.name.rpartition(".")[0] in modules:
            buffer.share = 1 / max(layout.ep, layout.tp)
            graph.spread[buffer.name] = others
    if others > 1:
        for _, run in groupby(grouped, lambda node: (node.op.module, node.op.phase, node.op.recomputed)):
            _exchange(list(run), context)


@lru_cache(maxsize=1024)
def _local(kernels: tuple[Kernel, ...], part: GroupedProduct, layout: Layout) -> tuple[Kernel, ...]:
    must_divide("ep", layout.ep, part.groups, "experts")
    rows = ceil(getattr(part, part.split) * max(1, layout.ep // layout.tp) / layout.ep)
    own = among_experts(replace(part, groups=part.groups // layout.ep, **{part.split: rows}))
    sizes: dict[str, Any] = {"m": own.m, "n": own.n, "k": own.k}
    axis = "m" if part.split == "n" else "n"
    sizes[axis] = ceil(sizes[axis] / max(1, layout.tp // layout.ep))
    return tuple(replace(each, batch=own.batch, **sizes) if isinstance(each, Matmul) else each for each in kernels)


def _exchange(products: list[Node], context: Context) -> None:
    """There and back. The first product of a run reads one row, or one column, for each routed token."""
    rows = next(each for each in products[0].facts.inputs if len(each.shape) == 2)
    product = next(each for each in products[0].facts.work.parts if isinstance(each, GroupedProduct))
    layout, share = context.layout, 1.0
    if context.training.sends_tokens_once and (tokens := sum(context.trace.options.lengths) / layout.cp):
        chosen, nodes = getattr(product, product.split) / tokens, ceil(layout.ep / context.target.node_devices)
        places = nodes if nodes > 1 else layout.ep
        share = min(1, places * (1 - (1 - 1 / places) ** chosen) / chosen)
    exchange = layout.collective("all_to_all", share * rows.stored_bytes / layout.tp, "ep")
    products[0].before += (exchange,)
    products[-1].collectives += (exchange,)
