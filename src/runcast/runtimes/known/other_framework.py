"""A training framework that runcast does not know. It is taken to do what most of today's do."""

from runcast.runtimes.known.pytorch import PYTORCH
from runcast.runtimes.runtime import Runtime
from runcast.runtimes.training_facts import TrainingFacts

OTHER = Runtime(
    name="other",
    training=TrainingFacts(
        master_weights=True,
        fused_kernels=True,
        flash_attention=True,
        loss_kernel="fused",
        sequence_parallel=True,
        fused_optimizer=True,
        clips_gradients=True,
        recomputes_whole_blocks=True,
        fused_experts=True,
    ),
    trainer=PYTORCH.trainer,
)

RUNTIMES = (OTHER,)
