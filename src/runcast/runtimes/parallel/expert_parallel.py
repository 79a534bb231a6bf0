"""Expert parallelism: each device holds whole experts, and tokens travel to them and back."""

from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from math import ceil
from typing import Any

from runcast.base.errors import RuncastError
from runcast.runtimes.context import Context
from runcast.runtimes.eager import among_experts
from runcast.runtimes.graph import Graph, Node, runs_experts, scaled_traffic
from runcast.runtimes.kernels import Kernel, Matmul
from runcast.runtimes.layout import Layout, must_divide
from runcast.trace.work import GroupedProduct


def spread_experts(graph: Graph, context: Context) -> None:
    if (layout := context.layout).ep == 1:
        return
    grouped = [node for node in graph.nodes if runs_experts(node.facts.work)]
    check_ep(layout, context.trace.name, has_experts=bool(grouped))
    spread = expert_spread(layout)
    modules = {node.op.module for node in grouped}
    for node in grouped:
        node.kernels = _own_experts(node.kernels, node.facts.work.parts[0], layout)
    trained_bytes = _gradient_bytes(graph)
    for buffer in graph.buffers:
        if buffer.name.rpartition(".")[0] in modules:
            buffer.share = 1 / max(layout.ep, layout.tp)
            graph.spread[buffer.name] = spread
    if trained_bytes:
        _scale_update(graph, _gradient_bytes(graph) / trained_bytes)
    if spread > 1 and not context.fuses_experts:
        for _, run in groupby(grouped, lambda node: (node.op.module, node.op.phase, node.op.recomputed)):
            _add_all_to_all(list(run), layout)


def _gradient_bytes(graph: Graph) -> float:
    return sum(each.held_bytes for each in graph.buffers if each.role == "gradient")


def _scale_update(graph: Graph, share: float) -> None:
    """The optimizer was traced for all the experts. Its scratch memory is sized later, by what the device holds."""
    for node in graph.nodes[graph.backward_end() + 1 :]:
        node.kernels = scaled_traffic(node.kernels, share)


def check_ep(layout: Layout, model_name: str, *, has_experts: bool) -> None:
    if layout.ep > 1 and not has_experts:
        raise RuncastError(f"ep spreads the experts of a mixture, and {model_name} has none that run together.")
    if layout.ep % layout.tp and layout.tp % layout.ep:
        raise RuncastError(f"one of ep={layout.ep} and tp={layout.tp} must divide the other.")


def expert_spread(layout: Layout) -> int:
    """How many replicas hold different experts, and bring their own tokens to them.

    The ranks of tp do not count: they see the same tokens, and have divided each expert already.
    """
    return max(1, layout.ep // layout.tp)


@lru_cache(maxsize=1024)
def _own_experts(kernels: tuple[Kernel, ...], part: GroupedProduct, layout: Layout) -> tuple[Kernel, ...]:
    """The kernels of a grouped product, for one device's experts and the tokens that reach them."""
    must_divide("ep", layout.ep, part.groups, "experts")
    rows = ceil(getattr(part, part.split) * expert_spread(layout) / layout.ep)
    own = among_experts(replace(part, groups=part.groups // layout.ep, **{part.split: rows}))
    sizes: dict[str, Any] = {"m": own.m, "n": own.n, "k": own.k}
    axis = "m" if part.split == "n" else "n"
    sizes[axis] = ceil(sizes[axis] / max(1, layout.tp // layout.ep))
    return tuple(replace(each, batch=own.batch, **sizes) if isinstance(each, Matmul) else each for each in kernels)


def _add_all_to_all(products: list[Node], layout: Layout) -> None:
    """Sends the tokens to a layer's experts before its first product, and back after its last."""
    # The first product reads one row, or one column, for each routed token.
    rows = next(each for each in products[0].facts.inputs if len(each.shape) == 2)
    exchange = layout.collective("all_to_all", rows.stored_bytes / layout.tp, "ep")
    products[0].before += (exchange,)
    products[-1].collectives += (exchange,)
