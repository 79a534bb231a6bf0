"""One micro-batch on a folded model, lowered by the real passes, and the memory that it implies for a whole layout.

It is lowered as if a replica were alone, so that all the layouts which divide a layer in the same way can share it.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from runcast.jobs.planning.folding import Folded
from runcast.runtimes.block_spans import spans_of
from runcast.runtimes.caching_allocator import ALLOCATOR, RUNTIME_BYTES
from runcast.runtimes.context import Context
from runcast.runtimes.graph import Graph
from runcast.runtimes.layout import Layout
from runcast.runtimes.lower import Lowered, lower
from runcast.runtimes.parallel.accumulation import accumulate
from runcast.runtimes.parallel.expert_parallel import expert_spread
from runcast.runtimes.parallel.pipeline_parallel import bytes_between_stages, in_flight, rank_layers
from runcast.runtimes.parallel.sharding import (
    Sharding,
    buckets,
    cast_share,
    copies_into_buckets,
    holders_of,
    sent_share,
)
from runcast.runtimes.peak import PARTS
from runcast.runtimes.runtime import OwnPass
from runcast.runtimes.target import Target


class Footprint(NamedTuple):
    """Bytes on one device, before replicas divide anything."""

    weights: float
    gradients: float
    optimizer: float
    saved: float  # the activations at the end of the forward pass
    activations: float  # at their peak
    update: float  # the optimizer's scratch


class FoldedStep:
    def __init__(self, folded: Folded, target: Target, layers: int, expert_share: float) -> None:
        """The target's layout divides a single layer. `expert_share` is that of all the model's parameters."""
        self.framework, self.options = target.runtime.training, folded.once.options
        self.layers, self.kinds, self.repeated_kinds = layers, folded.kinds, folded.repeated_kinds
        self._has_draft_block = self.framework.trains_draft_block(folded.once)
        self.bytes_between_stages = 0.0
        target = self._alone(target)
        self.once, self.twice = lower(folded.once, target), lower(folded.twice, target)

        once, twice = np.array(_footprint(self.once)), np.array(_footprint(self.twice))
        block = (twice - once).clip(0) / self.repeated_kinds if self.repeated_kinds else once / self.kinds
        self.block = Footprint(*block.tolist())
        self.ends = Footprint(*(once - self.kinds * block).clip(0).tolist())  # the embedding, the head and the loss
        # What a block's backward pass takes beyond what was saved for it, as when it recomputes.
        self.block_scratch = max(0, _peak_in_first_block(self.twice) - self.kinds * self.block.saved)
        self.buckets_per_block = self._bucket_count(self.twice) / (self.kinds + self.repeated_kinds)

        # The shares of a device's state, by how many replicas have divided it among them already.
        spread = expert_spread(target.layout)
        own_experts = expert_share / spread / (1 - expert_share + expert_share / spread)
        self.state_shares = {1: 1 - own_experts, spread: own_experts} if spread > 1 else {1: 1.0}

    def stage_blocks(self, layout: Layout) -> tuple[int, ...]:
        return rank_layers(layout.pp, layout.virtual_stages, self.layers, self._has_draft_block)

    def stage(self, pp: int) -> Footprint:
        """That of a pipeline's first or last stage, which has the embedding or the head, or that of the whole model."""
        blocks, ends_share = self.layers / pp, 0.5 if pp > 1 else 1.0
        return Footprint(
            *(block * blocks + ends * ends_share for block, ends in zip(self.block, self.ends, strict=True))
        )

    def shard_share(self, layout: Layout) -> float:
        """What a device keeps of state that its replicas divide."""
        return sum(share / holders_of(layout, spread).shards for spread, share in self.state_shares.items())

    def sums_in_place(self, layout: Layout) -> bool:
        """Whether the products add their gradients to fp32 ones that are always there."""
        uses_fsdp = layout.shard == "fsdp" or self.framework.always_fsdp
        return bool(self.framework.fp32_gradients) and not uses_fsdp and self.options.storage_dtype != "fp32"

    def memory(self, layout: Layout, sharding: Sharding) -> tuple[float, float]:
        """The peak on the fullest device, and what that device must have with the allocator's headroom."""
        stage, shard_share = self.stage(layout.pp), self.shard_share(layout)
        state = stage.optimizer * shard_share
        if sharding.divides_weights:
            state += stage.weights * shard_share + self._gathered_bytes(stage, sharding)
        else:
            state += stage.weights

        widened = self.sums_in_place(layout)
        if layout.replicas > 1 and copies_into_buckets(sharding, self.framework, widens_gradients=widened):
            state += min(stage.gradients, stage.weights)
        gradients = stage.gradients * shard_share if sharding.divides_gradients else stage.gradients
        activations = self._activation_bytes(layout)
        if sharding.defers_reduction:
            activations += min(stage.gradients, stage.weights) * cast_share(self.options)

        # With a single micro-batch, the gradients come as the activations go.
        kept_gradients = gradients if layout.accumulate > 1 or layout.pp > 1 or widened else 0
        scratch = stage.update * shard_share
        if gradients + scratch > kept_gradients + activations:
            kept_gradients, activations = gradients, scratch
        peak = state + kept_gradients + activations
        return peak, peak + ALLOCATOR.stranded_share * activations + RUNTIME_BYTES

    def _alone(self, target: Target) -> Target:
        """The target without all that depends on how replicas divide the state, and with two micro-batches."""
        runtime = replace(
            target.runtime,
            training=replace(target.runtime.training, always_fsdp=False, gradient_buckets=False),
            passes=(*target.runtime.passes, OwnPass(self._finish_graph, after=accumulate)),
        )
        return replace(target, runtime=runtime, layout=replace(target.layout, accumulate=2))

    def _finish_graph(self, graph: Graph, context: Context) -> None:
        graph.between_micro_batches = ()  # how many gradients a device adds up depends on the sharding
        if spans := spans_of(graph):
            self.bytes_between_stages = bytes_between_stages(graph, spans)

    def _gathered_bytes(self, stage: Footprint, sharding: Sharding) -> float:
        if sharding.keeps_weights_gathered:
            weights = stage.weights
        elif self.framework.wraps_head_alone:
            weights = max(2 * self.block.weights, self.ends.weights / 2)
        else:
            weights = 2 * self.block.weights + self.ends.weights
        return weights * cast_share(self.options)

    def _activation_bytes(self, layout: Layout) -> float:
        """On the first stage, which has the most micro-batches in flight, or on the last, which has the loss."""
        saved = self.block.saved * self.layers / layout.pp
        beyond_saved = self.ends.activations + self.kinds * (self.block.activations - self.block.saved)
        first_stage = saved * in_flight(layout, 0) + self.block_scratch
        last_stage = saved * in_flight(layout, layout.pp - 1) + beyond_saved
        return max(first_stage, last_stage)

    def _bucket_count(self, lowered: Lowered) -> int:
        lifetimes = lowered.lifetimes[0]
        sizes = lifetimes.size_bytes[lifetimes.part == PARTS.index("gradients")] * sent_share(
            self.options, self.framework
        )
        return len(list(buckets(((0, size) for size in sizes.tolist()), 0, self.framework)))


def _peak_in_first_block(lowered: Lowered) -> float:
    """The most activations in the later half of the backward pass, by when those of the loss are gone."""
    lifetimes = lowered.lifetimes[0]
    backward = lifetimes.live_bytes()[PARTS.index("activations"), np.array(lifetimes.phases) == "backward"]
    return float(backward[len(backward) // 2 :].max(initial=0))


def _footprint(lowered: Lowered) -> Footprint:
    lifetimes = lowered.lifetimes[0]
    live, phases = dict(zip(PARTS, lifetimes.live_bytes(), strict=True)), np.array(lifetimes.phases)
    return Footprint(
        weights=live["weights"].max(),
        gradients=live["gradients"].max(),
        optimizer=live["optimizer"].max(),
        saved=live["activations"][phases == "forward"][-1],
        activations=live["activations"][phases != "optimizer"].max(),
        update=live["activations"][phases == "optimizer"].max(initial=0),
    )
