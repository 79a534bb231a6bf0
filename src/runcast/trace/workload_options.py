"""What a workload is asked to do. Plain data, shared by profiles, predictions and result records."""

import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Annotated, Any

from runcast.base.errors import RuncastError
from runcast.base.options import (
    Typed,
    Whole,
    checked,
    declared,
    one_of,
    option,
    options_of,
    parse_whole,
    positive,
    refuse_unknown,
    take,
    typed,
)
from runcast.trace.optimizer_kinds import OPTIMIZER_KINDS

# With the weights that share a scale: a tensor or a row, a block of 128 by 128, or 32 in a row.
FP8_FORMATS = {"fp8": "tensor", "fp8-block": "block", "mxfp8": "micro"}
# Shorthand -> (storage type, compute type).
PRECISIONS = {
    "fp32": ("fp32", "fp32"),
    "tf32": ("fp32", "tf32"),
    "fp16": ("fp16", "fp16"),
    "bf16": ("bf16", "bf16"),
    "amp-fp16": ("fp32", "fp16"),
    "amp-bf16": ("fp32", "bf16"),
}
# A few decode steps tell all that an engine needs of a model that generates.
SHORT_GENERATION: Mapping[str, Any] = {"mode": "generate", "batch": 2, "seq": 8, "new_tokens": 3, "image_size": None}
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([,\s]\d{3})+")
_LONGEST_CONTEXT = 2**24  # of any model, so that 128,256,512 can only be a list


def _lengths(name: str, value: object) -> int | tuple[int, ...]:
    if not isinstance(value, list | tuple):
        return positive(name, value)
    if not value:
        raise RuncastError("seq is an empty list. Give one prompt length per request.")
    return tuple(positive("each length in seq", length) for length in value)


def _parse_lengths(text: str) -> int | list[int]:
    parts = re.split(r"\s*,\s*|\s+", text.strip("[], "))
    if not all(re.fullmatch(r"-?(0|[1-9]\d{0,17})|\d{1,9}(\.\d{1,3})?[kKmM]", part) for part in parts):
        raise RuncastError(
            f'cannot read --seq "{text}". Write a length like 1024 or 8k, or one per request like 120,480,64.'
        )
    lengths = [parse_whole(part) for part in parts]
    if _GROUPED_DIGITS.fullmatch(text.strip()) and (whole := int("".join(parts))) <= _LONGEST_CONTEXT:
        listed = ",".join(parts)
        raise RuncastError(
            f'--seq "{text}" could mean one length or {len(parts)} requests. Write {whole}, or [{listed}] for the list.'
        )
    return lengths[0] if len(lengths) == 1 else lengths


def _names(name: str, value: object) -> tuple[str, ...]:
    parts = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(parts, list | tuple) or not parts or not all(isinstance(part, str) for part in parts):
        raise RuncastError(f"{name} must name layers, such as q_proj,v_proj, not {value!r}.")
    return tuple(sorted(set(parts)))


def _share(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1:
        raise RuncastError(f"{name} must be at least 0 and below 1, not {value!r}.")
    return value


_Names = Annotated[tuple[str, ...], checked(_names), Typed("NAME[,NAME...]")]
_Share = Annotated[float, checked(_share), Typed("X", float)]
_Lengths = Annotated[int | tuple[int, ...], checked(_lengths), Typed("N[,N...]", _parse_lengths)]


@declared
class Options:
    """None leaves the choice to the model or its inputs. `seq` may hold one prompt length per request."""

    mode: Annotated[(str, *one_of("forward", "train", "generate"))] = option(
        "forward", "What one step does: a forward pass, a training step, or generating text."
    )
    batch: Whole | None = option(None, "How many samples or requests one step takes. Default: 1.")
    seq: _Lengths | None = option(
        None,
        "The tokens in each sample or prompt. A list such as 120,480,64 gives each request its own length. "
        "Default: 128.",
    )
    new_tokens: Whole | None = option(None, "How many tokens to generate for each request. Default: 32.")
    image_size: Whole | None = option(None, "The height and width of each image, in pixels. Default: the model's own.")
    dtype: Annotated[(str, *one_of(*PRECISIONS))] | None = option(
        None, "The number type to compute in. The amp types use autocast over fp32 weights. Default: the model's own."
    )
    quantize: Annotated[(str, *one_of("none", *FP8_FORMATS, "int8", "int4", "mxfp4", "nvfp4"))] | None = option(
        None, "Store the weights of the linear layers in this format. Default: as in the checkpoint."
    )
    lora_rank: Whole | None = option(None, "Fine-tune with LoRA: freeze the model, and train adapters of this rank.")
    lora_targets: _Names | None = option(
        None, "The layers that get LoRA adapters, such as q_proj,v_proj. Default: all linear layers."
    )
    lora_dropout: _Share | None = option(None, "The dropout before each LoRA adapter, such as 0.05.")
    attention: Annotated[(str, *one_of("sdpa", "eager"))] | None = option(
        None,
        "How attention is computed: by torch's fused kernel (sdpa) or step by step (eager). Default: the model's own.",
    )
    optimizer: Annotated[(str, *one_of(*OPTIMIZER_KINDS, "none"))] = option("adamw", "The optimizer to train with.")
    channels_last: bool = option(False, "Use the channels-last memory layout.")
    checkpointing: bool = option(
        False, "Use gradient checkpointing, which saves memory by recomputing activations in the backward pass."
    )
    task: Annotated[str, Typed("NAME")] | None = option(
        None, "Build the model with another head than its config names, such as base, causal-lm or masked-lm."
    )
    trust_remote_code: bool = option(False, "Run the code that comes with a Hugging Face model.")

    def __post_init__(self) -> None:
        if isinstance(self.seq, tuple):
            if self.batch not in (None, len(self.seq)):
                raise RuncastError(f"batch is {self.batch}, but seq lists {len(self.seq)} requests. Leave batch out.")
            object.__setattr__(self, "batch", len(self.seq))
        if (self.lora_targets or self.lora_dropout) and not self.lora_rank:
            raise RuncastError("lora_targets and lora_dropout describe adapters. Give lora_rank too.")
        if self.new_tokens is not None and self.mode != "generate":
            raise RuncastError(f'new_tokens needs mode "generate", but the mode is "{self.mode}".')

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Options":
        """A value of None stands for the option's default."""
        refuse_unknown(values, cls)
        return take(cls, dict(values))

    def at_batch(self, batch: int) -> "Options":
        """A list of prompt lengths is repeated to fill the batch."""
        if isinstance(self.seq, tuple):
            return replace(self, batch=batch, seq=tuple(self.seq[request % len(self.seq)] for request in range(batch)))
        return replace(self, batch=batch)

    def to_dict(self) -> dict[str, Any]:
        return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}

    @property
    def storage_dtype(self) -> str:
        return PRECISIONS[self.dtype or "fp32"][0]

    @property
    def compute_dtype(self) -> str:
        return PRECISIONS[self.dtype or "fp32"][1]

    @property
    def autocast(self) -> bool:
        return (self.dtype or "").startswith("amp-")

    @property
    def is_qlora(self) -> bool:
        return self.mode == "train" and bool(self.lora_rank) and self.quantize in ("int8", "int4")

    @property
    def lengths(self) -> tuple[int, ...]:
        """Each request's own length, without padding. Empty for a workload without tokens."""
        if isinstance(self.seq, tuple):
            return self.seq
        return (self.seq,) * (self.batch or 1) if self.seq else ()


CHOICES = {name: kind.choices for name, field in options_of(Options).items() if (kind := typed(field))}
