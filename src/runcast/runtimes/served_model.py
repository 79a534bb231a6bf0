"""A model as an engine runs it: the kernels of one decode step, and what it keeps in memory."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil
from typing import NamedTuple

from runcast.base.errors import RuncastError
from runcast.runtimes.graph import Graph, Node
from runcast.runtimes.kernels import Attention, Indexer, Kernel, Matmul, MemoryBoundKernel, Scan
from runcast.runtimes.layout import Layout
from runcast.runtimes.lower import last_step, narrowed
from runcast.runtimes.passes.engine_attention import cached_bytes, window_of
from runcast.runtimes.passes.serving import routed_part
from runcast.runtimes.passes.sparse_attention import (
    fp8_extra_bytes,
    index_bytes,
    unfinished_entry_bytes,
)
from runcast.runtimes.peak import PARTS, lifetimes_of
from runcast.runtimes.step_shape import STATE_TOKENS
from runcast.runtimes.target import Target
from runcast.trace.choosers import unknown_indexers
from runcast.trace.experts import idle_parameters
from runcast.trace.trace import ITEM_BYTES, Trace, Window
from runcast.trace.work import GroupedProduct


class NotServable(RuncastError):
    """The trace does not tell what an engine's steps of other shapes run."""


class ServedKernel(NamedTuple):
    kernel: Kernel
    part: str  # one of `step_shape.DENSE_PARTS`
    routed: GroupedProduct | None = None  # before any split


class AttentionLayer(NamedTuple):
    decode: Attention
    prefill: Attention
    window: Window

    @property
    def is_latent(self) -> bool:
        return self.decode.kv_heads != self.prefill.kv_heads


@dataclass(slots=True)
class HeldBlock:
    """What one device holds for the part of the model from one attention layer or scan to the next."""

    weights_bytes: float = 0.0
    experts_bytes: float = 0.0  # among the weights
    token_bytes: float = 0.0  # of its cache
    kept_tokens: int = 0  # of each request; 0: all
    index_bytes: float = 0.0  # of a token's index key, whatever the cache's type
    narrow_extra_bytes: float = 0.0  # that a token has besides in a narrower cache
    request_bytes: float = 0.0  # beside compressed entries, whatever the request's length

    def cached_bytes(self, cache_share: float) -> float:
        """Of one token, in a cache whose type has that size against the model's."""
        extra_bytes = self.narrow_extra_bytes if cache_share < 1 else 0
        return self.token_bytes * cache_share + extra_bytes + self.index_bytes


@dataclass(frozen=True, eq=False)
class ServedModel:
    """On one of the devices that share each layer."""

    name: str
    target: Target
    modules: tuple[str, ...]
    rows: int  # that the kernels were lowered for
    launches: Mapping[ServedKernel, Sequence[str]]  # with the module of each time that it runs
    attention: Mapping[AttentionLayer, Sequence[str]]
    scans: Mapping[Scan, Sequence[str]]  # of one token
    blocks: tuple[HeldBlock, ...]
    state_bytes: float  # of each request, whatever its length
    state_layers: int
    reference_layers: int  # for which no engine's kernel is known, so that they are priced as the model's own code
    hidden_bytes: float  # of one token, between layers
    activation_bytes: float  # of one token, at the peak
    vocabulary: int
    sinks: bool  # attention has a learned score for attending to nothing
    is_multimodal: bool
    notes: tuple[str, ...]

    @property
    def attention_layers(self) -> int:
        return sum(map(len, self.attention.values()))

    @property
    def layers(self) -> int:
        return self.attention_layers + self.state_layers

    @property
    def experts(self) -> int:
        """The fewest that any layer of experts has, and 0 for a dense model."""
        return min((each.routed.groups for each in self.launches if each.routed), default=0)


def check_servable(trace: Trace) -> None:
    if len(trace.segments) < 2 or trace.options.mode != "generate":
        raise NotServable(
            f"the profile of {trace.name} has no decode step. Make it with --mode generate and 2 or more new tokens."
        )
    if any(op.phase == "encode" for op in trace.segments[0].ops):
        raise NotServable(f"{trace.name} has an encoder, and only decoder-only models are simulated. Use predict.")
    if not any(storage.role == "kv_cache" for storage in trace.segments[-1].storages):
        raise NotServable(f"{trace.name} was traced without a cache. Profile it with use_cache on.")


def served_model(trace: Trace, target: Target) -> ServedModel:
    """Of the layout, only tp counts: `served_steps` adds the rest."""
    return _served_model(trace, narrowed(replace(target, layout=Layout(tp=target.layout.tp)), trace))


