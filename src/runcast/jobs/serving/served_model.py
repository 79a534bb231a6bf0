"""A model as an engine runs it: the kernels of one decode step, and what it keeps in memory.

An engine lays all the tokens of a step side by side, whichever requests they belong to. So apart from attention, a
step with any number of tokens is the lowered decode step with that many rows.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil
from typing import NamedTuple

from runcast.base.errors import RuncastError
from runcast.runtimes.graph import Graph
from runcast.runtimes.kernels import Attention, Kernel, Matmul
from runcast.runtimes.lower import last_step
from runcast.runtimes.passes.engine_attention import cached_bytes, window_of
from runcast.runtimes.passes.serving import routed_part
from runcast.runtimes.peak import PARTS, lifetimes_of
from runcast.runtimes.target import Target
from runcast.trace.experts import idle_parameters
from runcast.trace.trace import ITEM_BYTES, Trace, Window
from runcast.trace.work import GroupedProduct


class ServedKernel(NamedTuple):
    kernel: Kernel
    per: str  # what its rows are: "token", "logits" for the head and sampling, or "state" for a recurrent update
    routed: GroupedProduct | None = None  # before any split


class AttentionLayer(NamedTuple):
    decode: Attention
    prefill: Attention  # differs in latent attention
    window: Window


class Stretch(NamedTuple):
    """What one device holds for the stretch of the model that starts at an attention layer."""

    weights_bytes: float
    experts_bytes: float  # among the weights
    token_bytes: float  # of its cache
    window: int


@dataclass(frozen=True, eq=False)
class ServedModel:
    """On one of the devices that share each layer."""

    rows: int  # that the kernels were lowered for
    launches: Counter[ServedKernel]
    attention: Counter[AttentionLayer]
    blocks: tuple[Stretch, ...]
    state_bytes: float  # of each request, whatever its length
    state_layers: int
    hidden_bytes: float  # of one token, between layers
    activation_bytes: float  # of one token, at the peak
    vocabulary: int
    sinks: bool  # attention has a learned score for attending to nothing
    is_multimodal: bool
    notes: tuple[str, ...]

    @property
    def layers(self) -> int:
        return self.attention.total() + self.state_layers


def check_servable(trace: Trace) -> None:
    if len(trace.segments) < 2 or trace.options.mode != "generate":
        raise RuncastError(
            f"the profile of {trace.name} has no decode step. Make it with --mode generate and 2 or more new tokens."
        )
    if any(op.phase == "encode" for op in trace.segments[0].ops):
        raise RuncastError(f"{trace.name} has an encoder, and only decoder-only models are simulated. Use predict.")
    if not any(storage.role == "kv_cache" for storage in trace.segments[-1].storages):
        raise RuncastError(f"{trace.name} was traced without a cache. Profile it with use_cache on.")


@lru_cache(maxsize=32)
def served_model(trace: Trace, target: Target) -> ServedModel:
    rows, last = trace.options.batch or 1, trace.segments[-1]
    # A norm's weights are read once whatever the rows. Left out, all that a stream moves is proportional to them.
    small = {each.name for each in trace.parameters if len(each.shape) < 2}
    storages = tuple(each._replace(size_bytes=0) if each.name in small else each for each in last.storages)
    segments = (*trace.segments[:-1], replace(last, storages=storages))
    # The cache is lowered in the model's own type, since a deployment chooses its own.
    checkpoint = replace(trace.checkpoint, kv_cache_dtype=None)
    graph, *_ = last_step(replace(trace, segments=segments, checkpoint=checkpoint), target)
    products = [at for at, node in enumerate(graph.nodes) if node.family == "matmul" and node.kernels]
    head = next(at for at in reversed(products) if graph.weight_factor(graph.nodes[at]) is not None)
    attends = [node for node in graph.nodes if node.family == "attention"]
    keys = {index for node in attends for index in node.reads}
    states = [
        index
        for index, buffer in enumerate(graph.buffers)
        if buffer.role == "kv_cache" and buffer.freed == len(graph.nodes) and index not in keys
    ]
    state_sizes = {storages[index].size_bytes // ITEM_BYTES[storages[index].dtype] for index in states}

    launches: Counter[ServedKernel] = Counter()
    for at, node in enumerate(graph.nodes):
        per = "logits" if at >= head else "state" if node.facts.elements in state_sizes else "token"
        for kernel in (*node.before, *node.kernels, *node.collectives):
            if not isinstance(kernel, Attention):
                launches[ServedKernel(kernel, per, routed_part(node) if isinstance(kernel, Matmul) else None)] += 1
    if not any(each.routed for each in launches) and any(idle_parameters(trace).values()):
        raise RuncastError(
            f"{trace.name} runs its experts one by one, which says nothing of other batches. Use predict."
        )
    attention: Counter[AttentionLayer] = Counter()
    for node in attends:
        kernel, args = node.kernels[-1], node.facts.call.args
        assert isinstance(kernel, Attention)
        decode = replace(kernel, requests=(), key_bytes=cached_bytes(kernel))
        prefill = replace(decode, causal=True)
        if kernel.key_bytes:  # a prompt's latent cache is expanded
            width = (args["query"].shape[-1] + args["value"].shape[-1]) // 2
            prefill = replace(prefill, kv_heads=kernel.heads, head_dim=width, key_bytes=0)
        attention[AttentionLayer(decode, prefill, window_of(node, trace))] += 1

    # An engine updates a recurrent state in place, where the model's own code makes copies of it.
    for node in graph.nodes:
        for index in node.op.writes if node.facts.elements in state_sizes else ():
            if graph.buffers[index].role == "activation":
                graph.buffers[index].size_bytes = 0
    live = lifetimes_of(graph, 0, decodes=True).live_bytes()[PARTS.index("activations")]
    source, logits = graph.nodes[head].facts.inputs[-2], graph.nodes[head].facts.call.outputs[0]
    updating = {node.op.module for node in graph.nodes if not set(states).isdisjoint(node.op.writes)}
    notes = ("A prompt updates the recurrent state once for every 64 tokens.",) * bool(states)
    return ServedModel(
        rows=rows,
        launches=launches,
        attention=attention,
        blocks=_blocks(
            graph, trace, sum(each.size_bytes for each in last.storages if each.name in small), source.shape[-1]
        ),
        state_bytes=sum(graph.buffers[index].held_bytes for index in states) / rows,
        state_layers=len(updating),
        hidden_bytes=source.stored_bytes / rows,
        activation_bytes=float(live[:head].max() - live[0]) / rows if head else 0.0,
        vocabulary=logits.shape[-1],
        sinks=any(name.endswith("sinks") for name in small),
        is_multimodal=checkpoint.is_multimodal,
        notes=(*checkpoint.notes, *graph.notes, *notes),
    )


def _blocks(graph: Graph, trace: Trace, other_bytes: float, hidden: int) -> tuple[Stretch, ...]:
    """Weights that the step does not read, such as a vision tower's, go with the first."""
    unread = {index for index, buffer in enumerate(graph.buffers) if buffer.role == "weight"}
    cached: set[int] = set()
    rows = [[other_bytes, 0.0, 0.0, 0]]
    for node in graph.nodes:
        if node.family == "attention" and isinstance(kernel := node.kernels[-1], Attention):
            size = kernel.kv_heads * cached_bytes(kernel)
            if cached:
                rows.append([0.0, 0.0, 0.0, 0])
            rows[-1][2:] = size * (node.reads[1] not in cached), window_of(node, trace).tokens  # some layers share one
            cached.add(node.reads[1])
        size = sum(graph.buffers[index].held_bytes for index in unread.intersection(node.op.reads))
        if (part := routed_part(node)) and isinstance(kernel := node.kernels[-1], Matmul):
            size *= _padding(kernel, part, hidden)
            rows[-1][1] += size
        rows[-1][0] += size
        unread.difference_update(node.op.reads)
    rows[0][0] += sum(graph.buffers[index].held_bytes for index in unread)
    return tuple(Stretch(weights, experts, token, int(window)) for weights, experts, token, window in rows)


def _padding(kernel: Matmul, part: GroupedProduct, hidden: int) -> float:
    """Kernels for mxfp4 experts take the hidden size in multiples of 256, and the inner size in multiples of 128."""
    if kernel.weight_dtype != "mxfp4":
        return 1
    step = 128 if part.n == hidden else 256
    return ceil(kernel.n / 256) * 256 * ceil(kernel.k / step) * step / (kernel.n * kernel.k)
