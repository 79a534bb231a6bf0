"""MosaicML's Composer, with LLM Foundry's models."""

from dataclasses import replace

from runcast.runtimes.runtime import Runtime
from runcast.runtimes.training_facts import Trainer, TrainingFacts

COMPOSER = Runtime(
    name="composer",
    training=TrainingFacts(
        master_weights=True,
        fp32_gradients=False,
        flash_attention=True,
        loss_kernel="fused",
        clips_gradients=True,
        recomputes_whole_blocks=True,
    ),
    trainer=Trainer(
        title="LLM Foundry 0.22",
        template="composer",
        axes=(),
        shards=("fsdp",),
    ),
)

# Until late in 2023, its models ran the Triton port of the first FlashAttention.
COMPOSER_2023 = replace(COMPOSER, name="composer-2023", training=replace(COMPOSER.training, attention_library="flash1"))

RUNTIMES = (COMPOSER, COMPOSER_2023)
