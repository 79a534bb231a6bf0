"""DeepSpeed, whose way with the training state also holds wherever a ZeRO stage is named."""

from runcast.runtimes.runtime import Runtime
from runcast.runtimes.training_facts import Trainer, TrainingFacts

DEEPSPEED = Runtime(
    name="deepspeed",
    training=TrainingFacts(
        adapter_casts=False,
        master_weights=True,
        fused_optimizer=True,
        clips_gradients=True,
        recomputes_whole_blocks=True,
        gradient_buckets=False,
    ),
    trainer=Trainer(
        title="DeepSpeed 0.20",
        template="deepspeed",
        axes=(),
        shards=("none", "zero1", "zero2", "zero3"),
        offload_needs_shards=True,
        remark_prefix="Also: ",
    ),
)

RUNTIMES = (DEEPSPEED,)
