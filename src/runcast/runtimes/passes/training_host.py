"""What a training framework adds to the host's work for each launch, and what CUDA graphs take from it."""

from runcast.runtimes.block_spans import spans_of
from runcast.runtimes.context import Context
from runcast.runtimes.graph import Graph, runs_experts
from runcast.trace.blocks import block_of

# DeepSpeed's ZeRO 3 hooks every module, with or without weights: before it runs and after. The pair does about as much
# as one autograd function.
_ZERO3_MODULE_HOOKS = 1
# For a module that has weights, it also queues a gather and waits for it.
_ZERO3_WEIGHT_CALLS = 1
# FSDP's hooks on a block, in each direction: to wait, to make views of the weights, to prefetch and to free.
_FSDP_BLOCK_HOOKS = 4


def add_host_work(graph: Graph, context: Context) -> None:
    if context.trace.options.mode != "train":
        return
    layout, framework = context.layout, context.training
    graph.own_layers = framework.merges_projections
    if layout.shard == "zero3":
        _hook_modules(graph)
    elif layout.shard == "fsdp":
        _hook_blocks(graph)
    for node in graph.nodes:  # a script's own FSDP gathers each block, as one flat tensor, from such hooks
        is_gather = node.family == "collective" and node.facts.call.args["kind"] == "all_gather"
        if is_gather and node.reads and len(node.facts.inputs[0].shape) == 1:
            node.python_calls += _FSDP_BLOCK_HOOKS
    if layout.shard in ("zero2", "zero3"):  # a hook copies each gradient into a bucket
        for gradient in graph.gradients():
            graph.nodes[max(gradient.born, 0)].python_calls += 1
    if framework.cuda_graphs != "none":
        _replay(graph, whole=framework.cuda_graphs == "full")


def _hook_modules(graph: Graph) -> None:
    for node in graph.nodes:
        if node.op.phase == "optimizer":
            continue
        node.python_calls += _ZERO3_MODULE_HOOKS * node.op.module_calls
        if not graph.weights.keys().isdisjoint(node.reads):
            node.python_calls += _ZERO3_WEIGHT_CALLS


def _hook_blocks(graph: Graph) -> None:
    for span in spans_of(graph).values():
        for direction in filter(None, (span.forward, span.backward)):
            graph.nodes[direction.first].python_calls += _FSDP_BLOCK_HOOKS


def _replay(graph: Graph, *, whole: bool) -> None:
    """A graph for each block leaves out its experts, whose sizes change from one micro-batch to the next."""
    for node in graph.nodes:
        has_fixed_sizes = node.family != "routing" and not runs_experts(node.facts.work)
        if node.op.phase != "optimizer" and (whole or (has_fixed_sizes and block_of(node.op.module))):
            node.replayed = True
