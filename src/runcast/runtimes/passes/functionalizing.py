"""A compiler gives an operator that works in place a result of its own, so that either value can be kept or remade."""

from collections.abc import Callable
from dataclasses import replace

from runcast.runtimes.graph import Graph, Node


def functionalize(graph: Graph, is_compiled: Callable[[Node], bool]) -> None:
    """For the activations of a forward pass that has a backward one. Autograd lets none read an overwritten value."""
    if not any(node.op.phase == "backward" for node in graph.nodes):
        return
    latest: dict[int, int] = {}
    for at, node in enumerate(graph.nodes):
        if latest and not latest.keys().isdisjoint(node.reads):
            node.reads = tuple(latest.get(index, index) for index in node.reads)
        traced = node.op.writes
        if latest and not latest.keys().isdisjoint(traced):
            node.op = node.op._replace(writes=tuple(latest.get(index, index) for index in traced))
        if not (is_compiled(node) and _overwrites_an_activation(graph, node, at)):
            continue
        old = graph.buffers[node.op.writes[0]]
        latest[traced[0]] = len(graph.buffers)
        node.op = node.op._replace(writes=(len(graph.buffers),))
        graph.buffers.append(replace(old, born=at))
        old.freed = at


def _overwrites_an_activation(graph: Graph, node: Node, at: int) -> bool:
    if node.op.phase != "forward" or node.family != "elementwise" or not node.kernels or len(node.op.writes) != 1:
        return False
    buffer = graph.buffers[node.op.writes[0]]
    is_passing = buffer.role == "activation" and 0 <= buffer.born < at <= buffer.freed < len(graph.nodes)
    return is_passing and node.facts.output_bytes[0] >= buffer.size_bytes
