"""A serving engine's scans, which update each request's state where it lies in the cache."""

from runcast.runtimes.graph import Graph, Node
from runcast.runtimes.kernels import MemoryBoundKernel
from runcast.trace.work import ScanPass


def update_states_in_place(graph: Graph) -> None:
    """The model's own code copies a state out of the cache, or a new one into it."""
    writer: dict[int, Node] = {}
    new_states: set[int] = set()
    for node in graph.nodes:
        call = node.facts.call
        if call.name == "short_convolution" and isinstance(kernel := node.kernels[-1], MemoryBoundKernel):
            # Its weights and its state are read once for a whole prompt. What is left goes by the tokens.
            size_bytes, elements = call.outputs[0].stored_bytes, kernel.elements
            node.kernels = (MemoryBoundKernel("fused", size_bytes, size_bytes, elements, kernel.dtype, name=call.name),)
        elif call.name == "scan":
            new_states.update(_new_states(graph, node, writer))
        elif call.name == "copy" and not new_states.isdisjoint(node.reads):
            node.kernels, node.reads = (), ()
        for index in node.op.writes:
            writer[index] = node
    for index in new_states:
        if graph.buffers[index].role == "activation":
            graph.buffers[index].size_bytes = 0


def fold_gates(graph: Graph) -> None:
    """The kernel works out each head's gates and step size itself."""
    parts = {node.op.module: node.facts.work.parts[0] for node in graph.nodes if node.facts.call.name == "scan"}
    for node in graph.nodes:
        part = parts.get(node.op.module)
        if not isinstance(part, ScanPass) or part.rule == "mamba":  # Mamba's heads are its channels
            continue
        if node.family in ("elementwise", "copy") and node.facts.elements <= part.batch * part.tokens * part.heads:
            node.kernels = ()


def _new_states(graph: Graph, node: Node, writer: dict[int, Node]) -> tuple[int, ...]:
    """The buffers that the scan leaves its state in. A scan that changes a copy is given the original."""
    args = node.facts.call.args
    if args["gives_state"]:
        return node.op.writes[1:2]
    copy = writer.get(node.reads[2]) if args.get("in_place") else None
    if copy is None or copy.facts.call.name != "clone":
        return ()
    node.reads = (*node.reads[:2], copy.reads[0], *node.reads[3:])
    graph.remove(copy)
    return copy.op.writes
