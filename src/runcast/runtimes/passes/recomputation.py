"""Checkpointing on a trace that was made without it: parts of the forward pass run again in the backward pass."""

from dataclasses import replace
from typing import NamedTuple

from runcast.base.errors import RuncastError
from runcast.runtimes.block_spans import spans_of
from runcast.runtimes.context import Context
from runcast.runtimes.graph import Graph, Node
from runcast.runtimes.passes.block_parts import Region, regions_of

_UNSET = -2  # the start or end of a lifetime that the inserted nodes will set


def recompute(graph: Graph, context: Context) -> None:
    what, modules = context.training.recompute, context.training.recompute_modules
    if what == "none" and not modules:
        return
    if any(node.op.recomputed for node in graph.nodes):
        raise RuncastError(f"{context.trace.name} was traced with checkpointing already. Leave recompute out.")
    if what == "full":
        regions = [Region(range(each.forward[0], each.forward[1] + 1)) for each in spans_of(graph).values()]
    else:
        regions = regions_of(graph, "core-attn") if what == "attention" else []
    if what != "none" and not regions:
        missing = "repeated blocks" if what == "full" else "attention"
        raise RuncastError(f'recompute "{what}" needs {missing}, and {context.trace.name} has none.')
    taken = {at for region in regions for at in region.positions}
    for module in modules:  # in alphabetical order, which has each before the parts inside it
        if not (found := regions_of(graph, module)):
            graph.notes.append(f"The model has no {module} to recompute.")
        regions += [each for each in found if taken.isdisjoint(each.positions)]
        taken.update(at for each in found for at in each.positions)
    _repeat(graph, regions, whole=what == "full" and context.training.recomputes_whole_blocks)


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


def _repeat(graph: Graph, regions: list[Region], *, whole: bool) -> None:
    """Unless a region is repeated `whole`, it stops once it has all that the backward pass needs."""
    nodes, buffers, uses, forward_end = graph.nodes, graph.buffers, _uses(graph), graph.forward_end()
    inserted: dict[int, list[Node]] = {}  # by the position that they go before
    no_longer_kept: set[int] = set()
    for region, drops_result in regions:
        made = {index for at in region for index in nodes[at].op.writes if buffers[index].born >= region.start}
        # Autograd also holds tensors that no recorded operator reads, such as a dropout's mask.
        inner = (index for index in made if drops_result or uses.last_forward[index] < region.stop)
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
