"""A language model's cross-entropy as one kernel, or in chunks of tokens that each go through the output head."""

from math import ceil, prod

from runcast.runtimes.context import Context
from runcast.runtimes.graph import Buffer, Graph
from runcast.runtimes.kernels import MemoryBoundKernel

_CHUNKS = 8  # torchtune's default; Liger's chunks are of about that size or smaller
_CHUNK_BYTES = 6  # for each logit of a chunk: the logits and their fp32 copy


def fuse_loss(graph: Graph, context: Context) -> None:
    if (kind := context.training.loss_kernel) == "plain" or context.trace.options.mode != "train":
        return
    nodes = graph.nodes
    losses = [
        at for at, node in enumerate(nodes) if node.facts.call.name == "_log_softmax" and node.op.phase == "forward"
    ]
    heads = [at for at in range(losses[-1]) if nodes[at].family == "matmul"] if losses else []
    if not heads:
        return
    first, logits = heads[-1], nodes[losses[-1]].facts.elements
    last = next((at for at in range(losses[-1], len(nodes)) if nodes[at].family == "matmul"), losses[-1] + 1)
    if kind == "chunked" and context.training.eager_loss_chunks:
        _chunk_plain_loss(graph, first, last, logits)
        return
    output = graph.buffers[nodes[first].op.writes[0]]
    for node in nodes[first:last]:
        if node.facts.elements >= logits / 2 and node.family != "allocate":
            node.kernels = node.kernels if node is nodes[first] else ()
            for index in node.op.writes:
                if (buffer := graph.buffers[index]).size_bytes >= logits / 2 and not buffer.name:
                    buffer.size_bytes = 0
    held = context.training.fused_loss_bytes if kind == "fused" else _CHUNK_BYTES / _CHUNKS
    powers = (output.batch_power, output.token_power)
    graph.buffers.append(Buffer(logits * held, "activation", first, last + 1, *powers, share=output.share))
    own = ceil(logits * output.share)
    moved = ceil(own * max(held, 2))
    # Once forward and once backward. It is not an operator that the fusion may join to others.
    nodes[last].before += (MemoryBoundKernel("fused", moved, moved, own, flops=4 * own, name="softmax"),) * 2


def _chunk_plain_loss(graph: Graph, head: int, head_backward: int, logits: int) -> None:
    """The same kernels run on a part of the logits at a time. FSDP sums the head's gradients of all chunks in fp32."""
    nodes = graph.nodes
    for index in {index for node in nodes[head:head_backward] for index in node.op.writes}:
        if (buffer := graph.buffers[index]).size_bytes >= logits / 2 and not buffer.name:
            buffer.size_bytes /= _CHUNKS
    if (factor := graph.weight_factor(nodes[head])) is None:
        return
    weight = graph.buffers[graph.weights[nodes[head].reads[factor]]]
    if not any(each.name == weight.name for each in graph.gradients()):
        return
    count = ceil(prod(nodes[head].facts.inputs[factor].shape) * weight.share)
    products = [at for at in range(head_backward, len(nodes)) if nodes[at].family == "matmul"][:2]
    graph.buffers.append(Buffer(4 * count, "activation", head, products[-1]))
    # FSDP then sends a copy of the sum, which takes the place of the 16-bit gradient.
    graph.buffers.append(Buffer(2 * count, "activation", head_backward, products[-1]))
    add = MemoryBoundKernel("elementwise", 6 * count, 4 * count, count, flops=count, name="add_")
    nodes[head_backward].before += (add,) * _CHUNKS
