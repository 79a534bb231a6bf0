"""NVIDIA's NeMo Automodel."""

from runcast.runtimes.runtime import Runtime
from runcast.runtimes.training_facts import Trainer, TrainingFacts

AUTOMODEL = Runtime(
    name="automodel",
    training=TrainingFacts(
        fused_kernels=True,
        flash_attention=True,
        sends_tokens_once=True,
        loss_kernel="chunked",
        uneven_stages=True,
    ),
    trainer=Trainer(
        title="NeMo Automodel 0.7",
        template="automodel",
        axes=("tp", "cp", "ep"),
        shards=("fsdp",),
    ),
)

RUNTIMES = (AUTOMODEL,)
