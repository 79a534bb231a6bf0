"""NVIDIA's NeMo Automodel."""

from runcast.runtimes.runtime import Runtime
from runcast.runtimes.training_facts import Trainer, TrainingFacts

AUTOMODEL = Runtime(
    name="automodel",
    training=TrainingFacts(
        adapter_casts=False,
        fused_kernels=True,
        flash_attention=True,
        attention_library="cudnn",
        fused_experts=True,
        dispatcher="deepep",
        loss_kernel="chunked",
    ),
    trainer=Trainer(
        title="NeMo Automodel 0.7",
        template="automodel",
        axes=("tp", "cp", "ep"),
        shards=("fsdp",),
    ),
)

RUNTIMES = (AUTOMODEL,)
