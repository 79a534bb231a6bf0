"""torchtitan, which is PyTorch's own trainer for large models."""

from runcast.runtimes.runtime import Runtime
from runcast.runtimes.training_facts import Trainer, TrainingFacts

# It runs under FSDP 2 even where nothing is divided.
TORCHTITAN = Runtime(
    name="torchtitan",
    training=TrainingFacts(
        adapter_casts=False,
        always_fsdp=True,
        wraps_head_alone=True,
        gradient_buckets=False,
        fused_norms=True,
        eager_loss_chunks=True,
        dtensor_sequences=True,
        recomputes_whole_blocks=True,
        master_weights=True,
        fp32_gradients=True,
        flash_attention=True,
        attention_library="sdpa",
        fused_experts=True,
        loss_kernel="chunked",
        sequence_parallel=True,
        fused_optimizer=True,
        clips_gradients=True,
    ),
    trainer=Trainer(
        title="torchtitan 0.3.0",
        template="torchtitan",
        axes=("tp", "cp", "pp", "ep"),
        shards=("none", "fsdp", "hybrid"),
        sets_uneven_stages=True,
        fills_pipeline=True,
        shards_hold_cp_and_ep=True,
    ),
)

RUNTIMES = (TORCHTITAN,)
