"""A mixture's experts as training frameworks run them, in place of the traced routing code.

One kernel sorts the tokens by expert, a grouped product runs for each weight with one kernel for the activation between
them, and one kernel sums each token's results. Under `ep`, a dispatch comes before all that, and a combine after.
"""

from collections import defaultdict
from dataclasses import replace
from math import ceil
from typing import Literal, NamedTuple

from runcast.runtimes.context import Context
from runcast.runtimes.graph import Background, Graph, Node, runs_experts
from runcast.runtimes.kernels import DTYPE_BYTES, ExpertExchange, Kernel, Matmul, MemoryBoundKernel, Transfer
from runcast.runtimes.layout import Layout
from runcast.runtimes.training_facts import TrainingFacts
from runcast.trace.work import GroupedProduct


class _Layer(NamedTuple):
    """The sizes on one device."""

    tokens: int
    chosen: int  # experts, for each token
    experts: int
    rows: int  # pairs of a token and one of its experts
    hidden: int
    widened: int  # the features that the first product gives
    width: int  # those that the last one reads
    dtype: str
    has_biases: bool

    def kernel(self, read: int, written: int) -> MemoryBoundKernel:
        """It reads and writes so many numbers."""
        item_bytes, elements = int(DTYPE_BYTES[self.dtype]), max(read, written)
        return MemoryBoundKernel(
            "elementwise", read * item_bytes, written * item_bytes, elements, self.dtype, name="route"
        )


def group_expert_products(graph: Graph, context: Context) -> None:
    if context.trace.options.mode != "train" or context.target.cpu:
        return
    for node in graph.nodes:
        if node.family == "matmul" and runs_experts(node.facts.work):
            node.kernels = tuple(
                replace(each, grouped=True) if isinstance(each, Matmul) else each for each in node.kernels
            )


def fuse_experts(graph: Graph, context: Context) -> None:
    if not context.fuses_experts:
        return
    for runs in _runs_by_layer(graph).values():
        layer = _layer_of(graph, runs[0], context)
        _drop_inner_tensors(graph, [node for run in runs for node in run])
        for run in runs:
            _launch(run, layer, context)


def has_fused_activation(framework: TrainingFacts) -> bool:
    """A whole CUDA graph needs grouped kernels that read their sizes on the device.

    Transformer Engine's also apply the activation to their result, and narrow it for the next product.
    """
    return framework.launches_each_expert and framework.cuda_graphs == "full"


def products_after_activation(graph: Graph) -> set[Node]:
    """In each pass through a layer's experts, the last product that reads a weight."""
    runs = (run for own in _runs_by_layer(graph).values() for run in own)
    weighted = ([node for node in run if _is_product(node) and graph.weight_factor(node) is not None] for run in runs)
    return {products[-1] for products in weighted if products}


def _is_product(node: Node) -> bool:
    return node.family == "matmul" and runs_experts(node.facts.work)


def _runs_by_layer(graph: Graph) -> dict[str, list[list[Node]]]:
    """For each module of experts: its nodes in the forward pass, in any recomputation and in the backward pass."""
    modules = {node.op.module for node in graph.nodes if node.op.phase == "forward" and _is_product(node)}
    runs: dict[str, dict[tuple[str, bool], list[Node]]] = defaultdict(lambda: defaultdict(list))
    for node in graph.nodes if modules else ():
        module = node.op.module if node.op.module in modules else node.op.module.rpartition(".")[0]
        if module in modules and node.op.phase != "optimizer":
            runs[module][node.op.phase, node.op.recomputed].append(node)
    return {module: list(own.values()) for module, own in runs.items()}


def _layer_of(graph: Graph, forward: list[Node], context: Context) -> _Layer:
    products = [node for node in forward if _is_product(node)]
    layout, options = context.layout, context.trace.options
    *first, last = (each for node in products for each in node.kernels if isinstance(each, Matmul))
    whole = next(each for each in products[0].facts.work.parts if isinstance(each, GroupedProduct))
    routed_rows = getattr(whole, whole.split)
    tokens = ceil(sum(options.lengths) / layout.cp) or routed_rows
    return _Layer(
        tokens=ceil(tokens / min(layout.tp, layout.ep)),
        chosen=max(1, round(routed_rows / tokens)),
        experts=last.batch,
        rows=last.batch * last.m,
        hidden=last.n,
        widened=sum(each.n for each in first),
        width=last.k,
        dtype=options.compute_dtype,
        has_biases=any(node.family == "index" and node.reads[0] in graph.weights for node in forward),
    )


