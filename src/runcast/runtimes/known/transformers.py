"""The Hugging Face Trainer, with --bf16 or --fp16."""

from runcast.runtimes.runtime import Runtime
from runcast.runtimes.training_facts import Trainer, TrainingFacts

# Under FSDP, accelerate widens the trained weights to fp32.
TRANSFORMERS = Runtime(
    name="transformers",
    training=TrainingFacts(
        master_shards=True,
        sync_each_batch=False,
        wraps_head_alone=True,
        fused_optimizer=True,
        clips_gradients=True,
    ),
    trainer=Trainer(
        title="the Trainer of transformers 5.27",
        template="transformers",
        axes=(),
        shards=("none", "fsdp"),
        offload_needs_shards=True,
        recompute_with_offload=("full",),
        can_sync_each_batch=True,
    ),
)

# Its 4.x releases: multi-tensor AdamW, reentrant checkpointing, FSDP 1, and logits widened before any loss.
TRANSFORMERS_4 = Runtime(
    name="transformers-4",
    training=TrainingFacts(
        master_shards=True,
        sync_each_batch=False,
        clips_gradients=True,
        recomputes_whole_blocks=True,
        holds_frozen_inputs=True,
        fused_loss_bytes=8,
    ),
    trainer=Trainer(
        title="the Trainer of transformers 4.57",
        template="transformers",
        axes=(),
        shards=("none", "fsdp"),
        offload_needs_shards=True,
    ),
)

RUNTIMES = (TRANSFORMERS, TRANSFORMERS_4)
