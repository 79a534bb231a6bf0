"""Checkpointing on a trace that was made without it: parts of the forward pass run again in the backward pass."""

from dataclasses import replace
from itertools import groupby

from runcast.base.errors import RuncastError
from runcast.runtimes.block_spans import spans_of
from runcast.runtimes.context import Context
from runcast.runtimes.graph import Graph, Node


def recompute(graph: Graph, context: Context) -> None:
    if (what := context.training.recompute) == "none":
        return
    if any(node.op.recomputed for node in graph.nodes):
        raise RuncastError(f"{context.trace.name} was traced with checkpointing already. Leave recompute out.")
    spans = spans_of(graph).values()
    regions = [range(each.forward[0], each.forward[1] + 1) for each in spans] if what == "full" else _attention(graph)
    if not regions:
        missing = "repeated blocks" if what == "full" else "attention"
        raise RuncastError(f'recompute "{what}" needs {missing}, and {context.trace.name} has none.')
    _repeat(graph, regions, whole=what == "full" and context.training.recomputes_whole_blocks)


def _attention(graph: Graph) -> list[range]:
    """A fused kernel, or the operators from the product that makes the scores to the one that uses them."""
    found: list[range] = []
    forward = [(at, node) for at, node in enumerate(graph.nodes) if node.op.phase == "forward"]
    for _, run in groupby(forward, lambda each: each[1].op.module.removesuffix(".attn_dropout")):
        scored = [
            at
            for at, node in run
            if node.family == "attention"
            or (node.family == "matmul" and any(graph.buffers[i].token_power > 1 for i in node.reads + node.op.writes))
        ]
        found += [range(scored[0], scored[-1] + 1)] if scored else []
    return found


def _repeat(graph: Graph, regions: list[range], *, whole: bool) -> None:
    nodes, buffers, turn = graph.nodes, graph.buffers, graph.forward_end()
    last_forward: dict[int, int] = {}
    readers: dict[int, list[int]] = {}  # in the backward pass
    for at, node in enumerate(nodes):
        for index in node.reads + node.op.writes:
            if node.op.phase == "forward":
                last_forward[index] = at
            else:
                readers.setdefault(index, []).append(at)
    inserted: dict[int, list[Node]] = {}
    again: list[tuple[int, int]] = []  # a copied buffer, and where its forward-pass original is last used
    for region in regions:
        made = {index for at in region for index in nodes[at].op.writes if buffers[index].born >= region.start}
        # Autograd also holds tensors that no recorded operator reads, such as a dropout's mask.
        saved = {
            index for index in made if last_forward[index] < region.stop and turn < buffers[index].freed < len(nodes)
        }
        if not (read := saved & readers.keys()):
            continue
        start = min(readers[index][0] for index in read)
        end = max(readers[index][-1] for index in read)
        stop = region.stop if whole else 1 + max(buffers[index].born for index in saved)
        twin = {index: len(buffers) + number for number, index in enumerate(sorted(made))}
        for index in twin:
            buffers.append(replace(buffers[index], born=-2, freed=buffers[index].freed if index in saved else -2))
            if index in graph.weights:
                graph.weights[twin[index]] = graph.weights[index]
        for node in nodes[region.start : stop]:
            reads, writes = (tuple(twin.get(index, index) for index in each) for each in (node.reads, node.op.writes))
            op = node.op._replace(phase="backward", recomputed=True, reads=reads, writes=writes)
            inserted.setdefault(start, []).append(replace(node, op=op, reads=reads))
            for index in reads:  # the region's inputs are what is kept
                if index < len(buffers) - len(twin):
                    buffers[index].freed = max(buffers[index].freed, end)
        for index in saved:
            again.append((index, last_forward[index]))
            for at in readers.get(index, ()):
                nodes[at].reads = tuple(twin[index] if each == index else each for each in nodes[at].reads)
    for index, at in again:
        buffers[index].freed = at
    _insert(graph, inserted)


def _insert(graph: Graph, inserted: dict[int, list[Node]]) -> None:
    """A lifetime that is marked -2 is set by the inserted nodes."""
    nodes: list[Node] = []
    moved = []
    for at, node in enumerate(graph.nodes):
        nodes += inserted.get(at, ())
        moved.append(len(nodes))
        nodes.append(node)
    moved.append(len(nodes))
    for buffer in graph.buffers:
        buffer.born, buffer.freed = (moved[at] if at >= 0 else at for at in (buffer.born, buffer.freed))
    for at, node in enumerate(nodes):
        for index in node.reads + node.op.writes if node.op.recomputed else ():
            buffer = graph.buffers[index]
            buffer.born, buffer.freed = at if buffer.born == -2 else buffer.born, max(buffer.freed, at)
    for buffer in graph.buffers:
        if buffer.born == -2:  # past the point where the recomputation stops
            buffer.size_bytes, buffer.born, buffer.freed = 0, 0, 0
    graph.nodes = nodes
