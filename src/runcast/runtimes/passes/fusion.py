"""Fusion, as a compiler or a serving engine does it: neighbouring memory-bound operators become one kernel.

An operator joins the groups that produce its inputs, unless something outside has already read from them. A group
reads each outside tensor once, and writes only what is used later. Tensors are freed after their last use.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import ceil, inf

from runcast.runtimes.context import Context
from runcast.runtimes.graph import Graph, Node
from runcast.runtimes.kernels import Convolution, Kernel, MemoryBoundKernel
from runcast.runtimes.passes.partitioning import recomputed_by_min_cut

_POINTWISE = ("elementwise", "copy", "fill", "concat", "random")
_ROW_REDUCTIONS = ("reduce", "softmax", "layer_norm")
# These read an input more than once or out of order, so it must be in memory first. What follows them still fuses.
_GATHERS = ("pool", "index", "batch_norm")
_FUSABLE = frozenset((*_POINTWISE, *_ROW_REDUCTIONS, *_GATHERS))
# A compiler turns these into a comparison with each position, which fuses with the softmax.
_LOSS_GATHERS = ("nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward")
_LEAST_ROWS, _LONGEST_UNSPLIT_ROW = 64, 2**18  # a longer reduction with fewer results is split between two kernels


@dataclass(slots=True, eq=False)
class _Group:
    members: list[int]
    elements: int
    row_length: int  # 0: no reduction
    open: bool = True
    stored: set[int] = field(default_factory=set)

    def close(self, stored: Iterable[int]) -> None:
        """Something outside needs those results in memory, so nothing more can join."""
        self.open = False
        self.stored.update(stored)


def compile_step(graph: Graph, context: Context) -> None:
    fuse_compiled(graph, lambda node: True)
    for node in graph.nodes:
        node.compiled = True


def fuse_by_hand(graph: Graph, context: Context) -> None:
    """Hand-written kernels fuse much the same operators as a compiler, but are launched one by one from Python."""
    compiled, training = context.target.runtime.compiled, context.training
    if training.fused_kernels and not compiled:
        fuse_written(graph)
        for node in graph.nodes:
            node.compiled = False
    if training.fused_norms:
        _fuse_norms(graph, fused_already=compiled or training.fused_kernels)


def _fuse_norms(graph: Graph, *, fused_already: bool) -> None:
    """A norm that is one operator keeps only its input for the backward pass, and none of its inner results."""
    norms = {node.op.module for node in graph.nodes if node.facts.call.name == "rsqrt"}
    if not fused_already:
        fuse_written(graph, apart={node.op.module for node in graph.nodes} - norms)
        return
    # The fusion has kept the terms of the residual sum, to work the inner results out again. The sum is enough.
    forward = [(at, node) for at, node in enumerate(graph.nodes) if node.op.phase == "forward"]
    normed = {index for _, node in forward if node.op.module in norms for index in node.reads}
    products = {index for _, node in forward if node.family == "matmul" for index in node.op.writes}
    for at, node in forward:
        if node.facts.call.name == "add" and not normed.isdisjoint(node.op.writes):
            for index in products.intersection(node.reads):
                graph.buffers[index].freed = at


def fuse_compiled(graph: Graph, is_compiled: Callable[[Node], bool]) -> None:
    """As torch.compile does. What the other operators make or still hold keeps its traced lifetime."""
    _share_casts(graph, is_compiled)
    fusable = {node for node in graph.nodes if is_compiled(node) and _is_fusable(node)}
    escaping = _escaping(graph, is_compiled)
    recomputed = recomputed_by_min_cut(graph, fusable.__contains__)
    groups = _grouped(graph, fusable.__contains__, recomputed)
    for group in groups:
        group.stored.update(index for at in group.members for index in escaping.intersection(graph.nodes[at].op.writes))
    _apply(graph, groups, recomputed, escaping)
    _reuse_inputs(graph, groups, escaping)
    for node in filter(is_compiled, graph.nodes):
        if node.family == "convolution":
            node.kernels = _compiled_convolution(node.kernels)


def fuse_written(graph: Graph, *, apart: Iterable[str] = ()) -> None:
    """As kernels that are written by hand do. The operators of the modules in `apart` stay as they are."""
    # Nobody writes kernels by hand for the casts, dropout and sums round an adapter.
    unfused = {node.op.module.partition(".lora_")[0] for node in graph.nodes if ".lora_" in node.op.module}
    unfused.update(apart)
    groups = _grouped(graph, lambda node: node.op.module not in unfused and _is_fusable(node), {}, by_hand=True)
    _apply(graph, groups, _recomputed_in_backward(graph, groups), set())
    for node in graph.nodes:
        if node.family == "convolution":
            node.kernels = _compiled_convolution(node.kernels)


def _is_fusable(node: Node) -> bool:
    return node.family in _FUSABLE and bool(node.kernels) and isinstance(node.kernels[-1], MemoryBoundKernel)


def _escaping(graph: Graph, is_compiled: Callable[[Node], bool]) -> set[int]:
    """The tensors that a script's own code holds on to after their last use, such as the logits beside a loss."""
    nodes = graph.nodes
    if all(map(is_compiled, nodes)):
        return set()
    last_use = {index: node for node in nodes for index in node.reads + node.op.writes}
    escaping = set()
    for index, user in last_use.items():
        holder = nodes[min(graph.buffers[index].freed, len(nodes) - 1)]
        if holder is not user and not (is_compiled(holder) and holder.op.phase == user.op.phase):
            escaping.add(index)
    return escaping


