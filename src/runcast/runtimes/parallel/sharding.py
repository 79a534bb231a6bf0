"""The rules of data parallelism: what each ZeRO stage divides, among which devices, and when they exchange it.

The lowering passes and the planner's first estimate both take them from here.
"""

from collections.abc import Iterable, Iterator
from math import ceil, gcd
from typing import NamedTuple

from runcast.runtimes.kernels import Collective, Exchange
from runcast.runtimes.layout import SHARDS, Layout
from runcast.runtimes.training_facts import TrainingFacts
from runcast.trace.trace import ITEM_BYTES
from runcast.trace.workload_options import Options


class Sharding(NamedTuple):
    zero_stage: int
    divides_optimizer: bool
    divides_gradients: bool
    divides_weights: bool
    offloads_gradients: bool  # each shard goes to the host as soon as it is summed
    offloads_weights: bool  # each shard comes from the host for every gather
    keeps_weights_gathered: bool  # for all of a step's micro-batches, as a pipeline's stage does
    gathers_after_update: bool  # each shard updates its part of weights that are otherwise whole
    defers_reduction: bool  # FSDP under `no_sync`: whole gradients are summed, and only the last micro-batch scatters
    reduces_each_micro_batch: bool  # among the groups that repeat the shards
    summing: Exchange  # how the shards sum their gradients

    @property
    def scatters_each_micro_batch(self) -> bool:
        return self.divides_gradients and not self.defers_reduction


def sharding_of(layout: Layout, framework: TrainingFacts) -> Sharding:
    zero_stage, is_pipeline = SHARDS[layout.shard], layout.pp > 1
    accumulates_fsdp = layout.shard == "fsdp" and layout.accumulate > 1 and not is_pipeline
    return Sharding(
        zero_stage=zero_stage,
        divides_optimizer=zero_stage >= 1,
        # A pipeline's micro-batches share one gather and one scatter, so FSDP holds whole gradients between them.
        divides_gradients=zero_stage == 2 or (zero_stage == 3 and not is_pipeline),
        divides_weights=zero_stage == 3,
        offloads_gradients=layout.shard in ("zero2", "zero3") and framework.offloads("optimizer"),
        offloads_weights=zero_stage == 3 and framework.offload_parameters,
        keeps_weights_gathered=is_pipeline,
        gathers_after_update=zero_stage in (1, 2),
        defers_reduction=accumulates_fsdp and not framework.sync_each_batch,
        reduces_each_micro_batch=framework.always_fsdp and framework.sync_each_batch and not is_pipeline,
        summing="reduce_scatter" if framework.scatters_gradients or zero_stage >= 2 else "all_reduce",
    )


def copies_into_buckets(sharding: Sharding, framework: TrainingFacts, *, widens_gradients: bool) -> bool:
    """Whether replicas keep a second copy of the gradients, in the weights' own type, to send."""
    return framework.gradient_buckets and (sharding.zero_stage == 0 or widens_gradients)


class Holders(NamedTuple):
    """The devices that have the same parameter: `copies` groups, each of which divides it into `shards`."""

    shards: int
    copies: int
    stride: int

    def among_shards(self, kind: Exchange, size_bytes: float) -> tuple[Collective, ...]:
        if self.shards == 1:
            return ()
        return (Collective(kind, ceil(size_bytes), self.shards, stride=self.stride),)

    def among_copies(self, size_bytes: float) -> tuple[Collective, ...]:
        """The all-reduce of one shard of so many bytes."""
        if self.copies == 1:
            return ()
        shard_bytes = ceil(size_bytes / self.shards)
        return (Collective("all_reduce", shard_bytes, self.copies, stride=self.stride * self.shards),)


def holders_of(layout: Layout, spread: int = 1) -> Holders:
    """For a parameter that `spread` replicas have divided among them already, as they do with experts."""
    replicas = max(1, layout.replicas // spread)
    shards = 1 if layout.shard == "none" else gcd(replicas, layout.shard_group or replicas)
    return Holders(shards, replicas // shards, layout.tp * spread)


def cast_share(options: Options) -> float:
    """The share of a weight's bytes that is gathered, since mixed precision gathers in the compute type."""
    return ITEM_BYTES[options.compute_dtype] / 4 if options.autocast else 1


def gathered_share(options: Options, framework: TrainingFacts) -> float:
    """The same for what is sent, which may be the weights in fp8. Those with a scale for each block go in 16 bits."""
    if framework.gathers_fp8 and options.quantize == "fp8":
        return 1 / ITEM_BYTES[options.storage_dtype]
    return cast_share(options)


def sent_share(options: Options, framework: TrainingFacts, narrowed: float = 1) -> float:
    """The bytes of a gradient that are exchanged, for each that is held. `narrowed` is that of its buffer."""
    if framework.fp32_gradients is None:
        return narrowed
    if not framework.fp32_gradients:
        return narrowed * cast_share(options)
    if framework.always_fsdp and not framework.master_weights:
        return 4 / ITEM_BYTES[options.storage_dtype]
    return 1


def buckets(gradients: Iterable[tuple[int, float]], end: int, framework: TrainingFacts) -> Iterator[tuple[int, float]]:
    """From the position at which each gradient is ready and its bytes, the same for each bucket that is sent.

    A framework that overlaps nothing sends one bucket, at the `end` of the backward pass.
    """
    size_bytes, position = 0.0, 0
    for born, gradient_bytes in gradients:
        size_bytes += gradient_bytes
        position = max(born, 0)
        if framework.overlap_gradients and size_bytes >= framework.bucket_bytes:
            yield position, size_bytes
            size_bytes = 0
    if size_bytes:
        yield position if framework.overlap_gradients else end, size_bytes
