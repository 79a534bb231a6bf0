"""A training framework that runcast does not know. It is taken to do what most of today's do."""

from runcast.runtimes.runtime import Runtime
from runcast.runtimes.training_facts import Trainer, TrainingFacts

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
    trainer=Trainer(
        title="a PyTorch loop",
        template="pytorch",
        axes=("tp", "cp", "pp", "ep"),
        shards=("none", "fsdp", "hybrid"),
        sets_uneven_stages=True,
    ),
)

RUNTIMES = (OTHER,)
