"""The key-value cache of one device: how large an engine makes it, and what a request holds of it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import ceil, inf
from typing import NamedTuple

from runcast.base.units import format_apart, format_bytes
from runcast.runtimes.served_model import HeldBlock, ServedModel
from runcast.runtimes.served_replica import Serving
from runcast.runtimes.serving_facts import GIB, MemoryNeeds
from runcast.step.job import Job

_MOST_SAMPLED_IN_WARM_UP = 1024
_TYPICAL_REQUEST_TOKENS = 4096
# The buffers for collectives were measured over NVSwitch. They go by the channels, of which PCIe has far fewer.
_PCIE_CHANNELS_SHARE = 1 / 8


@dataclass(frozen=True, slots=True)
class CacheShape:
    """Of the pipeline stage that has the least room."""

    capacity_bytes: float
    layers: tuple[tuple[float, int], ...]  # bytes of a token, and the window that they are kept for (0: all)
    state_bytes: float = 0.0  # of each request
    weights_bytes: float = 0.0
    logged_tokens: int = 0  # as vLLM 0.19 logs it: as if every layer kept every token
    page_tokens: int = 16
    needs: MemoryNeeds | None = None  # what the device holds besides

    def charge(self, final_tokens: int) -> tuple[float, float]:
        """What a request that grows to this length holds: fixed bytes, and bytes for each token that it has so far."""
        fixed, growing = self.state_bytes, 0.0
        for size, window in self.layers:
            fixed += size * self.page_tokens / 2  # its last page is half empty, on average
            if 0 < window < final_tokens:
                fixed += size * window
            else:
                growing += size
        return fixed, growing

    def bytes_of(self, tokens: int) -> float:
        fixed, growing = self.charge(tokens)
        return fixed + growing * tokens

    def requests_held(self, tokens: int) -> int:
        """How many requests of that length it holds at once."""
        return int(self.capacity_bytes / self.bytes_of(tokens))

    def tokens_held(self, request_tokens: int | None) -> int:
        """In requests of that length, or of no end. It is 0 where only states are kept, which any length fits."""
        length = request_tokens or inf
        token_bytes = sum(size * min(1, window / length) if window else size for size, window in self.layers)
        if not token_bytes:
            return 0
        tokens = int(max(self.capacity_bytes, 0) / (token_bytes + self.state_bytes / length))
        return tokens // self.page_tokens * self.page_tokens


class StepLimits(NamedTuple):
    tokens: int
    requests: int
    context: int | None  # the longest request with its answer


def cache_shape(job: Job, serving: Serving, limits: StepLimits) -> CacheShape:
    """What is left after the weights and the largest step that the limits allow."""
    blocks, pp = serving.model.blocks, serving.layout.pp
    edges = [ceil(stage * len(blocks) / pp) for stage in range(pp + 1)]
    stages = [
        _stage_cache(job, serving, limits, (*blocks[first:end], *_draft_layer(serving)), samples=True)
        if end == len(blocks)
        else _stage_cache(job, serving, limits, blocks[first:end], samples=False)
        for first, end in pairwise(edges)
    ]
    return min(stages, key=lambda stage: stage.capacity_bytes / stage.bytes_of(_TYPICAL_REQUEST_TOKENS))


def _draft_layer(serving: Serving) -> tuple[HeldBlock, ...]:
    """One more layer with the model's widest cache, and a projection of a token's embedding beside its hidden state."""
    if not serving.drafts:
        return ()
    model = serving.model
    widest = max(model.blocks, key=lambda block: (not block.kept_tokens, block.token_bytes))
    # The first block also has the embeddings, and the last the head.
    typical = max(model.blocks[1:-1] or model.blocks[-1:], key=lambda block: block.weights_bytes)
    projection_bytes = model.hidden_bytes**2  # twice the square of the hidden size, at two bytes each
    weights_bytes = typical.weights_bytes + projection_bytes
    return (replace(widest, weights_bytes=weights_bytes, experts_bytes=typical.experts_bytes),)


def _stage_cache(
    job: Job, serving: Serving, limits: StepLimits, blocks: Sequence[HeldBlock], *, samples: bool
) -> CacheShape:
    engine, model = job.engine, serving.model
    needs = _memory_needs(job, serving, limits, blocks, samples=samples)
    capacity_bytes = engine.server.cache_bytes(engine.facts, needs)
    by_kept_tokens: dict[int, float] = defaultdict(float)
    for block in blocks:
        kept_tokens = block.kept_tokens if engine.facts.frees_windows else 0
        by_kept_tokens[kept_tokens] += block.cached_bytes(serving.cache_share)
    logged_token_bytes = sum(by_kept_tokens.values()) * model.layers / max(model.attention_layers, 1)
    # A recurrent layer keeps a state for each draft token, since any of them may be the last that is accepted.
    state_bytes = model.state_bytes * (1 + serving.drafts) / serving.layout.pp
    page_tokens, tokens = engine.facts.page_tokens, 0
    if logged_token_bytes:
        tokens = int(max(capacity_bytes, 0) / logged_token_bytes) // page_tokens * page_tokens
    return CacheShape(
        capacity_bytes=capacity_bytes,
        layers=tuple((token_bytes, kept_tokens) for kept_tokens, token_bytes in by_kept_tokens.items()),
        state_bytes=state_bytes + sum(block.request_bytes for block in blocks),
        weights_bytes=needs.weights_bytes,
        logged_tokens=tokens,
        page_tokens=page_tokens,
        needs=needs,
    )


def _memory_needs(
    job: Job, serving: Serving, limits: StepLimits, blocks: Sequence[HeldBlock], *, samples: bool
) -> MemoryNeeds:
    fitted, model, layout = job.engine.fitted, serving.model, serving.layout
    copies = 1 + serving.redundant_experts / max(model.experts, 1)  # of the mean expert
    others_share = 1 - copies / layout.dp_attention_size  # of the experts, that only other replicas hold
    step_bytes = limits.tokens * model.activation_bytes
    if samples:
        sampled = min(limits.tokens, limits.requests, _MOST_SAMPLED_IN_WARM_UP)
        step_bytes = max(step_bytes, sampled * model.vocabulary * fitted["logit_bytes"])
    runtime_gib, graphs_gib = fitted["runtime_gib"], 0.0
    if layout.tp > 1:
        runtime_gib += fitted["peers_gib"] * (_PCIE_CHANNELS_SHARE if job.device.link.startswith("pcie") else 1)
    if job.engine.facts.decode_graph_tokens:
        graphs_gib = fitted["graphs_gib"] + fitted["graphs_layer_gib"] * model.layers / layout.pp
    return MemoryNeeds(
        device=job.device,
        release=job.engine.release,
        weights_bytes=sum(block.weights_bytes - block.experts_bytes * others_share for block in blocks),
        step_bytes=step_bytes,
        runtime_bytes=runtime_gib * GIB,
        graph_bytes=graphs_gib * GIB,
        step_tokens=limits.tokens,
        replica_devices=layout.tp * layout.pp,
        context=limits.context,
        is_multimodal=model.is_multimodal,
    )


def memory_sum(job: Job, needs: MemoryNeeds) -> str:
    """What the engine counts before it sizes its cache, against what it may use, in words."""
    engine, device = job.engine, job.device
    names = {
        "weights_bytes": "weights",
        "step_bytes": f"activations for steps of {needs.step_tokens:,} tokens",
        "runtime_bytes": "the runtime's buffers",
        "graph_bytes": "CUDA graphs",
    }
    cache_bytes = engine.server.cache_bytes(engine.facts, needs)

    def gained_without(part: str) -> float:
        return engine.server.cache_bytes(engine.facts, needs._replace(**{part: 0})) - cache_bytes  # type: ignore[arg-type]

    counted = {name: getattr(needs, part) for part, name in names.items() if gained_without(part) > 0}
    total_bytes = sum(counted.values())
    # An engine may give its cache only a share of what is left.
    usable_bytes = total_bytes + cache_bytes * needs.weights_bytes / gained_without("weights_bytes")
    parts = " + ".join(f"{format_bytes(size)} of {name}" for name, size in counted.items())
    needed, usable = format_apart(format_bytes, total_bytes, usable_bytes)
    total, whole = f" = {needed}" if len(counted) > 1 else "", format_bytes(device.memory_bytes)
    return f"{parts}{total}, against the {usable} that {job.runtime.name} may fill of the device's {whole}"


class StateBlocks(NamedTuple):
    total: int
    per_request: int  # at the least


def state_blocks(model: ServedModel, cache: CacheShape, drafts: int) -> StateBlocks:
    """vLLM's blocks for a model with recurrent layers.

    Layers go in equal groups, as large as the rarer kind of layer is many. A block has a page for each layer of a
    group, as large as one layer's state. A request takes a block from every group, and more for draft tokens.
    """
    attention_layers = model.attention_layers
    group = min(model.state_layers, attention_layers or model.state_layers)
    block_bytes = cache.state_bytes / (1 + drafts) / model.state_layers * group
    groups = ceil(model.state_layers / group) * (1 + drafts) + max(ceil(attention_layers / group), 1)
    return StateBlocks(int(cache.capacity_bytes / block_bytes), groups)
