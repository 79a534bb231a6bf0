"""runcast's names for what a training table's cells say. Each function takes a cell in lower case, with hyphens."""

import re
from contextlib import suppress

from runcast import RuncastError
from runcast.hardware.catalogue import find_device
from runcast.hardware.device import Device
from runcast.runtimes.catalogue import FRAMEWORKS
from runcast.runtimes.recipe import RECOMPUTABLE
from runcast.trace.optimizer_kinds import OPTIMIZER_KINDS

NO = ("0", "0.0", "false", "no", "none", "off")
UNFUSED = ("unfused", "eager", "math", "naive")

# The first pattern that a name has decides. Most frameworks are built on another, and run its step.
_FRAMEWORKS = {
    r"automodel": "automodel",
    r"titan|lingua|olmo|fms-fsdp|veomni": "torchtitan",
    r"megatron.deepspeed|neox": "megatron-deepspeed",
    r"bridge|nemo": "megatron-bridge",
    r"megatron|mcore|primus|pai-|flagscale": "megatron",
    r"transformers-4": "transformers-4",
    r"transformers|hugging|hf-|trainer|trl|peft|accelerate|factory|axolotl|swift|unsloth|xtuner": "transformers",
    r"deepspeed": "deepspeed",
    r"composer|foundry": "composer",
    r"torchtune": "torchtune",
    r"nanotron": "nanotron",
    r"^(py)?torch|lightning|litgpt|^fsdp|^ddp": "pytorch",
}
_ATTENTION_LIBRARIES = {
    r"(flash|fa)\D*[34]": "flash3",
    r"(flash|fa)\D*2": "flash2",
    r"(flash|fa)\D*1": "flash1",
    r"cudnn|^te$|transformer.engine|aiter|^ck$": "cudnn",
}
_SHARDS = {
    r"zero\W*1|dist": "zero1",
    r"zero\W*2|grad-op": "zero2",
    r"zero\W*3|gemini": "zero3",
    r"fsdp|hsdp|hybrid|full": "fsdp",
}
# No product is priced in 4 bits in training, so the nearest format stands for it.
_ARITHMETIC = {r"mx-?fp8|fp8-mx|fp4": "mxfp8", r"fp8.*(block|-sc)|block.*fp8": "fp8-block", r"fp8|float8": "fp8"}


def _first(names: dict[str, str], text: str) -> str | None:
    return next((name for pattern, name in names.items() if re.search(pattern, text)), None)


def device(text: str) -> Device:
    """The one that the longest run of the cell's words names, as in "DGX H100 SXM5 80GB"."""
    parts = re.split(r"[\s_-]+", text)
    for length in range(len(parts), 0, -1):
        for start in range(len(parts) - length + 1):
            with suppress(RuncastError):
                return find_device("-".join(parts[start : start + length]))
    return find_device(text)


def framework(text: str, series: str, *, has_recipes: bool) -> str:
    """`series` dates the run. A table of Megatron's runs that names their recipes is Megatron Bridge's."""
    name = text if text in FRAMEWORKS else _first(_FRAMEWORKS, text) or "other"
    if name == "megatron" and has_recipes:
        return "megatron-bridge"
    return dated if (dated := f"{name}-{series[:4]}") in FRAMEWORKS else name


def dtype(text: str) -> str:
    """Narrower arithmetic runs in a model of bf16."""
    kind = _first({r"fp16|^float16": "fp16", r"tf32": "tf32", r"^(fp|float)32": "fp32"}, text) or "bf16"
    return f"amp-{kind}" if text.startswith(("amp", "mixed")) and kind.endswith("16") else kind


def quantize(arithmetic: str, weights: str) -> str:
    if weights and weights not in NO:
        return _first(_ARITHMETIC | {r"8": "int8"}, weights.replace("fp4", "int4")) or "int4"
    return _first(_ARITHMETIC, arithmetic) or "none"


def optimizer(text: str) -> str:
    """One that runcast lacks is taken to cost what AdamW does."""
    if text in OPTIMIZER_KINDS:
        return text
    kinds = {r"paged.*8": "paged-adamw-8bit", r"paged": "paged-adamw", r"8-?bit": "adamw-8bit", r"sgd": "sgd"}
    return _first(kinds | {r"adafactor": "adafactor", r"fused|apex|dist": "adamw-fused"}, text) or "adamw"


def shard(text: str) -> str:
    return _first(_SHARDS, text) or "none"


def is_hybrid(sharding: str) -> bool:
    return "hsdp" in sharding or "hybrid" in sharding


def attention_library(text: str) -> str | None:
    return _first(_ATTENTION_LIBRARIES, text)


def recompute(text: str) -> str:
    if not text or text in NO:
        return "none"
    return "attention" if re.search(r"att|select", text) else "full"


def modules(text: str) -> tuple[str, ...] | None:
    return tuple(each for each in re.split(r"[\s,;]+", text) if each in RECOMPUTABLE) or None


def cuda_graphs(text: str) -> str | None:
    if not text or text in NO:
        return None
    return "full" if "full" in text else "layers"


def dispatcher(text: str) -> str | None:
    return _first({r"hybrid": "hybridep", r"deep|flex|mori": "deepep", r"all|a2a": "alltoall"}, text)
