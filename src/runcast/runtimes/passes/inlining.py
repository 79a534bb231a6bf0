"""A compiler works a cheap result out again in each kernel that uses it, where its inputs are less to read."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from runcast.runtimes.graph import Graph, Node

_CHEAP = ("elementwise", "copy", "fill")


def inline_cheap_results(graph: Graph, fuses: Callable[[Node], bool], needed: set[int]) -> dict[int, set[int]]:
    """Removes the operators whose results only fused ones read, unless they are `needed` in memory.

    Returns, for each such result, the tensors that those kernels read instead.
    """
    readers: dict[int, list[Node]] = defaultdict(list)
    last_write: dict[int, int] = {}
    for at, node in enumerate(graph.nodes):
        for index in node.reads if node.kernels or node.facts.call.name == "operator_boundary" else ():
            readers[index].append(node)
        last_write.update(dict.fromkeys(node.op.writes, at))

    def size(indices: Iterable[int]) -> float:
        return sum(graph.buffers[index].held_bytes for index in indices)

    inlined: dict[int, set[int]] = {}
    for at, node in enumerate(graph.nodes):
        if node.family not in _CHEAP or len(node.op.writes) != 1 or node.collectives or not fuses(node):
            continue
        (index,) = node.op.writes
        result, sources = graph.buffers[index], set().union(*(inlined.get(each, {each}) for each in node.reads))
        is_passing = result.role == "activation" and result.born == at and result.freed < len(graph.nodes)
        is_final = last_write[index] == at and all(last_write.get(each, -1) < at for each in sources)
        is_optional = index not in needed and all(map(fuses, readers[index]))
        if is_passing and is_final and is_optional and size(sources) < result.held_bytes:
            inlined[index] = sources
            node.kernels, node.reads = (), ()
    for index in inlined:
        graph.buffers[index].size_bytes = 0
    return inlined
