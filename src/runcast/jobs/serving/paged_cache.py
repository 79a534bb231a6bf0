"""The key-value cache of one device: how large an engine makes it, and the prefixes that requests share in it."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from runcast.hardware.device import Device
from runcast.jobs.serving.served_model import ServedModel
from runcast.jobs.serving.step_tables import Spread
from runcast.runtimes.engine import Engine
from runcast.runtimes.serving_facts import MemoryNeeds

# The buffers for collectives were measured over NVSwitch. They go by the channels, of which PCIe has far fewer.
_PCIE_CHANNELS_SHARE = 1 / 8


@dataclass(frozen=True, slots=True)
class CacheShape:
    """Of the pipeline stage that has the least room."""

    capacity_bytes: float
    layers: tuple[tuple[float, int], ...]  # bytes of a token, and the window that they are kept for (0: all)
    state_bytes: float = 0.0  # of each request
    weights_bytes: float = 0.0
    tokens: int = 0  # as vLLM reports it: as if every layer kept every token
    page_tokens: int = 16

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


class StepLimits(NamedTuple):
    tokens: int
    requests: int
    context: int | None  # the longest request with its answer


def cache_shape(
    model: ServedModel, spread: Spread, engine: Engine, device: Device, cache_share: float, limits: StepLimits
) -> CacheShape:
    """What is left after the weights and the largest step that the limits allow."""
    fitted, stages = engine.fitted, []
    peers_gib = 0.0
    if spread.tp > 1:
        peers_gib = fitted["peers_gib"] * (_PCIE_CHANNELS_SHARE if device.link.startswith("pcie") else 1)
    graphs_gib = 0.0
    if engine.facts.decode_graph_tokens:
        graphs_gib = fitted["graphs_gib"] + fitted["graphs_layer_gib"] * model.layers / spread.pp
    per_stage = ceil(len(model.blocks) / spread.pp)
    for first in range(0, len(model.blocks), per_stage):
        blocks = model.blocks[first : first + per_stage]
        weights = sum(each.weights_bytes - each.experts_bytes * (1 - 1 / spread.dp_attention_size) for each in blocks)
        step_bytes = limits.tokens * model.activation_bytes
        if first + per_stage >= len(model.blocks):  # the last stage samples
            sampled = min(limits.tokens, limits.requests, 1024)
            step_bytes = max(step_bytes, sampled * model.vocabulary * fitted["logit_bytes"])
        needs = MemoryNeeds(
            device=device,
            release=engine.release,
            weights_bytes=weights,
            step_bytes=step_bytes,
            runtime_bytes=(fitted["runtime_gib"] + peers_gib) * 2**30,
            graph_bytes=graphs_gib * 2**30,
            step_tokens=limits.tokens,
            replica_devices=spread.tp * spread.pp,
            context=limits.context,
            is_multimodal=model.is_multimodal,
        )
        free = engine.server.cache_bytes(engine.facts, needs)
        layers: Counter[int] = Counter()
        for each in blocks:
            layers[each.window] += each.token_bytes * cache_share  # type: ignore[assignment]
        token_bytes = layers.total() * (1 + model.state_layers / len(model.blocks))
        tokens = (
            int(max(free, 0) / token_bytes) // engine.facts.page_tokens * engine.facts.page_tokens if token_bytes else 0
        )
        sizes = tuple((size, window) for window, size in layers.items())
        stages.append(CacheShape(free, sizes, model.state_bytes / spread.pp, weights, tokens, engine.facts.page_tokens))
    return min(stages, key=lambda stage: stage.capacity_bytes / stage.bytes_of(4096))


class StateBlocks(NamedTuple):
    total: int
    per_request: int  # at the least


def state_blocks(model: ServedModel, cache: CacheShape) -> StateBlocks:
    """vLLM's blocks for a model with recurrent layers.

    Layers go in equal groups, as large as the rarer kind of layer is many. A block has a page for each layer of a
    group, as large as one layer's state. A request takes a block from every group.
    """
    attention_layers = model.attention.total()
    group = min(model.state_layers, attention_layers or model.state_layers)
    block_bytes = cache.state_bytes / model.state_layers * group
    groups = ceil(model.state_layers / group) + max(ceil(attention_layers / group), 1)
    return StateBlocks(int(cache.capacity_bytes / block_bytes), groups)


class PrefixPool:
    """Blocks of prompts, by their ids. One that no request holds stays until its room is needed."""

    def __init__(self) -> None:
        self._holders: Counter[Hashable] = Counter()
        self._sizes: dict[Hashable, float] = {}
        self._idle: OrderedDict[Hashable, None] = OrderedDict()
        self._idle_bytes = 0.0

    def hits(self, blocks: Sequence[Hashable]) -> int:
        return next((count for count, block in enumerate(blocks) if block not in self._sizes), len(blocks))

    def needs(self, blocks: Sequence[Hashable], block_bytes: float) -> float:
        """The bytes that holding them would put in use."""
        return sum(self._sizes.get(block, block_bytes) for block in blocks if not self._holders[block])

    def hold(self, blocks: Sequence[Hashable], block_bytes: float) -> None:
        for block in blocks:
            self._holders[block] += 1
            if self._idle.pop(block, True) is None:
                self._idle_bytes -= self._sizes[block]
            self._sizes.setdefault(block, block_bytes)

    def release(self, blocks: Sequence[Hashable]) -> float:
        """Returns the bytes that are no longer in use. The end of a prompt is evicted before its start."""
        before = self._idle_bytes
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                self._idle[block] = None
                self._idle_bytes += self._sizes[block]
        return self._idle_bytes - before

    def shrink(self, free_bytes: float) -> None:
        while self._idle and self._idle_bytes > free_bytes:
            self._idle_bytes -= self._sizes.pop(self._idle.popitem(last=False)[0])
