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

    framework: Annotated[str, *one_of(*FRAMEWORKS)] = option(
        "pytorch", "The training framework. It sets the training options that you leave out."
    )
    master_weights: bool | None = option(None, "Keep an fp32 copy and fp32 optimizer state for 16-bit weights.")
    fp32_gradients: bool | None = option(None, "Accumulate and exchange gradients in fp32.")
    fused_kernels: bool | None = option(None, "Use fused kernels for norms and activations, such as Liger's or Apex's.")
    flash_attention: bool | None = option(
        None, "Use flash attention's own kernels, which need no mask for padding or for a sliding window."
    )
    attention_library: Annotated[str, *one_of("flash1", "flash2", "flash3", "cudnn", "sdpa")] | None = option(
        None,
        "Which library's flash attention to use. cudnn stands for the GPU vendor's own, and sdpa for torch's choice.",
    )
    liger: bool = option(False, "Use Liger's kernels, which fuse layers and compute the loss in chunks.")
    loss_kernel: Annotated[str, *one_of("plain", "fused", "chunked")] | None = option(
        None, "How the loss is computed. A chunked loss saves memory, since it never holds all the logits."
    )
    sequence_parallel: bool | None = option(
        None, "With tensor parallelism, also split the norms and residuals over the devices, by tokens."
    )
    sync_each_batch: bool | None = option(
        None, "With FSDP, exchange the gradients after each micro-batch, so that no device holds all of them."
    )
    recompute: Annotated[str, *one_of("none", "attention", "full")] = option(
        "none", "Save memory by running attention, or whole blocks, again in the backward pass."
    )
    recompute_modules: _Modules | None = option(None, f"Recompute only these parts: {', '.join(RECOMPUTABLE)}.")
    cuda_graphs: Annotated[str, *one_of("none", "layers", "full")] | None = option(
        None,
        "Replay training from CUDA graphs, so that the CPU launches no kernels: for each block except its experts "
        "(layers), or for both whole passes (full).",
    )
    dispatcher: Annotated[str, *one_of("alltoall", "deepep", "hybridep")] | None = option(
        None, "With expert parallelism, the library that sends tokens to their experts."
    )
    overlap_gradients: bool | None = option(None, "Exchange gradients between devices while the backward pass runs.")
    overlap_tp: bool | None = option(
        None, "With tensor parallelism, exchange activations while each layer's matrix product runs."
    )
    overlap_experts: bool | None = option(
        None, "With expert parallelism, send tokens to their experts while another micro-batch computes."
    )
    multi_token_prediction: bool | None = option(
        None, "Also train an extra block that predicts the token after the next."
    )
    adapter_casts: bool | None = option(None, "Keep LoRA's weights and dropout in fp32, as peft does since 0.12.")
    unpack_with_operators: bool | None = option(
        None, "Unpack 4-bit weights with plain torch operators, as AutoGPTQ does, and not with a fused kernel."
    )
    offload: Annotated[str, *one_of("none", "optimizer", "activations", "both")] = option(
        "none", "Keep the optimizer state, the activations or both in the CPU's memory."
    )
    offload_parameters: bool = option(False, "With ZeRO 3 or FSDP, also keep the sharded weights in the CPU's memory.")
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
