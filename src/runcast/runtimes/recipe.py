"""How the user chooses to train a model."""

from typing import Annotated

from runcast.base.options import declared, one_of, option
from runcast.runtimes.catalogue import FRAMEWORKS


@declared
class Recipe:
    """None leaves the choice to the framework."""

    framework: Annotated[str, *one_of(*FRAMEWORKS)] = option("pytorch", "Sets the training options left open.")
    master_weights: bool | None = option(None, "Keep an fp32 copy and fp32 optimizer state for 16-bit weights.")
    fp32_gradients: bool | None = option(None, "Accumulate and exchange gradients in fp32.")
    fused_kernels: bool | None = option(None, "Hand-written norms and activations, such as Liger's or Apex's.")
    flash_attention: bool | None = option(None, "Its own kernels, which need no mask for a window or for padding.")
    loss_kernel: Annotated[str, *one_of("plain", "fused", "chunked")] | None = option(
        None, "A chunked loss never holds all the logits."
    )
    sequence_parallel: bool | None = option(None, "With --tp, divide the norms and residuals by tokens.")
    sync_each_batch: bool | None = option(None, "With FSDP, reduce gradients after each pass, and keep no whole ones.")
    recompute: Annotated[str, *one_of("none", "attention", "full")] = option(
        "none", "What is run again in the backward pass instead of kept."
    )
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
            elif isinstance(value, str):
                words.append(f"{label} {value}")
            else:
                words.append(label if value else f"no {label}")
        return words
