"""A compiler works out equal operators on the same tensors once, such as autocast's casts for each reader."""

from collections.abc import Callable, Hashable
from functools import lru_cache

from runcast.runtimes.graph import Graph, Node
from runcast.trace.trace import Call, Tensor

_SHARED_FAMILIES = ("elementwise", "copy", "reduce")


def share_common_results(graph: Graph, is_compiled: Callable[[Node], bool]) -> None:
    """The backward pass may use a result of the forward pass, but a checkpoint's second run shares none."""
    last_write = {index: at for at, node in enumerate(graph.nodes) for index in node.op.writes}
    firsts: dict[Hashable, Node] = {}
    same: dict[int, int] = {}
    versions: dict[int, int] = {}  # of each tensor: the position that last wrote it so far
    phase = ""
    for at, node in enumerate(graph.nodes):
        if node.op.phase != phase and node.op.phase != "backward":
            firsts.clear()
        phase = node.op.phase
        if same and not same.keys().isdisjoint(node.reads):
            node.reads = tuple(same.get(index, index) for index in node.reads)
        read_versions = tuple(map(versions.get, node.reads))
        versions.update(dict.fromkeys(node.op.writes, at))
        if not (is_compiled(node) and _may_share(graph, node)):
            continue
        (index,) = node.op.writes
        result = graph.buffers[index]
        if not (
            result.born == at == last_write[index] and result.role == "activation" and result.freed < len(graph.nodes)
        ):
            continue
        key = _without_marks(node.facts.call), node.reads, read_versions, node.op.recomputed
        if (first := firsts.setdefault(key, node)) is not node:
            kept = graph.buffers[first.op.writes[0]]
            same[index], kept.freed = first.op.writes[0], max(kept.freed, result.freed)
            node.kernels, node.reads, result.size_bytes = (), (), 0


def _may_share(graph: Graph, node: Node) -> bool:
    """A trace does not say which part of a tensor a view covers, so the operator must read whole ones."""
    if node.family not in _SHARED_FAMILIES or node.collectives or len(node.op.writes) != 1:
        return False
    sizes = zip(node.reads, node.facts.input_bytes, strict=False)
    return bool(node.kernels and node.reads) and all(size >= graph.buffers[index].size_bytes for index, size in sizes)


@lru_cache(maxsize=4096)
def _without_marks(call: Call) -> Hashable:
    """The two passes mark the batch and token axes of one tensor differently."""
    values = (*call.args.values(), *call.outputs)
    return call.name, call.overload, repr([each[:4] if isinstance(each, Tensor) else each for each in values])
