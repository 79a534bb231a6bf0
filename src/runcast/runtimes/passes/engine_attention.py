"""A serving engine's attention, which reads each request's own keys from a paged cache, with no padding or masks."""

from collections import Counter
from dataclasses import replace
from functools import lru_cache
from math import ceil

from runcast.runtimes.context import Context
from runcast.runtimes.graph import Graph, Node
from runcast.runtimes.kernels import DTYPE_BYTES, Attention, Kernel, Matmul, MemoryBoundKernel
from runcast.runtimes.passes.engine_scans import fold_gates, update_states_in_place
from runcast.runtimes.passes.quantize import checkpoint_cache_dtype
from runcast.runtimes.passes.sparse_attention import (
    Requests,
    fuse_choosers,
    hold_sparse_cache,
    sparse_kernels,
)
from runcast.trace.choosers import choosers_of
from runcast.trace.trace import Trace, Window

_SHUFFLES = ("clone", "_to_copy", "repeat_interleave", "index_select", "repeat", "constant_pad_nd")


def window_of(node: Node, trace: Trace) -> Window:
    return trace.windows.get(node.op.module) or Window(node.facts.call.args.get("window") or 0)


def cached_bytes(kernel: Attention) -> float:
    """Of one token, for one key head."""
    return kernel.key_bytes or 2 * kernel.head_dim * DTYPE_BYTES[kernel.dtype]


@lru_cache(maxsize=4096)
def attending(kernel: Attention, requests: Requests, window: Window) -> Attention:
    """The kernel for these (how many, queries, keys). Each chunk of a chunked layer is a request of its own."""
    if not window.chunked:
        return replace(kernel, requests=requests, window=window.tokens)
    pieces = []
    for count, queries, keys in requests:
        before = (keys - queries) % window.tokens
        head = min(queries, window.tokens - before)
        whole, tail = divmod(queries - head, window.tokens)
        pieces += [(count, head, before + head), (count * whole, window.tokens, window.tokens), (count, tail, tail)]
    return replace(kernel, requests=tuple(piece for piece in pieces if all(piece)), window=0)


def use_engine_attention(graph: Graph, context: Context) -> None:
    graph.served = True
    _cast_weights_once(graph)
    update_states_in_place(graph)
    fold_gates(graph)
    writer: dict[int, Node] = {}
    dropped: list[int] = []
    for position, node in enumerate(graph.nodes):
        if node.facts.call.name == "attention" and node.kernels and isinstance(kernel := node.kernels[-1], Attention):
            dropped += node.reads
            _replace_attention(graph, context, position, kernel, writer)
        for index in node.op.writes:
            writer[index] = node
    if choosers := choosers_of(context.trace):
        dropped += fuse_choosers(graph, context.trace)
        writer = {index: node for index, node in writer.items() if not f"{node.op.module}.".startswith(choosers)}
    _drop_unread(graph, dropped, writer)


def _cast_weights_once(graph: Graph) -> None:
    """The model's own code may widen a weight in every step. An engine does it as it loads."""
    for node in graph.nodes:
        if node.facts.call.name == "_to_copy" and node.op.writes[0] in graph.weights:
            node.kernels = ()
            graph.buffers[node.op.writes[0]].size_bytes = 0


