"""Notes on what a config says about cost and runcast does not read."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from runcast.sources.workloads.checkpoints import (
    SKIP_LISTS,
    cache_format,
    expert_format,
    has_unknown_formats,
    parts_of,
    stated,
    unusual_bits,
)
from runcast.sources.workloads.configs import SCHEME_KEYS

_READ_KEYS = frozenset(
    (
        *("quant_method", "quant_algo", "quant_type", "quantization", "mode", "dtype", "weights", "lm_head"),
        *("bits", "num_bits", "w_bit", "load_in_4bit", "load_in_8bit", "bnb_4bit_use_double_quant"),
        *("group_size", "q_group_size", "zero_point", "config_groups", "quantized_layers", "global_quant_config"),
        *("dynamic", "expert_dtype", "store_dtype", "moe_quant_algo", "kv_cache_scheme", "kv_cache_quant_algo"),
        *SKIP_LISTS,
    )
)
# These say how the weights were calibrated, rounded or packed, which changes neither their size nor the arithmetic.
_NEUTRAL_KEYS = frozenset(
    (
        *("producer", "version", "format", "fmt", "scale_fmt", "meta", "backend", "export", "quant_mode"),
        *("quantization_status", "global_compression_ratio", "checkpoint_format", "packing_format", "pack_dtype"),
        *("activation_scheme", "activation_scale_ub", "weight_block_size", "has_zero_point", "pre_quant_scale"),
        *("sym", "desc_act", "static_groups", "true_sequential", "damp_percent", "dataset", "tokenizer", "batch_size"),
        *("model_name_or_path", "model_file_base_name", "use_exllama", "exllama_config", "do_fuse", "model_seqlen"),
        *("bnb_4bit_quant_type", "bnb_4bit_compute_dtype", "bnb_4bit_quant_storage", "llm_int8_threshold"),
    )
)
# Outside the scheme, a key with one of these words is about how something is stored or multiplied.
_COST_WORDS = re.compile(r"dtype|quant|sparsity|precision|(^|_)(bits|(mx|nv)?fp[468]|int[48])($|_)")
_READ_CONFIG_KEYS = ("dtype", "torch_dtype", "expert_dtype", *SCHEME_KEYS)
_MOST_NAMED = 8


def unread_notes(figures: Mapping[str, Any], scheme: Mapping[str, Any], module: nn.Module) -> Iterator[str]:
    unread = [key for key, value in scheme.items() if value and key not in _READ_KEYS | _NEUTRAL_KEYS]
    unread = [key for key in unread if not key.startswith("_")]
    if any(not rule.startswith("-:") for rule in scheme.get("dynamic") or ()):
        unread.append("dynamic")
    if not cache_format(scheme):
        unread += [key for key in ("kv_cache_scheme", "kv_cache_quant_algo") if scheme.get(key)]
    if not expert_format(scheme):
        unread += [key for key in ("expert_dtype", "store_dtype") if scheme.get(key)]
    unread += _unread_settings(figures, module)
    if unread:
        named = ", ".join(key[:60] for key in list(dict.fromkeys(unread))[:_MOST_NAMED])
        yield f"These keys of the config may change the cost, and are not taken into account: {named}."
    if has_unknown_formats(scheme):
        yield "Some layers are in a format that is not understood, and are counted at their full size."
    for bits in unusual_bits(scheme):
        yield f"The {bits}-bit weights have their own size, and the kernels of int{4 if bits < 4 else 8}."
    if _has_integer_activations(scheme):
        yield "The checkpoint also narrows the activations of integer weights. Their products are priced at 16 bits."


def _unread_settings(figures: Mapping[str, Any], module: nn.Module) -> Iterator[str]:
    """A key that the model's config class declares has had its effect on the trace."""
    classes = {type(part.config) for part in module.modules() if hasattr(part, "config")}
    for part in parts_of(figures):
        for key, value in part.items():
            is_read = key in _READ_CONFIG_KEYS or any(hasattr(each, key) for each in classes)
            if key in ("mamba_ssm_dtype", "moe_router_dtype") and value == "float32":  # as they are priced
                continue
            if value and _COST_WORDS.search(key) and not is_read:
                yield key


def _has_integer_activations(scheme: Mapping[str, Any]) -> bool:
    for group in (scheme.get("config_groups") or {}).values():
        if group.get("input_activations") and (group.get("weights") or {}).get("type") == "int":
            return True
    return bool(re.search(r"w[48]a8|int8_sq", str(scheme.get("quant_algo")).lower()))


def stand_in_notes(figures: Mapping[str, Any], module: nn.Module) -> Iterator[str]:
    """The notes for a checkpoint that comes with code of its own, which was not run."""
    built, named = type(module).__name__, stated(figures, "architectures") or ()
    has_own_type = figures.get("model_type") != getattr(getattr(module, "config", None), "model_type", None)
    if figures.get("auto_map") and (has_own_type or built not in named):
        yield (
            f"The model is built as transformers' {built}, in place of the code that comes with it. "
            "An engine may need --trust-remote-code to load it."
        )
    elif named and built not in named:
        yield f"transformers has no class of the config's name, so the model is built as {built}."
