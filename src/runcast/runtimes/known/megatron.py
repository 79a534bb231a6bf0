"""Megatron, and the frameworks that grew out of it."""

from dataclasses import replace

from runcast.runtimes.runtime import Runtime
from runcast.runtimes.training_facts import Trainer, TrainingFacts

# Megatron Core, with Transformer Engine.
MEGATRON = Runtime(
    name="megatron",
    training=TrainingFacts(
        master_weights=True,
        fp32_gradients=True,
        fused_kernels=True,
        flash_attention=True,
        loss_kernel="fused",
        sequence_parallel=True,
        fused_optimizer=True,
        clips_gradients=True,
        merges_projections=True,
        recomputes_whole_blocks=True,
        overlaps_gradients=False,
        overlaps_layers=True,
        gradient_buckets=False,
    ),
    trainer=Trainer(
        title="Megatron Core 0.21, with Transformer Engine 2.19",
        template="megatron",
        axes=("tp", "cp", "pp", "ep"),
        shards=("none", "zero1"),
        offload_needs_shards=True,
        recompute_with_offload=("none",),
    ),
)

# Before Transformer Engine. Its loss keeps the softmax in fp32.
MEGATRON_LM = Runtime(
    name="megatron-lm",
    training=replace(
        MEGATRON.training,
        flash_attention=False,
        sequence_parallel=False,
        fused_loss_bytes=6,
    ),
    trainer=Trainer(
        title="Megatron-LM 23.04",
        template="megatron",
        axes=("tp", "pp"),
        shards=("none", "zero1"),
        least_interleaved_pp=3,
    ),
)

MEGATRON_DEEPSPEED = Runtime(
    name="megatron-deepspeed",
    training=replace(
        MEGATRON_LM.training,
        fp32_gradients=False,
        overlaps_layers=False,
        uneven_stages=True,
    ),
    trainer=Trainer(
        title="Megatron-DeepSpeed at commit 4efb479d",
        template="megatron",
        axes=("tp", "pp"),
        shards=("none",),
        interleaves=False,
    ),
)

NANOTRON = Runtime(
    name="nanotron",
    training=replace(
        MEGATRON.training,
        fused_loss_bytes=10,
        overlaps_gradients=True,
        overlaps_layers=False,
        gradient_buckets=True,
        scatters_gradients=False,
        balances_head=True,
        uneven_stages=True,
    ),
    trainer=Trainer(
        title="nanotron at commit 2411b022",
        template="nanotron",
        axes=("tp", "pp"),
        shards=("none", "zero1"),
        interleaves=False,
    ),
)

RUNTIMES = (MEGATRON, MEGATRON_LM, MEGATRON_DEEPSPEED, NANOTRON)
