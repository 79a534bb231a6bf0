"""A workload in a few words."""

from runcast.trace.optimizer_kinds import BY_HAND
from runcast.trace.trace import Trace


def describe_options(trace: Trace) -> str:
    """Describes the workload in words such as "train, batch 8, seq 1024, amp-fp16, adamw"."""
    options = trace.options
    lengths = options.seq
    seq = f"{min(lengths)} to {max(lengths)}" if isinstance(lengths, tuple) else lengths
    train = options.mode == "train"
    parts = [
        options.mode,
        options.batch and f"batch {options.batch}",
        seq and f"seq {seq}",
        options.new_tokens and f"{options.new_tokens} new tokens",
        options.image_size and f"{options.image_size} px",
        options.dtype,
        options.quantize and f"{options.quantize} weights",
        options.lora_rank and f"LoRA rank {options.lora_rank}",
        options.lora_targets and f"on {' '.join(options.lora_targets)}",
        options.attention == "eager" and "eager attention",
        train and _describe_update(trace),
        train and options.checkpointing and "checkpointing",
        options.channels_last and "channels last",
    ]
    return ", ".join(str(part) for part in parts if part)


def _describe_update(trace: Trace) -> str:
    names = ["update by hand" if name == BY_HAND else name for name in trace.other_optimizers]
    if trace.options.optimizer != "none":
        names.insert(0, trace.options.optimizer)
    updates = any(op.phase == "optimizer" for segment in trace.segments for op in segment.ops)
    return " and ".join(names) if names or updates else "no optimizer"