@lru_cache(maxsize=32)
def _served_model(trace: Trace, target: Target) -> ServedModel:
    check_servable(trace)
    rows, storages = trace.options.batch or 1, trace.segments[-1].storages
    vectors = {each.name for each in trace.parameters if len(each.shape) < 2}
    graph = _decode_step(trace, target, vectors)
    head = _head_position(graph, trace)
    states = _recurrent_states(graph)
    scans = _scans(graph)
    unknown_states = states.difference(*(node.reads for node in graph.nodes if node.family == "scan"))
    state_sizes = {storages[index].size_bytes // ITEM_BYTES[storages[index].dtype] for index in unknown_states}
    reference_layers = {node.op.module for node in graph.nodes if not unknown_states.isdisjoint(node.op.writes)}
    scanned = {node.op.module for node in graph.nodes if node.family == "scan"}
    launches = _launches(graph, head, state_sizes, reference_layers, target.layout.tp)
    if not any(each.routed for each in launches) and any(idle_parameters(trace).values()):
        raise NotServable(
            f"{trace.name} runs its experts one by one, which says nothing of other batches. Use predict."
        )
    hidden, logits = graph.nodes[head].facts.inputs[-2], graph.nodes[head].facts.call.outputs[0]
    vector_bytes = sum(each.size_bytes for each in storages if each.name in vectors)
    notes = [*trace.checkpoint.notes, *graph.notes]
    if reference_layers:
        kinds = ", ".join(sorted({trace.modules[module] for module in reference_layers}))
        notes.append(
            f"No engine's kernel is known for {kinds}, so it is priced as the model's own code. A prompt is taken to "
            f"update its state once for every {STATE_TOKENS} tokens."
        )
    if indexers := unknown_indexers(trace):
        notes.append(
            f"No engine's kernel is known for {trace.modules[indexers[0]]}, so it is priced as the model's own code, "
            "and its layer's attention as dense. Its keys are left out of the cache. If this profile is from an older "
            "runcast, make it again."
        )
    return ServedModel(
        name=trace.name,
        target=target,
        modules=tuple(trace.modules),
        rows=rows,
        launches=launches,
        attention=_attention_layers(graph, trace, rows),
        scans=scans,
        blocks=_blocks(graph, trace, vector_bytes, hidden.shape[-1], target.layout.tp),
        state_bytes=sum(graph.buffers[index].held_bytes for index in states) / rows,
        state_layers=len(scanned | reference_layers),
        reference_layers=len(reference_layers) + len(indexers),
        hidden_bytes=hidden.stored_bytes / rows,
        activation_bytes=_activation_bytes(graph, head, state_sizes) / rows,
        vocabulary=logits.shape[-1],
        sinks=any(name.endswith("sinks") for name in vectors),
        is_multimodal=trace.checkpoint.is_multimodal,
        notes=tuple(notes),
    )


def _decode_step(trace: Trace, target: Target, vectors: set[str]) -> Graph:
    last = trace.segments[-1]
    # A norm's weights are read once whatever the rows. Left out, all that such a kernel moves is in proportion to them.
    storages = tuple(each._replace(size_bytes=0) if each.name in vectors else each for each in last.storages)
    segments = (*trace.segments[:-1], replace(last, storages=storages))
    # The cache is lowered in the model's own type, since a deployment chooses its own.
    checkpoint = replace(trace.checkpoint, kv_cache_dtype=None)
    return last_step(replace(trace, segments=segments, checkpoint=checkpoint), target)[0]


def _head_position(graph: Graph, trace: Trace) -> int:
    """That of the last linear layer."""
    for at in reversed(range(len(graph.nodes))):
        node = graph.nodes[at]
        if node.family == "matmul" and node.kernels and graph.weight_factor(node) is not None:
            return at
    raise NotServable(f"{trace.name} has no linear layer that gives its logits. Use predict.")


def _recurrent_states(graph: Graph) -> set[int]:
    """The buffers of the cache that no attention reads."""
    keys = {index for node in graph.nodes if node.family == "attention" for index in node.reads}
    touched = {index for node in graph.nodes for index in node.op.reads + node.op.writes}
    lasting = (
        index for index in touched if graph.buffers[index].size_bytes and graph.buffers[index].freed == len(graph.nodes)
    )
    return {index for index in lasting if graph.buffers[index].role == "kv_cache" and index not in keys}


def _launches(
    graph: Graph, head: int, state_sizes: set[int], reference_layers: set[str], tp: int
) -> dict[ServedKernel, list[str]]:
    def updates_state(node: Node, kernel: Kernel) -> bool:
        # A fused kernel belongs to the last of its operators, which may be a small one.
        is_fused = isinstance(kernel, MemoryBoundKernel) and {kernel.elements, kernel.elements * tp} & state_sizes
        return bool(is_fused) or node.facts.elements in state_sizes

    launches: dict[ServedKernel, list[str]] = defaultdict(list)
    for at, node in enumerate(graph.nodes):
        for kernel in (*node.before, *node.kernels, *node.collectives):
            if isinstance(kernel, Attention | Indexer | Scan):
                continue
            part = "tokens"
            if at >= head:
                part = "logits"
            elif node.op.module in reference_layers and updates_state(node, kernel):
                part = "states"
            routed = routed_part(node) if isinstance(kernel, Matmul) else None
            launches[ServedKernel(kernel, part, routed)].append(node.module)
    return dict(launches)


def _attention_kernel(node: Node) -> Attention | None:
    kernel = node.kernels[-1] if node.family == "attention" and node.kernels else None
    return kernel if isinstance(kernel, Attention) else None


def _scan_kernel(node: Node) -> Scan | None:
    return next((kernel for kernel in node.kernels if isinstance(kernel, Scan)), None)


def _scans(graph: Graph) -> dict[Scan, list[str]]:
    scans: dict[Scan, list[str]] = defaultdict(list)
    for node in graph.nodes:
        if kernel := _scan_kernel(node):
            scans[replace(kernel, sequences=1)].append(node.module)
    return dict(scans)


def _attention_layers(graph: Graph, trace: Trace, rows: int) -> dict[AttentionLayer, list[str]]:
    layers: dict[AttentionLayer, list[str]] = defaultdict(list)
    for node in graph.nodes:
        if not (kernel := _attention_kernel(node)):
            continue
        if sum(requests for requests, _, _ in kernel.requests) != rows:
            raise NotServable(f"{trace.name} decodes several sequences for each request, as beams do. Use predict.")
        decode = replace(kernel, requests=(), key_bytes=cached_bytes(kernel), selected=0, compression=1)
        prefill = replace(decode, causal=True)
        if kernel.key_bytes and node.reads[1] != node.reads[2]:  # a prompt's latent cache is expanded
            args = node.facts.call.args
            width = (args["query"].shape[-1] + args["value"].shape[-1]) // 2
            prefill = replace(prefill, kv_heads=kernel.heads, head_dim=width, key_bytes=0)
        layers[AttentionLayer(decode, prefill, window_of(node, trace))].append(node.module)
    return dict(layers)


def _activation_bytes(graph: Graph, head: int, state_sizes: set[int]) -> float:
    """At their peak before the head. An engine updates a recurrent state in place, where the model's code copies it."""
    for node in graph.nodes:
        if node.facts.elements in state_sizes:
            for index in node.op.writes:
                if graph.buffers[index].role == "activation":
                    graph.buffers[index].size_bytes = 0
    live = lifetimes_of(graph, 0, decodes=True).live_bytes()[PARTS.index("activations")]
    return float(live[:head].max() - live[0]) if head else 0.0


def _blocks(graph: Graph, trace: Trace, vector_bytes: float, hidden_size: int, tp: int) -> tuple[HeldBlock, ...]:
    """Weights that the step does not read, such as a vision tower's, go with the first, divided by tp."""
    unread = {index for index, buffer in enumerate(graph.buffers) if buffer.role == "weight"}
    caches: set[int] = set()
    blocks, has_layer = [HeldBlock(weights_bytes=vector_bytes)], False
    for node in graph.nodes:
        attention = _attention_kernel(node)
        if attention or _scan_kernel(node):
            if has_layer:
                blocks.append(HeldBlock())
            has_layer = True
        if attention:
            if node.reads[1] not in caches:  # some layers share an earlier one's
                _hold_cache(blocks[-1], attention, window_of(node, trace))
            caches.add(node.reads[1])
        size_bytes = sum(graph.buffers[index].held_bytes for index in unread.intersection(node.op.reads))
        if (part := routed_part(node)) and isinstance(product := node.kernels[-1], Matmul):
            size_bytes *= _padding(product, part, hidden_size)
            blocks[-1].experts_bytes += size_bytes
        blocks[-1].weights_bytes += size_bytes
        unread.difference_update(node.op.reads)
    blocks[0].weights_bytes += sum(graph.buffers[index].held_bytes for index in unread) / tp
    return tuple(blocks)


def _hold_cache(block: HeldBlock, attention: Attention, window: Window) -> None:
    block.token_bytes, block.kept_tokens = attention.kv_heads * cached_bytes(attention), window.kept_tokens
    if not (sparsity := window.sparsity):
        return
    block.request_bytes = window.tokens * block.token_bytes + unfinished_entry_bytes(sparsity, attention.head_dim)
    block.narrow_extra_bytes = fp8_extra_bytes(sparsity, cached_bytes(attention)) / sparsity.compression
    block.token_bytes, block.kept_tokens = block.token_bytes / sparsity.compression, 0
    block.index_bytes = index_bytes(sparsity)


def _padding(kernel: Matmul, part: GroupedProduct, hidden_size: int) -> float:
    """Kernels for mxfp4 experts take the hidden size in multiples of 256, and the inner size in multiples of 128."""
    if kernel.weight_dtype != "mxfp4":
        return 1
    step = 128 if part.n == hidden_size else 256
    return ceil(kernel.n / 256) * 256 * ceil(kernel.k / step) * step / (kernel.n * kernel.k)
