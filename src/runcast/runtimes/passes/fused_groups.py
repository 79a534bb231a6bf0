"""Neighbouring memory-bound operators become one kernel.

An operator joins the groups that produce its inputs, unless something outside has already read from them. A group
reads each outside tensor once, and writes only what is used later. Tensors are freed after their last use.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from math import ceil, inf
from typing import NamedTuple

from runcast.runtimes.graph import Graph, Node
from runcast.runtimes.kernels import Kernel, MemoryBoundKernel

_POINTWISE = ("elementwise", "copy", "fill", "concat", "random")
_ROW_REDUCTIONS = ("reduce", "softmax", "layer_norm")
# These read an input more than once or out of order, so it must be in memory first. What follows them still fuses.
GATHERS = ("pool", "index", "batch_norm")
FUSABLE = frozenset((*_POINTWISE, *_ROW_REDUCTIONS, *GATHERS))
# A compiler turns these into a comparison with each position, which fuses with the softmax.
_LOSS_GATHERS = ("nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward")
_LOOKUPS = ("index", "index_select", "gather", "embedding")  # only their first input is read out of order
_LEAST_ROWS, _LONGEST_UNSPLIT_ROW = 64, 2**18  # a longer reduction with fewer results is split between two kernels


@dataclass(slots=True, eq=False)
class Group:
    members: list[int]
    elements: int
    row_length: int  # 0: no reduction
    open: bool = True
    stored: set[int] = field(default_factory=set)

    def close(self, stored: Iterable[int]) -> None:
        """Something outside needs those results in memory, so nothing more can join."""
        self.open = False
        self.stored.update(stored)


class Remade(NamedTuple):
    """Tensors that a kernel works out for itself, each with those that it reads to do so."""

    in_backward: dict[int, set[int]]  # the forward pass may have made them too
    everywhere: dict[int, set[int]]

    def sources(self, node: Node, index: int) -> set[int] | None:
        """None if the node reads the tensor itself."""
        inlined = self.everywhere.get(index)
        if node.op.phase != "backward":
            return inlined
        if index in self.in_backward or inlined is None:
            return self.in_backward.get(index)
        return set().union(*(self.in_backward.get(each, {each}) for each in inlined))

    def reads(self, node: Node) -> list[int]:
        found: list[int] = []
        for index in node.reads:
            sources = self.sources(node, index)
            found += [index] if sources is None else sorted(sources)
        return found


def is_fusable(node: Node) -> bool:
    return node.family in FUSABLE and bool(node.kernels) and isinstance(node.kernels[-1], MemoryBoundKernel)


def _is_gather(node: Node) -> bool:
    """A batch norm with stored statistics is pointwise."""
    kernel = node.kernels[-1]
    return node.family in GATHERS and (
        node.family != "batch_norm" or (isinstance(kernel, MemoryBoundKernel) and kernel.backward)
    )


def grouped(graph: Graph, fuses: Callable[[Node], bool], remade: Remade, *, by_hand: bool = False) -> list[Group]:
    nodes = graph.nodes
    group_of: list[Group | None] = [None] * len(nodes)
    writer: dict[int, int] = {}
    groups: list[Group] = []
    for position, node in enumerate(nodes):
        if not node.kernels and node.family != "sync" and node.facts.call.name != "operator_boundary":
            continue
        own = group_of[position] = _group_of_one(node, position) if fuses(node) else None
        if own:
            groups.append(own)
        for index in remade.reads(node):
            source = group_of[writer[index]] if index in writer else None
            if source is None or source is own:
                continue
            if own and _may_join(node, index, own, source, nodes[source.members[-1]], by_hand):
                own = _merge(source, own, group_of)
            else:
                source.close(stored=(index,))
        for index in node.op.writes:
            writer[index] = position
        if own and node.collectives:
            own.close(stored=node.op.writes)
    for group in groups:
        group.members.sort()
    return [group for group in groups if group.members]


def _group_of_one(node: Node, position: int) -> Group:
    kernel = node.kernels[-1]
    assert isinstance(kernel, MemoryBoundKernel)
    return Group([position], kernel.elements, kernel.row_length if node.family in _ROW_REDUCTIONS else 0)


def _may_join(node: Node, index: int, own: Group, source: Group, source_node: Node, by_hand: bool) -> bool:
    if not source.open or node.op.phase != source_node.op.phase:
        return False
    name = node.facts.call.name
    reads_in_order = name in _LOSS_GATHERS or (name in _LOOKUPS and index != node.reads[0])
    if _is_gather(node) and (by_hand or not reads_in_order):
        return False
    is_split = source.row_length > _LONGEST_UNSPLIT_ROW and source.elements < _LEAST_ROWS * source.row_length
    if is_split and not by_hand:
        return False
    # After a reduction, only work on the same rows can follow in one kernel.
    return not source.row_length or (own.elements <= source.elements and own.row_length in (0, source.row_length))


def _merge(one: Group, other: Group, group_of: list[Group | None]) -> Group:
    large, small = (one, other) if len(one.members) >= len(other.members) else (other, one)
    for position in small.members:
        group_of[position] = large
    large.members += small.members
    large.elements, large.row_length = max(one.elements, other.elements), one.row_length or other.row_length
    small.members = []
    return large


def _traffic(graph: Graph, group: Group, remade: Remade) -> tuple[dict[int, float], dict[int, float]]:
    """By buffer, the bytes that the group's members read from outside it, and those that they write."""
    read: dict[int, float] = {}
    written: dict[int, float] = {}
    for position in group.members:
        node = graph.nodes[position]
        kernel, work = node.kernels[-1], node.facts.work
        assert isinstance(kernel, MemoryBoundKernel)
        for index, whole in zip(node.reads, node.facts.input_bytes, strict=False):
            if index not in written and (sources := remade.sources(node, index)) is not None:
                read.update(dict.fromkeys(sources - written.keys(), inf))
            elif index not in written:
                read[index] = read.get(index, 0) + min(whole * graph.buffers[index].share, kernel.read_bytes)
        # Other passes may have cut the node's kernel to a part of its operands.
        share = kernel.written_bytes / work.written_bytes if work.written_bytes else 1
        for index, whole in zip(node.op.writes, node.facts.output_bytes, strict=True):
            written[index] = max(written.get(index, 0), min(whole * share, kernel.written_bytes))
    return read, written