def _replace_attention(graph: Graph, context: Context, at: int, kernel: Attention, writer: dict[int, Node]) -> None:
    node, generated = graph.nodes[at], context.generated
    args, window = node.facts.call.args, window_of(node, context.trace)
    (key, repeats), (value, _) = (_behind(index, writer) for index in node.reads[1:3])
    is_compressed = window.sparsity is not None and window.sparsity.compression > 1
    if is_compressed and key == value:  # the model has joined the compressed entries to those in its window
        key = value = writer[key].reads[0]
    mask = None if window.sparsity else args["mask"]
    biased = mask is not None and len(mask.shape) == 4 and mask.shape[1] > 1 and 1 not in mask.broadcast_axes
    node.reads = (node.reads[0], key, value, *(node.reads[3:] if biased else ()))
    ((batch, queries, keys),), heads = kernel.requests, kernel.heads
    kv_heads = max(1, kernel.kv_heads // args.get("kv_repeats", repeats))
    if not generated:
        queries, keys = (node.op.call.args[name].shape[-2] for name in ("query", "key"))  # still padded
        keys = queries if is_compressed else keys
    elif 1 < queries != keys:  # a model may pass the heads that share a key as if they were several tokens
        heads, kv_heads, queries = heads * queries, kernel.kv_heads, 1
    lengths = context.trace.options.lengths
    if generated and window.tokens and lengths:  # the model's own cache has dropped the rest
        keys = max(lengths) + generated
    causal = bool(args["causal"]) and queries > 1
    kernel = Attention((), heads, kv_heads, kernel.head_dim, kernel.dtype, causal, masked=biased, serving=True)
    caches, absorbed = [key, value], tuple[Kernel, ...]()
    if key == value:
        kernel = replace(kernel, key_bytes=kernel.head_dim * DTYPE_BYTES[kernel.dtype])
        _keep_once(graph, at, key)
    if latents := _latents(graph, at, writer.get(value), writer):
        caches = latents
        if generated:
            kernel, absorbed = _absorb(graph, at, kernel, writer[value], [writer[index] for index in latents])
    cache_share = 1.0
    if narrower := checkpoint_cache_dtype(context.trace):
        cache_share = DTYPE_BYTES[narrower] / DTYPE_BYTES[kernel.dtype]
        kernel = replace(kernel, key_bytes=cached_bytes(kernel) * cache_share)
    requests = _requests(batch, queries, keys, lengths, generated)
    if window.sparsity:
        node.before, kernel = sparse_kernels(kernel, requests, window)
        if graph.buffers[caches[0]].role == "kv_cache":
            tokens = batch * (max(lengths, default=keys) + context.generated_at_end)
            hold_sparse_cache(graph, at, window.sparsity, cached_bytes(kernel), tokens)
    else:
        kernel = attending(kernel, requests, window)
    node.kernels = (*absorbed, kernel)
    for index in dict.fromkeys(caches):
        if index in writer and writer[index].facts.call.name == "cat" and len(writer[index].reads) == 2:
            _append_in_place(graph, writer[index], window.kept_tokens, cache_share)


def _keep_once(graph: Graph, at: int, key: int) -> None:
    """Where the keys are also the values, the model's own cache has them twice."""
    following = graph.nodes[graph.buffers[key].born + 1 : at] if graph.buffers[key].role == "kv_cache" else []
    for node in following:
        is_append = node.facts.call.name == "cat" and graph.buffers[node.op.writes[0]].role == "kv_cache"
        if is_append and node.op.module == graph.nodes[at].op.module:
            for index in node.reads:
                if graph.buffers[index].role == "kv_cache":
                    graph.buffers[index].size_bytes = 0
            graph.remove(node)


def _behind(index: int, writer: dict[int, Node]) -> tuple[int, int]:
    """The tensor that `index` is only a rearranged copy of, and how many times the copy repeats it."""
    repeats = 1
    while index in writer and (node := writer[index]).facts.call.name in _SHUFFLES and node.reads[0] != index:
        source = node.facts.inputs[0]
        repeats *= max(1, node.facts.call.outputs[0]._replace(dtype=source.dtype).stored_bytes // source.stored_bytes)
        index = node.reads[0]
    return index, repeats


def _latents(graph: Graph, at: int, expansion: Node | None, writer: dict[int, Node]) -> list[int]:
    """In latent attention a linear layer makes the values from the cache. Returns the layer's tensors in the cache."""
    if expansion is None or expansion.family != "matmul" or graph.weight_factor(expansion) is None:
        return []
    latent = _behind(expansion.reads[expansion.facts.factors[0]], writer)[0]
    if graph.buffers[latent].role != "kv_cache" or latent not in writer:
        return []
    since = (
        node for node in graph.nodes[graph.buffers[latent].born : at] if node.op.module == writer[latent].op.module
    )
    written = (index for node in since for index in node.op.writes)
    return [index for index in written if graph.buffers[index].role == "kv_cache"]


def _absorb(
    graph: Graph, at: int, kernel: Attention, expansion: Node, appends: list[Node]
) -> tuple[Attention, tuple[Kernel, ...]]:
    """Decoding never expands the cache. The expansion's weights multiply the query and the result instead."""
    node = graph.nodes[at]
    rank, width = appends[0].facts.call.outputs[0].shape[-1], sum(each.facts.inputs[1].shape[-1] for each in appends)
    query, value = node.facts.call.args["query"], node.facts.call.args["value"]
    requests, plain = query.shape[0], query.shape[-1] - (width - rank)
    made = {*expansion.op.writes, node.reads[1]}
    node.reads = (node.reads[0], *(each.op.writes[0] for each in appends), expansion.reads[expansion.facts.factors[1]])
    for each in graph.nodes[graph.buffers[expansion.op.writes[0]].born : at]:
        if not made.isdisjoint(each.op.writes):
            graph.remove(each)
    products = (Matmul(kernel.heads, requests, n, k, kernel.dtype) for n, k in ((rank, plain), (value.shape[-1], rank)))
    key_bytes = width * DTYPE_BYTES[kernel.dtype]
    return replace(kernel, kv_heads=1, head_dim=(width + rank) // 2, key_bytes=key_bytes), tuple(products)


@lru_cache(maxsize=256)
def _requests(batch: int, queries: int, keys: int, lengths: tuple[int, ...], generated: int) -> Requests:
    """`queries` and `keys` are padded. Beams repeat each request."""
    if not lengths or batch % len(lengths):
        return ((batch, queries, keys),)
    padded = max(lengths)

    def own(size: int, length: int) -> int:
        return length + size - padded if size in (padded, padded + generated) else size

    counts = Counter((own(queries, length) if not generated else queries, own(keys, length)) for length in lengths)
    return tuple((count * batch // len(lengths), *sizes) for sizes, count in sorted(counts.items()))


def _append_in_place(graph: Graph, node: Node, kept_tokens: int, cache_share: float) -> None:
    """A paged cache takes the new tokens without copying the old ones, and frees those outside a window.

    `cache_share` is the size of the cache's type against the model's.
    """
    past, new = node.facts.inputs
    if node.kernels and (past.elements == 0 or past.shape[-1] == new.shape[-1] == node.facts.call.outputs[0].shape[-1]):
        node.kernels = (
            MemoryBoundKernel("strided", new.stored_bytes, new.stored_bytes, new.elements, new.dtype, name="copy_"),
        )
        node.facts = node.facts._replace(inputs=(new,), input_bytes=(new.stored_bytes,))
        old, grown = graph.buffers[node.reads[0]], graph.buffers[node.op.writes[0]]
        if kept_tokens and grown.role == "kv_cache":
            whole = node.op.call.outputs[0]
            grown.size_bytes = whole.stored_bytes * min(1, kept_tokens / whole.shape[-2])
            grown.token_power, grown.most_tokens = 0, kept_tokens
        if grown.role == "kv_cache":
            grown.size_bytes *= cache_share
        if old.role == "kv_cache":
            old.freed = max(old.born, min(old.freed, grown.born - 1))
            old.size_bytes, old.most_tokens = min(old.size_bytes, grown.size_bytes), grown.most_tokens
        node.reads = node.reads[1:]


def _drop_unread(graph: Graph, candidates: list[int], writer: dict[int, Node]) -> None:
    """Remove the operators that only fed attention its masks and repeated keys."""
    readers = Counter(index for node in graph.nodes for index in node.reads)
    while candidates:
        node = writer.get(candidates.pop())
        if node is None or any(
            readers[each] or graph.buffers[each].freed == len(graph.nodes) for each in node.op.writes
        ):
            continue
        for each in node.op.writes:
            writer.pop(each, None)
        readers.subtract(node.reads)
        candidates += node.reads
        graph.remove(node)


def unpad_cache(graph: Graph, context: Context) -> None:
    """Drop the cache's padding, as at the segment's last step. Tensors with a token axis have lost theirs already."""
    options, generated = context.trace.options, context.generated_at_end
    if not (options.mode == "generate" and options.lengths):
        return
    graph.chunked_tokens = 0 if generated else sum(options.lengths)

    @lru_cache
    def used_share(most_tokens: int) -> float:
        kept = [min(length + generated, most_tokens or length + generated) for length in options.lengths]
        return sum(kept) / max(kept) / len(kept)

    for buffer in graph.buffers:
        if buffer.role == "kv_cache" and not buffer.token_power:
            buffer.size_bytes = ceil(buffer.size_bytes * used_share(buffer.most_tokens))
