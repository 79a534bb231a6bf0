"""torchtune, which fine-tunes language models."""

from runcast.runtimes.runtime import Runtime
from runcast.runtimes.training_facts import Trainer, TrainingFacts

TORCHTUNE = Runtime(
    name="torchtune",
    training=TrainingFacts(
        adapter_casts=False,
        attention_library="sdpa",
        loss_kernel="chunked",
    ),
    trainer=Trainer(
        title="torchtune 0.6.1",
        template="torchtune",
        axes=("tp",),
        shards=("fsdp",),
        splits_adapters=False,
        recompute_with_offload=("full",),
    ),
)

RUNTIMES = (TORCHTUNE,)
