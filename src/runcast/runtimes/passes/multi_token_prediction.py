"""Multi-token prediction in training, as DeepSeek V3 has it.

A further block reads the last one's result beside the next token's embedding, and the output head and the loss run
again on what it gives. transformers builds no such block, so the model's last block stands for it.
"""

from runcast.base.errors import RuncastError
from runcast.runtimes.block_spans import spans_of
from runcast.runtimes.context import Context
from runcast.runtimes.graph import Graph
from runcast.runtimes.kernels import Matmul
from runcast.trace.blocks import block_of

_NOTE = (
    "A block for multi-token prediction is trained too. It is priced as the last block, the head and the loss once "
    "more, and MFU leaves it out. --no-multi-token-prediction trains without it."
)


def train_draft_block(graph: Graph, context: Context) -> None:
    if not context.training.trains_draft_block(context.trace):
        return
    block, span = next(reversed(spans_of(graph).items()), ("", None))
    if span is None or span.backward is None:
        raise RuncastError(f"multi_token_prediction repeats a trained block, and {context.trace.name} has none.")
    nodes = graph.nodes
    repeated = nodes[span.forward.first : span.backward.last + 1]
    head = next((node for node in nodes[span.forward.last + 1 :] if node.family == "matmul" and node.kernels), None)
    for node in repeated:
        node.before, node.kernels, node.collectives = 2 * node.before, 2 * node.kernels, 2 * node.collectives
        node.inner_launches *= 2
    if head and isinstance(logits := head.kernels[-1], Matmul):
        # The product that joins the two inputs, and its two gradients.
        head.before += (Matmul(1, logits.m, max(1, logits.k // context.layout.tp), 2 * logits.k, logits.dtype),) * 3
    forward_end = graph.forward_end()
    for buffer in graph.buffers:
        is_saved = buffer.role == "activation" and span.forward.first <= buffer.born <= forward_end < buffer.freed
        if is_saved or block_of(buffer.name) == block:
            buffer.size_bytes *= 2
    graph.notes.append(_NOTE)
