"""Checkpointing on a trace that was made without it: parts of the forward pass run again in the backward pass."""

from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from runcast.base.errors import RuncastError
from runcast.runtimes.block_spans import spans_of
from runcast.runtimes.context import Context
from runcast.runtimes.graph import Graph, Node

_UNSET = -2  # the start or end of a lifetime that the inserted nodes will set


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


class _Uses(NamedTuple):
    """By buffer, the positions of the nodes that touch it."""

    last_forward: dict[int, int]
    backward: dict[int, list[int]]


def _uses(graph: Graph) -> _Uses:
    uses = _Uses({}, {})
    for at, node in enumerate(graph.nodes):
        for index in node.reads + node.op.writes:
            if node.op.phase == "forward":
                uses.last_forward[index] = at
            else:
                uses.backward.setdefault(index, []).append(at)
    return uses


def _repeat(graph: Graph, regions: list[range], *, whole: bool) -> None:
    """Unless a region is repeated `whole`, it stops once it has all that the backward pass needs."""
    nodes, buffers, uses, forward_end = graph.nodes, graph.buffers, _uses(graph), graph.forward_end()
    inserted: dict[int, list[Node]] = {}  # by the position that they go before
    no_longer_kept: set[int] = set()
    for region in regions:
        made = {index for at in region for index in nodes[at].op.writes if buffers[index].born >= region.start}
        # Autograd also holds tensors that no recorded operator reads, such as a dropout's mask.
        inner = (index for index in made if uses.last_forward[index] < region.stop)
        saved = {index for index in inner if forward_end < buffers[index].freed < len(nodes)}
        needed_at = [at for index in saved for at in uses.backward.get(index, ())]
        if not needed_at:
            continue
        stop = region.stop if whole else 1 + max(buffers[index].born for index in saved)
        copy_of = _copy_buffers(graph, made, saved)
        again = [_run_again(node, copy_of) for node in nodes[region.start : stop]]
        inserted.setdefault(min(needed_at), []).extend(again)
        for index in {index for node in again for index in node.reads}.difference(copy_of.values()):
            buffers[index].freed = max(buffers[index].freed, *needed_at)  # the region's inputs are what is kept
        for at in set(needed_at):
            nodes[at].reads = tuple(copy_of[index] if index in saved else index for index in nodes[at].reads)
        no_longer_kept |= saved
    for index in no_longer_kept:
        buffers[index].freed = uses.last_forward[index]
    _insert(graph, inserted)


def _copy_buffers(graph: Graph, made: set[int], saved: set[int]) -> dict[int, int]:
    """A second buffer for each that a region makes. Returns their numbers."""
    copy_of = {}
    for index in sorted(made):
        copy_of[index], buffer = len(graph.buffers), graph.buffers[index]
        graph.buffers.append(replace(buffer, born=_UNSET, freed=buffer.freed if index in saved else _UNSET))
        if index in graph.weights:
            graph.weights[copy_of[index]] = graph.weights[index]
    return copy_of


def _run_again(node: Node, copy_of: dict[int, int]) -> Node:
    reads = tuple(copy_of.get(index, index) for index in node.reads)
    writes = tuple(copy_of.get(index, index) for index in node.op.writes)
    op = node.op._replace(phase="backward", recomputed=True, reads=reads, writes=writes)
    gathers_weights = op.call.args.get("kind") == "all_gather"  # a script's backward pass does that anyway
    return replace(node, op=op, reads=reads, kernels=() if gathers_weights else node.kernels)


def _insert(graph: Graph, inserted: dict[int, list[Node]]) -> None:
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
            buffer.born, buffer.freed = at if buffer.born == _UNSET else buffer.born, max(buffer.freed, at)
    for buffer in graph.buffers:
        if buffer.born == _UNSET:  # past the point where the recomputation stops
            buffer.size_bytes, buffer.born, buffer.freed = 0, 0, 0
    graph.nodes = nodes
