"""Training with FlashAttention's own kernels, which need no mask for a window and no copies of shared keys."""

from dataclasses import replace

from runcast.runtimes.context import Context
from runcast.runtimes.graph import Graph, Node
from runcast.runtimes.kernels import Attention
from runcast.runtimes.passes.engine_attention import attending, window_of
from runcast.runtimes.passes.unfused_attention import join_attention
from runcast.trace.trace import Tensor


def train_with_flash_attention(graph: Graph, context: Context) -> None:
    if context.trace.options.mode != "train" or not context.training.flash_attention:
        return
    parts = {node.op.module: node for node in join_attention(graph, context)}
    _join_backward(graph, parts)
    writer = {index: node for node in graph.nodes for index in node.op.writes}
    for node in graph.nodes:
        if node.kernels and isinstance(kernel := node.kernels[-1], Attention) and node.facts.call.args.get("causal"):
            repeats = node.facts.call.args.get("kv_repeats", 1)
            kernel = replace(kernel, masked=False, causal=True, kv_heads=max(1, kernel.kv_heads // repeats))
            node.kernels = (attending(kernel, kernel.requests, window_of(node, context.trace)),)
            node.reads = node.reads if kernel.backward else node.reads[:3]
            for index in node.reads[1:3] if repeats > 1 and not kernel.backward else ():
                if index in writer and writer[index].family == "copy" and writer[index].kernels:
                    writer[index].kernels = ()
                    graph.buffers[index].size_bytes /= repeats


def _join_backward(graph: Graph, forward: dict[str, Node]) -> None:
    """All that touches the scores goes. The products that give the three gradients become one kernel."""
    done: set[str] = set()
    for node in graph.nodes:
        if node.op.phase != "backward" or node.op.recomputed or not (joined := forward.get(node.op.module)):
            continue
        kernel = joined.kernels[-1]
        assert isinstance(kernel, Attention)
        ((_, queries, keys),) = kernel.requests
        square = [_holds_scores(each, kernel.heads * queries, keys) for each in node.facts.call.outputs]
        if node.family == "matmul" and node.facts.call.name == "bmm" and not any(square):
            node.family, node.facts, node.reads = "attention", joined.facts, joined.reads[:3] + node.reads
            node.kernels = () if node.op.module in done else (replace(kernel, backward=True),)
            done.add(node.op.module)
        elif any(square) and not any(index in graph.weights for index in node.reads):
            graph.remove(node)
        elif node.family != "matmul" and any(
            _holds_scores(each, kernel.heads * queries, keys) for each in node.facts.inputs
        ):
            node.kernels = ()


def _holds_scores(tensor: Tensor, rows: int, keys: int) -> bool:
    """Whether it has the scores of a request, or of more. A rescaled trace leaves some of them at their old batch."""
    return tensor.elements >= rows * keys and tensor.shape[-1] >= keys
