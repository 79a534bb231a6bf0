"""Megatron, and the frameworks that grew out of it."""

from dataclasses import replace

from runcast.runtimes.runtime import Runtime
from runcast.runtimes.training_facts import Trainer, TrainingFacts

# What it has had from the start. Its loss keeps the softmax in fp32.
_OWN_LAYERS = TrainingFacts(
    master_weights=True,
    fp32_gradients=True,
    fused_kernels=True,
    loss_kernel="fused",
    fused_loss_bytes=6,
    fused_optimizer=True,
    clips_gradients=True,
    merges_projections=True,
    recomputes_whole_blocks=True,
    overlap_gradients=False,
    overlaps_layers=True,
    gradient_buckets=False,
    adapter_casts=False,
)

# Megatron Core, with Transformer Engine.
MEGATRON = Runtime(
    name="megatron",
    training=replace(
        _OWN_LAYERS,
        flash_attention=True,
        attention_library="cudnn",
        fused_loss_bytes=2,
        sequence_parallel=True,
        overlap_gradients=True,
        bucket_bytes=160e6,
        overlaps_weight_gathers=True,
        overlaps_sends=True,
        casts_fp8_once=True,
        fused_experts=True,
        launches_each_expert=True,
        knows_draft_layers=True,
    ),
    trainer=Trainer(
        title="Megatron Core 0.21, with Transformer Engine 2.19",
        template="megatron",
        axes=("tp", "cp", "pp", "ep"),
        shards=("none", "zero1"),
        sets_uneven_stages=True,
        offload_needs_shards=True,
        recompute_with_offload=("none",),
    ),
)

# NVIDIA's tuned recipes for Megatron Core, which were NeMo's before.
MEGATRON_BRIDGE = replace(
    MEGATRON,
    name="megatron-bridge",
    training=replace(MEGATRON.training, overlap_tp=True, overlap_experts=None, dispatcher="hybridep", gathers_fp8=True),
)

# Before Transformer Engine.
MEGATRON_LM = Runtime(
    name="megatron-lm",
    training=replace(_OWN_LAYERS, uneven_stages=False),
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
    training=replace(_OWN_LAYERS, fp32_gradients=False, overlaps_layers=False),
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
        _OWN_LAYERS,
        flash_attention=True,
        sequence_parallel=True,
        fused_loss_bytes=10,
        overlap_gradients=True,
        overlaps_layers=False,
        gradient_buckets=True,
        scatters_gradients=False,
        balances_head=True,
    ),
    trainer=Trainer(
        title="nanotron at commit 2411b022",
        template="nanotron",
        axes=("tp", "pp"),
        shards=("none", "zero1"),
        interleaves=False,
    ),
)

RUNTIMES = (MEGATRON, MEGATRON_BRIDGE, MEGATRON_LM, MEGATRON_DEEPSPEED, NANOTRON)
