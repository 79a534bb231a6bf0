"""Fusion, as torch.compile does it, and as the kernels of a serving engine or a framework do."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache

from runcast.runtimes.context import Context
from runcast.runtimes.graph import Graph, Node
from runcast.runtimes.kernels import Convolution, Kernel
from runcast.runtimes.passes.common_results import share_common_results
from runcast.runtimes.passes.functionalizing import functionalize
from runcast.runtimes.passes.fused_groups import FUSABLE, GATHERS, Group, Remade, emit_groups, grouped, is_fusable
from runcast.runtimes.passes.inlining import inline_cheap_results
from runcast.runtimes.passes.partitioning import recomputed_by_min_cut


def compile_step(graph: Graph, context: Context) -> None:
    if context.target.runtime.server:  # most of an engine's kernels are written by hand
        share_common_results(graph, lambda node: node.facts.call.name == "_to_copy")
        fuse_written(graph)
    else:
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
    functionalize(graph, is_compiled)
    escaping = _escaping(graph, is_compiled)
    share_common_results(graph, is_compiled)
    _narrow_pooling_indices(graph, is_compiled)
    fusable = {node for node in graph.nodes if is_compiled(node) and is_fusable(node)}
    recomputed = recomputed_by_min_cut(graph, fusable.__contains__)
    kept = {index for node in graph.nodes if node.op.phase == "backward" for index in node.reads} - recomputed.keys()
    kept = {index for index in kept.union(*recomputed.values()) if _is_made_in_forward(graph, index)}
    remade = Remade(recomputed, inline_cheap_results(graph, fusable.__contains__, kept | escaping))
    groups = grouped(graph, lambda node: node in fusable and bool(node.kernels), remade)
    for group in groups:
        group.stored.update(index for at in group.members for index in escaping.intersection(graph.nodes[at].op.writes))
    emit_groups(graph, groups, remade, escaping)
    _reuse_inputs(graph, groups, escaping)
    _compile_convolutions(filter(is_compiled, graph.nodes))


def fuse_written(graph: Graph, *, apart: Iterable[str] = ()) -> None:
    """As kernels that are written by hand do. The operators of the modules in `apart` stay as they are."""
    # Nobody writes kernels by hand for the casts, dropout and sums round an adapter.
    unfused = {node.op.module.partition(".lora_")[0] for node in graph.nodes if ".lora_" in node.op.module}
    unfused.update(apart)
    groups = grouped(
        graph, lambda node: node.op.module not in unfused and is_fusable(node), Remade({}, {}), by_hand=True
    )
    emit_groups(graph, groups, Remade(_recomputed_in_backward(graph, groups), {}), set())
    _compile_convolutions(graph.nodes)


def _narrow_pooling_indices(graph: Graph, is_compiled: Callable[[Node], bool]) -> None:
    """Max pooling keeps one byte for each window."""
    for node in filter(is_compiled, graph.nodes):
        if node.facts.call.name == "max_pool2d_with_indices":
            graph.buffers[node.op.writes[1]].size_bytes /= 8


def _is_made_in_forward(graph: Graph, index: int) -> bool:
    born = graph.buffers[index].born
    return 0 <= born < len(graph.nodes) and graph.nodes[born].op.phase == "forward"


def _escaping(graph: Graph, is_compiled: Callable[[Node], bool]) -> set[int]:
    """The tensors that a script's own code holds on to after their last use, such as the logits beside a loss."""
    nodes = graph.nodes
    if all(map(is_compiled, nodes)):
        return set()
    last_use = {index: node for node in nodes for index in node.reads + node.op.writes}
    escaping = set()
    for index, user in last_use.items():
        freed = min(graph.buffers[index].freed, len(nodes) - 1)
        holder, following = nodes[freed], nodes[min(freed + 1, len(nodes) - 1)]
        # What is let go in the middle of a compiled backward pass was held by a checkpoint.
        by_torch = holder.op.phase == user.op.phase or (following.op.phase == "backward" and is_compiled(following))
        if holder is not user and not (is_compiled(holder) and by_torch):
            escaping.add(index)
    return escaping


def _reuse_inputs(graph: Graph, groups: list[Group], escaping: set[int]) -> None:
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


def _compile_convolutions(nodes: Iterable[Node]) -> None:
    for node in nodes:
        if node.family == "convolution":
            node.kernels = _compiled_convolution(node.kernels)


@lru_cache(maxsize=4096)
def _compiled_convolution(kernels: tuple[Kernel, ...]) -> tuple[Kernel, ...]:
    """The bias and any change of layout move into the neighbouring kernels."""
    return tuple(replace(kernel, compiled=True) for kernel in kernels if isinstance(kernel, Convolution))


def _recomputed_in_backward(graph: Graph, groups: list[Group]) -> dict[int, set[int]]:
    """Where a group's inputs are smaller than what it saves for the backward pass, they are kept instead.

    Returns the inputs that stand in for each such tensor.
    """
    nodes, buffers = graph.nodes, graph.buffers
    last_forward = max(
        (at for at, node in enumerate(nodes) if node.op.phase not in ("backward", "optimizer")), default=0
    )
    if last_forward == len(nodes) - 1:
        return {}
    needed = {index for node in nodes if node.family not in FUSABLE for index in node.reads}
    forward_readers: dict[int, set[int]] = {}
    for position, node in enumerate(nodes[: last_forward + 1]):
        for index in node.reads:
            forward_readers.setdefault(index, set()).add(position)

    def size(indices: Iterable[int]) -> float:
        return sum(buffers[index].size_bytes * buffers[index].share for index in indices)

    recomputed: dict[int, set[int]] = {}
    for group in groups:
        members = set(group.members)
        if group.members[-1] > last_forward or any(nodes[at].family in ("random", *GATHERS) for at in members):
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