def _emit(graph: Graph, group: Group, remade: Remade) -> list[int]:
    """Give the group's last member the fused kernel. Returns the tensors that never reach memory."""
    nodes, buffers = graph.nodes, graph.buffers
    read, written = _traffic(graph, group, remade)
    flops = statistics_bytes = 0
    main, name = None, "elementwise"
    for position in group.members:
        node = nodes[position]
        kernel = node.kernels[-1]
        assert isinstance(kernel, MemoryBoundKernel)
        flops += kernel.flops
        if main is None or kernel.elements > main.elements:
            main = kernel
        if name == "elementwise" and (node.family in _ROW_REDUCTIONS or _is_gather(node)):
            name = node.family
        if node.family == "batch_norm" and kernel.backward:
            statistics_bytes += kernel.read_bytes
        node.kernels = ()
    assert main is not None
    end = len(nodes)
    hidden = [i for i in written if i not in group.stored and buffers[i].born >= 0 and buffers[i].freed < end]
    for index in hidden:
        del written[index]
    read_bytes = sum(min(size, buffers[index].size_bytes * buffers[index].share) for index, size in read.items())
    last = nodes[group.members[-1]]
    if len(group.members) > 1:
        modules = [nodes[position].module for position in group.members]
        last.module = max(dict.fromkeys(modules), key=modules.count)
    sizes = (ceil(read_bytes + statistics_bytes), ceil(sum(written.values())), main.elements)
    last.kernels = _fused(sizes, main.dtype, flops, group.row_length, main.channels_last, name)
    return [index for index in hidden if buffers[index].born in group.members]


@lru_cache(maxsize=4096)
def _fused(
    sizes: tuple[int, int, int], dtype: str, flops: int, row_length: int, channels_last: bool, name: str
) -> tuple[Kernel, ...]:
    return (MemoryBoundKernel("fused", *sizes, dtype, flops, row_length, channels_last, name=name),)


def emit_groups(graph: Graph, groups: list[Group], remade: Remade, escaping: set[int]) -> None:
    """The tensors in `escaping` keep their traced lifetimes."""
    hidden = [index for group in groups for index in _emit(graph, group, remade)]
    _free_after_last_use(graph, groups, remade, escaping)
    for node in graph.nodes if any(remade) else ():
        node.reads += tuple(source for index in node.reads for source in remade.sources(node, index) or ())
    for index in hidden:
        graph.buffers[index].size_bytes = 0


def _free_after_last_use(graph: Graph, groups: list[Group], remade: Remade, escaping: set[int]) -> None:
    runs_at = list(range(len(graph.nodes)))
    for group in groups:
        for position in group.members:
            runs_at[position] = group.members[-1]
    last_use: dict[int, int] = {}
    for at, node in zip(runs_at, graph.nodes, strict=True):
        for index in (*remade.reads(node), *node.op.writes):
            if last_use.get(index, -1) < at:
                last_use[index] = at
    end = len(graph.nodes)
    for index, at in last_use.items():
        if (buffer := graph.buffers[index]).role == "activation" and 0 <= buffer.born <= buffer.freed < end:
            buffer.born = min(runs_at[buffer.born], at)
            buffer.freed = max(at, buffer.freed) if index in escaping else at
