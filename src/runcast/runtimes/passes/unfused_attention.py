"""Attention that was traced in parts becomes one operator again, as in every serving engine.

It is a product of two activations, then a softmax, then a product with the result. Whatever else happens to the scores
on the way, such as a mask, a soft cap or a sink, is arithmetic inside the engine's kernel.
"""

from runcast.runtimes.context import Context
from runcast.runtimes.graph import Graph, Node, facts_of
from runcast.trace.trace import Call, Tensor


def fuse_attention(graph: Graph, context: Context) -> None:
    join_attention(graph, context)


def join_attention(graph: Graph, context: Context) -> list[Node]:
    """In forward passes. Returns the new operators."""
    joined = []
    chain: list[Node] = []  # from the latest product of two activations
    scores: set[int] = set()
    for node in graph.nodes:
        if node.op.phase == "backward" and not node.op.recomputed:
            continue
        if node.family != "matmul":
            if not scores.isdisjoint(node.reads):
                chain.append(node)
                scores.update(node.op.writes)
        elif node.facts.call.name in ("bmm", "baddbmm") and graph.weight_factor(node) is None:
            left = node.facts.factors[0]
            softmax = next((each for each in chain if each.family == "softmax"), None)
            if (
                softmax
                and node.reads[left] in scores
                and node.facts.inputs[left].shape == chain[0].facts.call.outputs[0].shape
            ):
                _join(graph, context, chain, softmax, node)
                joined.append(node)
                chain, scores = [], set()
            else:
                chain, scores = [node], set(node.op.writes)
    return joined


def _join(graph: Graph, context: Context, chain: list[Node], softmax: Node, last: Node) -> None:
    first, shape = chain[0], softmax.op.call.inputs[0].shape
    operands = [(first, first.facts.factors[0]), (first, first.facts.factors[1]), (last, last.facts.factors[1])]
    reads = tuple(node.reads[position] for node, position in operands)

    def joined(calls: list[Call]) -> Call:
        query, key, value = (call.inputs[position] for call, (_, position) in zip(calls, operands, strict=True))
        stacked, requests = query.shape[0], context.trace.options.batch or 1
        batch = shape[0] if len(shape) > 3 else requests if stacked % requests == 0 else 1

        def by_heads(tensor: Tensor, *sizes: int) -> Tensor:
            return Tensor((batch, stacked // batch, *(sizes or tensor.shape[1:])), tensor.dtype)

        args = {"query": by_heads(query), "key": by_heads(key, key.shape[2], key.shape[1]), "value": by_heads(value)}
        # Only a decoder's self-attention has as many keys as queries.
        causal = last.op.phase != "encode" and query.shape[1] == key.shape[2] and context.memo["decoder"]
        return Call("attention", args | {"mask": None, "causal": causal, "window": 0}, (by_heads(calls[2].outputs[0]),))

    if "decoder" not in context.memo:
        context.memo["decoder"] = (
            context.trace.options.task == "causal-lm"
            or context.trace.modules[""].endswith(("CausalLM", "LMHeadModel"))
            or any(buffer.role == "kv_cache" for buffer in graph.buffers)
        )
    last.op = last.op._replace(call=joined([node.op.call for node, _ in operands]))
    last.facts = facts_of(joined([node.facts.call for node, _ in operands]), context.target)
    # What fed the scores goes last, so that the engine's attention drops it with the masks.
    masks = {index for node in chain[1:] for index in node.reads if index not in graph.weights}
    last.family, last.kernels, last.reads = "attention", last.facts.kernels, (*reads, *masks)
    for node in chain:
        graph.remove(node)