def _drop_inner_tensors(graph: Graph, nodes: list[Node]) -> None:
    """Only what the products read and write is left, and the result of each run."""
    kept = {index for node in nodes if node.family == "matmul" for index in node.reads + node.op.writes}
    inner = {index for node in nodes for index in node.reads} - kept
    for node in nodes:
        for index in inner.intersection(node.op.writes):
            if graph.buffers[index].role == "activation":
                graph.buffers[index].size_bytes = 0


def _launch(run: list[Node], layer: _Layer, context: Context) -> None:
    layout, framework = context.layout, context.training
    is_backward = run[0].op.phase == "backward" and not run[0].op.recomputed
    products = [at for at, node in enumerate(run) if _is_product(node)]
    others = [at for at, node in enumerate(run) if node.family != "matmul"]
    # With sequence parallelism, each rank of tp routes its own tokens to whole experts, and nothing is left to sum.
    is_folded = framework.sequence_parallel and layout.ep >= layout.tp
    for at in others:
        run[at].family, run[at].kernels = "routing", ()
    for node in run if is_folded else ():
        node.collectives = ()

    wide, narrow = layer.rows * layer.widened, layer.rows * layer.width
    between = [at for at in others if not products or products[0] < at < products[-1]]
    if between and not (products and has_fused_activation(framework)):
        activation = layer.kernel(*((wide + narrow, wide) if is_backward else (wide, narrow)))
        run[between[-1]].kernels = (activation,)
    if not products or not others:
        return
    sends = layout.ep > layout.tp or (is_folded and layout.ep > 1)
    if others[0] < products[0]:
        run[others[0]].kernels = _routing("dispatch", layer, context, sends=sends)
        run[others[0]].synchronises = not is_backward and (sends or framework.launches_each_expert)
    if others[-1] > products[-1]:
        run[others[-1]].kernels = _routing("combine", layer, context, sends=sends)
    if run[0].op.recomputed and framework.recompute == "full" and not framework.recomputes_whole_blocks:
        # The routing weights are applied with the activation, so the backward pass needs nothing that comes after it.
        for node in run[products[-1] :]:
            node.kernels = ()
        return
    if layer.has_biases and not has_fused_activation(framework):
        # Each expert's rows get its bias times their routing weight, and are joined again. So do their gradients.
        rows = layer.rows * layer.hidden
        run[products[-1]].before += (layer.kernel(0, rows), layer.kernel(2 * rows, rows), layer.kernel(rows, rows))
    for at in products if framework.launches_each_expert else ():
        run[at].inner_launches = layer.experts


def _routing(
    direction: Literal["dispatch", "combine"], layer: _Layer, context: Context, *, sends: bool
) -> tuple[Kernel, ...]:
    """A combine runs the kernels of a dispatch backwards."""
    layout, once, copies = context.layout, layer.tokens * layer.hidden, layer.rows * layer.hidden
    kernels: list[Kernel] = [layer.kernel(*((once, copies) if direction == "dispatch" else (copies, once)))]
    if sends and context.training.dispatcher == "alltoall":  # what arrives is in the order of its senders
        kernels.append(layout.collective("all_to_all", copies * DTYPE_BYTES[layer.dtype], "ep"))
        kernels += [layer.kernel(copies, copies)] if layer.experts > 1 else []
    elif sends:
        sizes = (layer.tokens, layer.chosen, layer.hidden, layer.dtype, layout.ep)
        kernels.insert(0, ExpertExchange(direction, *sizes, hybrid=context.training.dispatcher == "hybridep"))
    return tuple(kernels if direction == "dispatch" else reversed(kernels))


def hides_expert_exchanges(layout: Layout, framework: TrainingFacts) -> bool:
    if framework.overlap_experts is not None:
        return framework.overlap_experts and layout.ep > 1
    interleaves = layout.virtual_stages > 1
    if framework.cuda_graphs == "full":  # Megatron pairs micro-batches in any pipeline but a plain one
        return layout.ep > 1 and (interleaves or layout.pp == 1)
    return layout.ep > 1 and interleaves and framework.cuda_graphs == "none"


def overlap_expert_exchanges(graph: Graph, context: Context) -> None:
    """One micro-batch's forward pass is paired with another's backward pass, and each works while the other sends."""
    if not hides_expert_exchanges(context.layout, context.training):
        return
    exchanges: list[tuple[int, Transfer]] = []
    for position, node in enumerate(graph.nodes):
        if node.family == "routing":
            exchanges += [(position, each) for each in node.kernels if isinstance(each, Transfer)]
            node.kernels = tuple(each for each in node.kernels if not isinstance(each, Transfer))
    graph.background.append(Background(exchanges, graph.backward_end()))
