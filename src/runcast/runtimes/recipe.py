"""How the user chooses to train a model."""

from typing import Annotated

from runcast.base.errors import RuncastError
from runcast.base.options import Typed, checked, choose, declared, one_of, option
from runcast.runtimes.catalogue import FRAMEWORKS

# Megatron's names for the parts of a block.
RECOMPUTABLE = ("core-attn", "layernorm", "mla-up-proj", "mlp", "moe", "moe-act")


def _modules(name: str, value: object) -> tuple[str, ...]:
    parts = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(parts, list | tuple):
        raise RuncastError(f"{name} must name parts of a block, such as layernorm,moe-act, not {value!r}.")
    return tuple(sorted({choose(name, part, RECOMPUTABLE) for part in parts}))


_Modules = Annotated[tuple[str, ...], checked(_modules), Typed("NAME[,NAME...]")]


@declared
class Recipe:
    """None leaves the choice to the framework."""

    framework: Annotated[str, *one_of(*FRAMEWORKS)] = option("pytorch", "Sets the training options left open.")
    master_weights: bool | None = option(None, "Keep an fp32 copy and fp32 optimizer state for 16-bit weights.")
    fp32_gradients: bool | None = option(None, "Accumulate and exchange gradients in fp32.")
    fused_kernels: bool | None = option(None, "Hand-written norms and activations, such as Liger's or Apex's.")
    flash_attention: bool | None = option(None, "Its own kernels, which need no mask for a window or for padding.")
    attention_library: Annotated[str, *one_of("flash1", "flash2", "flash3", "cudnn", "sdpa")] | None = option(
        None, "Whose flash attention it is. cudnn stands for any vendor's own, and sdpa for torch's choice."
    )
    liger: bool = option(False, "Liger's kernels: fused layers and a chunked loss.")
    loss_kernel: Annotated[str, *one_of("plain", "fused", "chunked")] | None = option(
        None, "A chunked loss never holds all the logits."
    )
    sequence_parallel: bool | None = option(None, "With --tp, divide the norms and residuals by tokens.")
    sync_each_batch: bool | None = option(None, "With FSDP, reduce gradients after each pass, and keep no whole ones.")
    recompute: Annotated[str, *one_of("none", "attention", "full")] = option(
        "none", "What is run again in the backward pass instead of kept."
    )
    recompute_modules: _Modules | None = option(None, f"Recompute only these parts: {', '.join(RECOMPUTABLE)}.")
    cuda_graphs: Annotated[str, *one_of("none", "layers", "full")] | None = option(
        None, "Replay each block but its experts, or the whole of both passes, with no work for the host."
    )
    dispatcher: Annotated[str, *one_of("alltoall", "deepep", "hybridep")] | None = option(
        None, "With --ep, what sends tokens to their experts."
    )
    overlap_gradients: bool | None = option(None, "Exchange gradients behind the backward pass.")
    overlap_tp: bool | None = option(None, "With --tp, gather and scatter behind each layer's product.")
    overlap_experts: bool | None = option(None, "With --ep, send tokens behind another micro-batch's work.")
    multi_token_prediction: bool | None = option(None, "Train a further block that predicts a second token.")
    adapter_casts: bool | None = option(None, "LoRA's weights and dropout are in fp32, as in peft since 0.12.")
    unpack_with_operators: bool | None = option(None, "Widen 4-bit weights with torch's operators, as AutoGPTQ does.")
    offload: Annotated[str, *one_of("none", "optimizer", "activations", "both")] = option(
        "none", "What is kept in the host's memory."
    )
    offload_parameters: bool = option(False, "With ZeRO 3 or FSDP, also keep the weights' shards on the host.")
    optimizer_in_backward: bool = option(False, "Update each weight as soon as it has its gradient.")

    def words(self) -> list[str]:
        """What was chosen, such as ["megatron", "recompute full"]."""
        words = []
        for name, value in vars(self).items():
            if value == getattr(Recipe, name):
                continue
            label = name.replace("_", " ")
            if name == "framework":
                words.append(value)
            elif isinstance(value, tuple):
                words.append(f"{label} {','.join(value)}")
            elif isinstance(value, str):
                words.append(f"{label} {value}")
            else:
                words.append(label if value else f"no {label}")
        return words