def _apply(graph: Graph, groups: list[_Group], recomputed: dict[int, set[int]], escaping: set[int]) -> None:
    hidden = [index for group in groups for index in _emit(graph, group, recomputed)]
    for node in graph.nodes if recomputed else ():
        if node.op.phase == "backward":
            node.reads += tuple(source for index in node.reads for source in recomputed.get(index, ()))
    _free_after_last_use(graph, groups, recomputed, escaping)
    for index in hidden:
        graph.buffers[index].size_bytes = 0


def _reuse_inputs(graph: Graph, groups: list[_Group], escaping: set[int]) -> None:
    """A compiled kernel writes each result over an input of the same size, where nothing needs that any more."""
    for group in groups:
        at, members = group.members[-1], [graph.nodes[each] for each in group.members]
        read = [graph.buffers[index] for index in {index for node in members for index in node.reads} - escaping]
        spare = [each for each in read if each.role == "activation" and 0 <= each.born < each.freed == at]
        for index in {index for node in members for index in node.op.writes} if spare else ():
            result = graph.buffers[index]
            if result.born == at and (reused := next((b for b in spare if b.held_bytes == result.held_bytes), None)):
                spare.remove(reused)
                reused.freed = at - 1


def _share_casts(graph: Graph, is_compiled: Callable[[Node], bool]) -> None:
    """Autocast casts a tensor once for each layer that reads it. A compiler sees that the casts are the same."""
    casts: dict[int, Node] = {}
    phase = ""
    same: dict[int, int] = {}
    for node in graph.nodes:
        if phase != node.op.phase:  # sharing one with the backward pass would keep it all that time
            phase, casts = node.op.phase, {}
        if same and not same.keys().isdisjoint(node.reads):
            node.reads = tuple(same.get(index, index) for index in node.reads)
        if node.facts.call.name == "_to_copy" and node.kernels and not node.collectives and is_compiled(node):
            first, source = casts.setdefault(node.reads[0], node), graph.buffers[node.reads[0]]
            whole = node.facts.input_bytes[0] >= source.size_bytes
            copy = graph.buffers[node.op.writes[0]]
            if first is not node and first.facts is node.facts and whole and copy.freed < len(graph.nodes):
                same[node.op.writes[0]] = first.op.writes[0]
                node.kernels, node.reads, copy.size_bytes = (), (), 0
        for index in node.op.writes:
            casts.pop(index, None)


def _is_gather(node: Node) -> bool:
    """A batch norm with stored statistics is pointwise."""
    kernel = node.kernels[-1]
    return node.family in _GATHERS and (
        node.family != "batch_norm" or (isinstance(kernel, MemoryBoundKernel) and kernel.backward)
    )


def _grouped(
    graph: Graph, fuses: Callable[[Node], bool], recomputed: dict[int, set[int]], *, by_hand: bool = False
) -> list[_Group]:
    nodes = graph.nodes
    group_of: list[_Group | None] = [None] * len(nodes)
    writer: dict[int, int] = {}
    groups: list[_Group] = []
    for position, node in enumerate(nodes):
        if not node.kernels and node.family != "sync" and node.facts.call.name != "operator_boundary":
            continue
        own = group_of[position] = _group_of_one(node, position) if fuses(node) else None
        if own:
            groups.append(own)
        reads: Iterable[int] = node.reads
        if recomputed and node.op.phase == "backward":
            reads = [source for index in reads for source in recomputed.get(index, (index,))]
        for index in reads:
            source = group_of[writer[index]] if index in writer else None
            if source is None or source is own:
                continue
            if own and _may_join(node, own, source, nodes[source.members[-1]], by_hand):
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


def _group_of_one(node: Node, position: int) -> _Group:
    kernel = node.kernels[-1]
    assert isinstance(kernel, MemoryBoundKernel)
    return _Group([position], kernel.elements, kernel.row_length if node.family in _ROW_REDUCTIONS else 0)


def _may_join(node: Node, own: _Group, source: _Group, source_node: Node, by_hand: bool) -> bool:
    if not source.open or node.op.phase != source_node.op.phase:
        return False
    if _is_gather(node) and (by_hand or node.facts.call.name not in _LOSS_GATHERS):
        return False
    is_split = source.row_length > _LONGEST_UNSPLIT_ROW and source.elements < _LEAST_ROWS * source.row_length
    if is_split and not by_hand:
        return False
    # After a reduction, only work on the same rows can follow in one kernel.
    return not source.row_length or (own.elements <= source.elements and own.row_length in (0, source.row_length))


