"""Sparse and compressed attention, as the kernels of engines and of training frameworks run it.

transformers scores every key in fp32, builds a mask from the best, and attends to all keys under that mask. The kernels
score and choose in one pass, and then read only the keys that were chosen.
"""

from dataclasses import replace
from math import ceil
from typing import NamedTuple

from runcast.runtimes.context import Context
from runcast.runtimes.graph import Buffer, Graph, Node
from runcast.runtimes.kernels import DTYPE_BYTES, Attention, Indexer, MemoryBoundKernel
from runcast.trace.choosers import choosers_of
from runcast.trace.trace import Sparsity, Trace, Window

Requests = tuple[tuple[int, int, int], ...]

_INDEX_SCALE_BYTES = 4  # an engine keeps each index key in fp8, with a scale
_FP8_SCALE_GROUP = 32  # values, for each byte of scales in an fp8 cache


class SparseKernels(NamedTuple):
    indexer: tuple[Indexer, ...]  # one or none
    attention: Attention


def sparse_kernels(dense: Attention, requests: Requests, window: Window) -> SparseKernels:
    """For these (how many, queries, tokens of context). Prompts no longer than the selection attend densely."""
    sparsity = window.sparsity
    assert sparsity is not None
    is_prompt = any(queries > 1 for _, queries, _ in requests)
    kernel = replace(dense, requests=requests, causal=is_prompt, masked=False, window=0, selected=0, compression=1)
    if is_prompt and sparsity.compression == 1 and all(keys <= sparsity.selected for _, _, keys in requests):
        return SparseKernels((), kernel)
    # A query reads the tokens in its window as they are, and the earlier ones compressed.
    held = tuple(
        (count, queries, min(keys, window.tokens) + keys // sparsity.compression) for count, queries, keys in requests
    )
    selected = sparsity.selected + window.tokens if sparsity.selected else 0
    kernel = replace(kernel, requests=held, selected=selected, compression=sparsity.compression)
    if sparsity.latent_dim:  # all heads read one cached entry, which is never expanded
        width = sparsity.latent_dim + sparsity.rotary_dim
        key_bytes = dense.key_bytes or width * DTYPE_BYTES[dense.dtype]
        kernel = replace(kernel, kv_heads=1, head_dim=(width + sparsity.latent_dim) // 2, key_bytes=key_bytes)
    elif sparsity.compression > 1:
        kernel = replace(kernel, kv_heads=1)
    return SparseKernels(_indexer(sparsity, requests, dense), kernel)


def _indexer(sparsity: Sparsity, requests: Requests, dense: Attention) -> tuple[Indexer, ...]:
    if not sparsity.index_heads or dense.backward:  # no gradient goes through the choice
        return ()
    compression, dtype = sparsity.index_compression, "fp8" if dense.serving else dense.dtype
    scored = tuple((count, queries, max(keys // compression, 1)) for count, queries, keys in requests)
    heads, head_dim = sparsity.index_heads, sparsity.index_dim
    return (Indexer(scored, heads, head_dim, sparsity.selected, dtype, compression=compression),)


def index_bytes(sparsity: Sparsity) -> float:
    """Of the index keys that an engine keeps for one token."""
    return (sparsity.index_dim + _INDEX_SCALE_BYTES) / sparsity.index_compression if sparsity.index_heads else 0.0


def unfinished_entry_bytes(sparsity: Sparsity, head_dim: int) -> int:
    """The values and gates, in fp32, of the tokens that a request's next compressed entry will stand for."""
    return sparsity.compression * 2 * head_dim * 4 if sparsity.compression > 1 else 0


def fp8_extra_bytes(sparsity: Sparsity, key_bytes: float) -> float:
    """What a cached entry has in fp8 beyond a byte for each value: scales, and a rotary part that stays in 16 bits."""
    if not sparsity.latent_dim and sparsity.compression == 1:
        return 0.0
    return sparsity.rotary_dim + (key_bytes / 2 - sparsity.rotary_dim) // _FP8_SCALE_GROUP


def fuse_choosers(graph: Graph, trace: Trace) -> list[int]:
    """A chooser keeps its linear layers. One kernel norms, turns and stores their results, and no mask is made.

    Returns the buffers that the removed operators read.
    """
    choosers = choosers_of(trace)
    inside = {path: each for path in trace.modules for each in choosers if f"{path}.".startswith(each)}
    linear = {node.op.module for node in graph.nodes if _is_linear(graph, node) and node.op.module in inside}
    linear -= {each.removesuffix(".") for each in choosers}
    products: dict[str, list[Node]] = {}
    chosen: set[int] = set()
    unread: list[int] = []
    for node in graph.nodes:
        chooser = inside.get(node.op.module)
        is_forward = node.op.phase != "backward" or node.op.recomputed
        if chooser and (node.op.module in linear or _is_linear(graph, node)):
            if is_forward and node.family == "matmul":
                products.setdefault(f"{chooser}{node.op.recomputed}", []).append(node)
        elif chooser or (is_forward and _may_apply_choice(node, trace) and not chosen.isdisjoint(node.reads)):
            unread += node.reads
            chosen.update(node.op.writes)
            _remove(graph, node)
    for node in graph.nodes:  # the blank masks that the choice was written into
        if node.family == "fill" and not chosen.isdisjoint(node.op.writes):
            graph.remove(node)
    for nodes in products.values():
        size_bytes = sum(node.facts.output_bytes[0] for node in nodes)
        (result,), elements = nodes[-1].facts.call.outputs, sum(each.facts.call.outputs[0].elements for each in nodes)
        storing = MemoryBoundKernel("fused", size_bytes, size_bytes, elements, result.dtype, name="layer_norm")
        nodes[-1].before += (storing,)
    return unread


def _may_apply_choice(node: Node, trace: Trace) -> bool:
    window = trace.windows.get(node.op.module)
    return window is not None and window.sparsity is not None and node.family not in ("attention", "matmul")


def _is_linear(graph: Graph, node: Node) -> bool:
    return node.family == "matmul" and graph.weight_factor(node) is not None


def _remove(graph: Graph, node: Node) -> None:
    """The gradient of a chooser's own small weights is still held."""
    if any(graph.buffers[index].role == "gradient" for index in node.op.writes):
        node.kernels = ()
        return
    for index in node.reads:
        if graph.buffers[index].role == "kv_cache" and graph.buffers[index].born < 0 and node.facts.call.name != "cat":
            graph.buffers[index].size_bytes = 0
    graph.remove(node)


def hold_sparse_cache(graph: Graph, at: int, sparsity: Sparsity, entry_bytes: float, tokens: int) -> None:
    """The index keys and the compressed entries of so many tokens, in place of those that the choosers kept."""
    token_bytes = index_bytes(sparsity) + (entry_bytes / sparsity.compression if sparsity.compression > 1 else 0)
    born = -1 if graph.nodes[at].op.phase == "decode" else at
    graph.buffers.append(Buffer(ceil(tokens * token_bytes), "kv_cache", born, len(graph.nodes), batch_power=1))


def train_sparsely(graph: Graph, context: Context) -> None:
    """A framework with attention kernels of its own has those for sparse attention too."""
    trace, share = context.trace, 1 / context.layout.cp
    is_sparse = any(window.sparsity for window in trace.windows.values())
    if not is_sparse or trace.options.mode != "train" or not context.training.flash_attention:
        return
    fuse_choosers(graph, trace)
    for node in graph.nodes:
        window = trace.windows.get(node.op.module)
        if not (window and window.sparsity and node.kernels and isinstance(dense := node.kernels[-1], Attention)):
            continue
        ((batch, tokens, _),) = dense.requests
        indexers, attention = sparse_kernels(dense, ((batch, tokens, tokens),), window)
        node.kernels = (attention,)
        node.before += tuple(replace(each, heads=ceil(each.heads * share)) for each in indexers)
