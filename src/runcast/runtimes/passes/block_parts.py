"""The parts of a block that can be recomputed alone, found by what they run and not by their names."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

from runcast.runtimes.graph import Graph, Node, runs_experts
from runcast.trace.blocks import block_of

_NORMS = ("rsqrt", "native_layer_norm", "rms_norm")
_FEED_FORWARD_FAMILIES = ("matmul", "elementwise", "copy", "allocate", "random", "fill")

_Part = list[tuple[int, Node]]


class Region(NamedTuple):
    positions: range
    drops_result: bool = False  # what it hands on is not kept for the backward pass either


def regions_of(graph: Graph, module: str) -> list[Region]:
    """`module` is one of `RECOMPUTABLE`."""
    if module == "core-attn":
        return list(_attention(graph))
    return [region for part in _parts(graph) if (region := _FINDERS[module](part))]


def _forward(graph: Graph) -> _Part:
    return [(at, node) for at, node in enumerate(graph.nodes) if node.op.phase == "forward"]


def _attention(graph: Graph) -> Iterator[Region]:
    """A fused kernel, or the operators from the product that makes the scores to the one that uses them."""
    for _, run in groupby(_forward(graph), lambda each: each[1].op.module.removesuffix(".attn_dropout")):
        scored = [
            at
            for at, node in run
            if node.family == "attention"
            or (node.family == "matmul" and any(graph.buffers[i].token_power > 1 for i in node.reads + node.op.writes))
        ]
        if scored:
            yield Region(range(scored[0], scored[-1] + 1))


def _parts(graph: Graph) -> Iterator[_Part]:
    """The forward pass of each module that a block holds directly."""

    def child(each: tuple[int, Node]) -> tuple[str, str]:
        block = block_of(path := each[1].op.module)
        return block, path.removeprefix(block).removeprefix(".").partition(".")[0]

    return (list(run) for (block, name), run in groupby(_forward(graph), child) if block and name)


def _whole(part: _Part) -> range:
    return range(part[0][0], part[-1][0] + 1)


def _expert_products(part: _Part) -> list[int]:
    return [at for at, node in part if runs_experts(node.facts.work)]


def _norm(part: _Part) -> Region | None:
    if any(node.facts.call.name in _NORMS for _, node in part) and all(node.family != "matmul" for _, node in part):
        return Region(_whole(part), drops_result=True)
    return None


def _up_projections(part: _Part) -> Region | None:
    """In latent attention: from the first product that reads an inner norm's result, up to attention itself."""
    norms = {node.op.module for _, node in part if node.facts.call.name in _NORMS}
    normed = {index for _, node in part if node.op.module in norms for index in node.op.writes}
    start = next((at for at, node in part if node.family == "matmul" and not normed.isdisjoint(node.reads)), None)
    stop = next((at for at, node in part if node.family == "attention"), None)
    if start is None or stop is None or start > stop:
        return None
    return Region(range(start, stop), drops_result=True)


def _feed_forward(part: _Part) -> Region | None:
    families = {node.family for _, node in part}
    is_dense = "matmul" in families and families.issubset(_FEED_FORWARD_FAMILIES) and not _expert_products(part)
    return Region(_whole(part)) if is_dense else None


def _mixture(part: _Part) -> Region | None:
    return Region(_whole(part)) if _expert_products(part) else None


def _experts_activation(part: _Part) -> Region | None:
    products = _expert_products(part)
    return Region(range(products[-2] + 1, products[-1]), drops_result=True) if len(products) > 1 else None


_FINDERS: dict[str, Callable[[_Part], Region | None]] = {
    "layernorm": _norm,
    "mla-up-proj": _up_projections,
    "mlp": _feed_forward,
    "moe": _mixture,
    "moe-act": _experts_activation,
}