def _merge(one: _Group, other: _Group, group_of: list[_Group | None]) -> _Group:
    large, small = (one, other) if len(one.members) >= len(other.members) else (other, one)
    for position in small.members:
        group_of[position] = large
    large.members += small.members
    large.elements, large.row_length = max(one.elements, other.elements), one.row_length or other.row_length
    small.members = []
    return large


def _traffic(graph: Graph, group: _Group, recomputed: dict[int, set[int]]) -> tuple[dict[int, float], dict[int, float]]:
    """By buffer, the bytes that the group's members read from outside it, and those that they write."""
    read: dict[int, float] = {}
    written: dict[int, float] = {}
    for position in group.members:
        node = graph.nodes[position]
        kernel, work = node.kernels[-1], node.facts.work
        assert isinstance(kernel, MemoryBoundKernel)
        for index, whole in zip(node.reads, node.facts.input_bytes, strict=False):
            if index in recomputed and index not in written and node.op.phase == "backward":
                read.update(dict.fromkeys(recomputed[index], inf))
            elif index not in written:
                read[index] = read.get(index, 0) + min(whole * graph.buffers[index].share, kernel.read_bytes)
        # Other passes may have cut the node's kernel to a part of its operands.
        share = kernel.written_bytes / work.written_bytes if work.written_bytes else 1
        for index, whole in zip(node.op.writes, node.facts.output_bytes, strict=True):
            written[index] = max(written.get(index, 0), min(whole * share, kernel.written_bytes))
    return read, written


def _emit(graph: Graph, group: _Group, recomputed: dict[int, set[int]]) -> list[int]:
    """Give the group's last member the fused kernel. Returns the tensors that never reach memory."""
    nodes, buffers = graph.nodes, graph.buffers
    read, written = _traffic(graph, group, recomputed)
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


@lru_cache(maxsize=4096)
def _compiled_convolution(kernels: tuple[Kernel, ...]) -> tuple[Kernel, ...]:
    """The bias and any change of layout move into the neighbouring kernels."""
    return tuple(replace(kernel, compiled=True) for kernel in kernels if isinstance(kernel, Convolution))


def _free_after_last_use(
    graph: Graph, groups: list[_Group], recomputed: dict[int, set[int]], escaping: set[int]
) -> None:
    runs_at = list(range(len(graph.nodes)))
    for group in groups:
        for position in group.members:
            runs_at[position] = group.members[-1]
    last_use: dict[int, int] = {}
    for at, node in zip(runs_at, graph.nodes, strict=True):
        remade = recomputed if node.op.phase == "backward" else ()
        for index in node.reads + node.op.writes:
            if last_use.get(index, -1) < at and index not in remade:
                last_use[index] = at
    end = len(graph.nodes)
    for index, at in last_use.items():
        if (buffer := graph.buffers[index]).role == "activation" and 0 <= buffer.born <= buffer.freed < end:
            buffer.born = min(runs_at[buffer.born], at)
            buffer.freed = max(at, buffer.freed) if index in escaping else at


def _recomputed_in_backward(graph: Graph, groups: list[_Group]) -> dict[int, set[int]]:
    """Where a group's inputs are smaller than what it saves for the backward pass, they are kept instead.

    Returns the inputs that stand in for each such tensor.
    """
    nodes, buffers = graph.nodes, graph.buffers
    last_forward = max(
        (at for at, node in enumerate(nodes) if node.op.phase != "backward" and node.family != "optimizer"), default=0
    )
    if last_forward == len(nodes) - 1:
        return {}
    needed = {index for node in nodes if node.family not in _FUSABLE for index in node.reads}
    forward_readers: dict[int, set[int]] = {}
    for position, node in enumerate(nodes[: last_forward + 1]):
        for index in node.reads:
            forward_readers.setdefault(index, set()).add(position)

    def size(indices: Iterable[int]) -> float:
        return sum(buffers[index].size_bytes * buffers[index].share for index in indices)

    recomputed: dict[int, set[int]] = {}
    for group in groups:
        members = set(group.members)
        if group.members[-1] > last_forward or any(nodes[at].family in ("random", *_GATHERS) for at in members):
            continue
        saved = [
            index
            for index in group.stored - needed
            if forward_readers.get(index, members) <= members and buffers[index].freed < len(nodes)
        ]
        made = {index for at in members for index in nodes[at].op.writes}
        inputs = {index for at in members for index in nodes[at].reads} - made
        if size(saved) > size(index for index in inputs if buffers[index].freed <= last_forward):
            group.stored.difference_update(saved)
            recomputed.update(dict.fromkeys(saved, inputs))
    return recomputed
