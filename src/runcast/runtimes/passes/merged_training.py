"""Linear layers that read the same input, trained as one: a product forward, and one for each of the two gradients."""

from dataclasses import replace
from functools import cache

from runcast.runtimes.context import Context
from runcast.runtimes.graph import Graph, Node
from runcast.runtimes.kernels import Kernel, Matmul


def merge_trained_projections(graph: Graph, context: Context) -> None:
    if not context.training.merges_projections or context.trace.options.mode != "train":
        return
    by_input: dict[tuple[int, str], str] = {}
    leader_of: dict[str, str] = {}
    width: dict[str, int] = {}
    first: dict[tuple[str, bool, str], tuple[Node, str]] = {}
    for node in graph.nodes:
        if len(node.kernels) != 1 or not isinstance(kernel := node.kernels[0], Matmul) or kernel.batch > 1:
            continue
        module, weighted = node.op.module, graph.weight_factor(node) is not None
        if weighted and (node.op.phase == "forward" or node.op.recomputed):
            source = (node.reads[node.facts.factors[0]], module.rpartition(".")[0])
            leader_of[module], width[module], role, axis = by_input.setdefault(source, module), kernel.n, "output", "n"
        elif module in leader_of:
            role, axis = ("input", "k") if weighted else ("weight", "m" if kernel.m == width[module] else "n")
        else:
            continue
        leader, axis = first.setdefault((leader_of[module], node.op.recomputed, role), (node, axis))
        if leader.op.module != module:
            leader.kernels, node.kernels = _widened(leader.kernels[0], axis, width[module]), ()


@cache
def _widened(kernel: Matmul, axis: str, by: int) -> tuple[Kernel, ...]:
    return (replace(kernel, **{axis: getattr(kernel, axis) + by}),)
