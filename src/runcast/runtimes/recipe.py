"""How a model is trained: what the user chose, and a framework's own way for the rest."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Annotated

from runcast.base.files.documents import read_toml
from runcast.base.options import declared, one_of, option


@dataclass(frozen=True, slots=True)
class Framework:
    """The defaults are plain PyTorch's. `frameworks.toml` has the others."""

    master_weights: bool = False
    fp32_gradients: bool | None = None  # None: in the type of the weights
    fused_kernels: bool = False
    flash_attention: bool = False
    loss_kernel: str = "plain"
    sequence_parallel: bool = False
    sync_each_batch: bool = True
    master_shards: bool = False  # it keeps master weights under FSDP, though not elsewhere
    always_fsdp: bool = False  # even where nothing is divided, so its 16-bit weights are only ever gathered copies
    wraps_head_alone: bool = False  # FSDP gathers the embedding and the output head apart, each while it is needed
    fused_norms: bool = False  # its models call torch's own RMSNorm
    eager_loss_chunks: bool = False  # each chunk runs the plain loss, and its own backward pass through the head
    dtensor_sequences: bool = False  # its sequence parallelism keeps each gathered input, and copies to gather it
    fused_optimizer: bool = False
    clips_gradients: bool = False
    merges_projections: bool = False  # query, key and value are one layer, and so are gate and up
    fused_loss_bytes: float = 2  # that a fused loss holds for each logit
    recomputes_whole_blocks: bool = False  # or stops once it has all that the backward pass needs
    overlaps_gradients: bool = True  # exchanges them behind the backward pass
    overlaps_layers: bool = False  # reduces an input's gradient behind the weight's
    scatters_gradients: bool = True  # under ZeRO 1, or sums them all on every replica
    gradient_buckets: bool = True  # replicas that hold whole gradients keep a second copy to send
    uneven_stages: bool = False  # a pipeline's stages need not divide the layers
    balances_head: bool = False  # the last stage gets fewer layers, to make up for the output head
    sends_tokens_once: bool = False  # to each device or node with any of their experts, as DeepEP does
    holds_frozen_inputs: bool = False  # FSDP 1's hooks keep each frozen block's input and its gradient


@cache
def frameworks() -> dict[str, Framework]:
    found = {"pytorch": Framework()}
    for name, facts in read_toml(Path(__file__).with_name("frameworks.toml")).items():
        found[name] = replace(found[facts.pop("like", "pytorch")], **facts)
    return found


@declared
class Recipe:
    """None leaves the choice to the framework."""

    framework: Annotated[str, *one_of(*frameworks())] = option("pytorch", "Sets the training options left open.")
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
    optimizer_in_backward: bool = option(False, "Update each weight as soon as it has its gradient.")

    def settled(self, shard: str) -> Framework:
        """The ZeRO stages are DeepSpeed's, which always keeps master weights."""
        name = "deepspeed" if self.framework == "pytorch" and shard.startswith("zero") else self.framework
        chosen = {key: value for key, value in vars(self).items() if value is not None and key in Framework.__slots__}
        own = frameworks()[name]
        if shard.startswith("zero") or (shard == "fsdp" and own.master_shards):
            own = replace(own, master_weights=True)
        return replace(own, **chosen)

    def offloads(self, what: str) -> bool:
        """`what` is "optimizer" or "activations"."""
        return self.offload in (what, "both")

    @property
    def family(self) -> str:
        """The numbered releases of one framework share their fitted numbers."""
        return self.framework.rstrip("-0123456789")

    @property
    def traits(self) -> tuple[str, ...]:
        """A framework that builds the model from layers of its own also has its own cost for each launch."""
        return (
            f"framework={self.family}",
            *[f"layers={self.family}"] * frameworks()[self.framework].merges_projections,
        )

    def words(self) -> list[str]:
        """What was chosen, such as ["megatron", "recompute full"]."""
        changed = {name: value for name, value in vars(self).items() if value != getattr(Recipe, name)}
        words = [changed.pop("framework")] if "framework" in changed else []
        for name, value in changed.items():
            label = name.replace("_", " ")
            words.append(f"{label} {value}" if isinstance(value, str) else label if value else f"no {label}")
        return words
