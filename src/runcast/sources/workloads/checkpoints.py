"""How a published checkpoint stores its weights and its cache, as its config says."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from runcast.base.errors import RuncastError
from runcast.sources.workloads.configs import SCHEME_KEYS
from runcast.sources.workloads.mlx_configs import mlx_scheme
from runcast.trace.trace import Checkpoint

# The words by which the schemes name a format. NVFP4 is the usual meaning of a plain "fp4".
_FORMATS = {
    "mxfp4": "mxfp4",
    "nvfp4|^fp4": "nvfp4",
    "int4|w4a|nf4": "int4",
    "fp8|float8": "fp8",
    "int8|w8a|eetq": "int8",
}
SKIP_LISTS = (
    *("modules_to_not_convert", "ignore", "ignored_layers", "exclude", "exclude_modules"),
    *("llm_int8_skip_modules", "skip_modules"),
)
_WRAPPERS = ("model", "language_model", "backbone")  # checkpoints and classes nest these in different orders
_SYNONYMS = {"block_sparse_moe": "mlp", "ffn": "mlp", "attn": "self_attn"}
_DRAFT_LAYER_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


class WeightFormat(NamedTuple):
    name: str
    bytes_per_weight: float | None = None  # with the scales, if the scheme says how many there are
    weight_only: bool = False  # the activations keep their type, although there is arithmetic for this format


class _Rule(NamedTuple):
    layers: list[str]
    format: WeightFormat | None


def parts_of(figures: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The config of the whole model, then that of its language model."""
    parts = (figures, figures.get("text_config"), figures.get("llm_config"), figures.get("language_config"))
    return [part for part in parts if isinstance(part, Mapping)]


def stated(figures: Mapping[str, Any], *keys: str) -> Any:
    """A setting of the whole model, or else of its language model."""
    return next((part[key] for part in parts_of(figures) for key in keys if part.get(key)), None)


def scheme_of(figures: Mapping[str, Any]) -> dict[str, Any]:
    if mlx_scheme(figures):
        return {}
    scheme = stated(figures, *SCHEME_KEYS)
    if not isinstance(scheme, dict):
        scheme = {}
    if isinstance(scheme.get("quantization"), dict):
        scheme = scheme | scheme["quantization"]
    if experts := stated(figures, "expert_dtype"):
        scheme = {"expert_dtype": experts} | scheme
    return scheme


def stored_formats(scheme: Mapping[str, Any], module: nn.Module) -> dict[nn.Parameter, WeightFormat]:
    """The format of each quantised weight. Weights whose format is not understood are left out."""
    try:
        rules = list(_rules(scheme))
        matchers = [(_matcher(rule.layers), rule.format) for rule in rules]
    except (AttributeError, TypeError, re.error) as error:
        raise RuncastError(f'the config\'s quantization cannot be read ({error}). Pass quantize "none".') from error
    names_head = scheme.get("lm_head") or any(rule.format and "lm_head" in rule.layers for rule in rules)
    head = None if names_head else getattr(module, "get_output_embeddings", lambda: None)()
    formats = {}
    for names, part, weight in _linear_weights(module):
        stored = next((stored for matches, stored in matchers if matches(names)), None)
        is_an_expert = weight.ndim == 3 or re.search(r"experts\.\d+\.", names[0])  # in transformers 5, and in 4
        if stored and part is not head and (is_an_expert or scheme.get("quant_method") != "mxfp4"):
            formats[weight] = stored
    return formats


def checkpoint_of(
    figures: Mapping[str, Any], scheme: Mapping[str, Any], formats: Mapping[nn.Parameter, WeightFormat]
) -> Checkpoint:
    """Where layers of one format differ in their scales or their activations, each counts by its size."""
    weights: Counter[WeightFormat] = Counter()
    for weight, stored in formats.items():
        weights[stored] += weight.numel()
    bytes_per_weight, weight_only = {}, []
    for name in sorted({stored.name for stored in weights}):
        alike = Counter({stored: count for stored, count in weights.items() if stored.name == name})
        if sized := [(stored.bytes_per_weight, count) for stored, count in alike.items() if stored.bytes_per_weight]:
            bytes_per_weight[name] = sum(size * count for size, count in sized) / sum(count for _, count in sized)
        if sum(count for stored, count in alike.items() if stored.weight_only) > alike.total() / 2:
            weight_only.append(name)
    return Checkpoint(
        bytes_per_weight=bytes_per_weight,
        weight_only=tuple(weight_only),
        fp8_format=_fp8_format(scheme, bytes_per_weight.get("fp8")),
        kv_cache_dtype=cache_format(scheme),
        has_draft_layers=bool(stated(figures, *_DRAFT_LAYER_KEYS)),
        is_multimodal=bool(stated(figures, "vision_config", "audio_config")),
    )


def _fp8_format(scheme: Mapping[str, Any], bytes_per_weight: float | None) -> str:
    entries = (scheme, *_layer_entries(scheme))
    if any(each.get("weight_block_size") or each.get("strategy") == "block" for each in entries):
        return "mxfp8" if scheme.get("weight_block_size") == [1, 32] else "fp8-block"
    if any("fp8_pb" in str(each.get("quant_algo")).lower() for each in entries):  # Model Optimizer's "per block"
        return "fp8-block"
    if bytes_per_weight:  # only MXFP8's scales add to its size
        return "mxfp8"
    # An engine needs the activations' scheme stated. Without it the config is transformers', whose default is blocks.
    is_fine_grained = scheme.get("quant_method") == "fp8" and not {"activation_scheme", "weight_block_size"} & {*scheme}
    return "fp8-block" if is_fine_grained else "fp8"


def has_unknown_formats(scheme: Mapping[str, Any]) -> bool:
    return not all(map(_format_name, _layer_entries(scheme)))


def unusual_bits(scheme: Mapping[str, Any]) -> list[int]:
    """The widths of integer weights that no kernel was measured on."""
    entries = [entry for entry in (scheme, *_layer_entries(scheme)) if entry.get("type") != "float"]
    return [bits for bits in (1, 2, 3, 5, 6, 7) if any(_bits(entry) == bits for entry in entries)]


def _layer_entries(scheme: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    groups = (scheme.get("config_groups") or {}).values()
    weights = [group["weights"] for group in groups if group.get("weights")]
    return [*(scheme.get("quantized_layers") or {}).values(), *weights]


def cache_format(scheme: Mapping[str, Any]) -> str | None:
    """The narrower type of cache that the scheme asks for, or None if there is none that is understood."""
    asked = scheme.get("kv_cache_scheme") or {"quant_algo": scheme.get("kv_cache_quant_algo")}
    name = _format_name(asked if isinstance(asked, Mapping) else {"quant_algo": asked})
    return name if name in ("fp8", "nvfp4") else None


def expert_format(scheme: Mapping[str, Any]) -> WeightFormat | None:
    """DeepSeek's `expert_dtype` of fp4 has a power of two for every 32 weights, which is MXFP4."""
    asked = str(scheme.get("expert_dtype") or scheme.get("store_dtype")).lower()
    return _format({"dtype": "mxfp4" if asked == "fp4" else asked})


def _listed(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _rules(scheme: Mapping[str, Any]) -> Iterator[_Rule]:
    """Which layers take which format. The first rule that names a layer decides."""
    layers = {name: _format(each) for name, each in (scheme.get("quantized_layers") or {}).items()}
    # Model Optimizer, given an fp8 checkpoint, lists the layers that it changed. Those that it skipped stay in fp8.
    over_fp8 = bool(layers) and scheme.get("quant_method") == "fp8"
    if not over_fp8:
        skipped = [name for key in SKIP_LISTS for name in _listed(scheme.get(key))]
        skipped += [f"re:{rule[2:]}" for rule in scheme.get("dynamic") or () if rule.startswith("-:")]
        yield _Rule(skipped, None)
    for stored in dict.fromkeys(layers.values()):
        yield _Rule([name for name, each in layers.items() if each == stored], stored)
    if experts := expert_format(scheme):
        yield _Rule(["experts"], experts)
    if over_fp8:
        yield _Rule(["*"], WeightFormat("fp8"))
    if layers:
        return
    groups = (scheme.get("config_groups") or {}).values()
    for group in sorted(groups, key=lambda group: "Linear" in _listed(group.get("targets"))):
        targets = [name.replace("Linear", "*") for name in _listed(group.get("targets"))]
        yield _Rule(targets or ["*"], _format(group.get("weights") or {}, weight_only=_is_weight_only(group, scheme)))
    if not groups:
        yield _Rule(["*"], _format((scheme.get("global_quant_config") or {}).get("weight") or scheme))


def _is_weight_only(group: Mapping[str, Any], scheme: Mapping[str, Any]) -> bool:
    """compressed-tensors writes a null for activations that it leaves alone, and Model Optimizer names its method."""
    return group.get("input_activations", True) is None or "a16" in str(scheme.get("quant_algo")).lower()


def _format(entry: Mapping[str, Any], *, weight_only: bool = False) -> WeightFormat | None:
    if not (name := _format_name(entry)):
        return None
    weight_only = weight_only or "a16" in str(entry.get("quant_algo")).lower()
    return WeightFormat(name, _bytes_per_weight(name, entry), weight_only and name in ("fp8", "nvfp4"))


def _bits(entry: Mapping[str, Any]) -> Any:
    if entry.get("load_in_4bit"):
        return 4
    if entry.get("load_in_8bit"):
        return 8
    return entry.get("bits") or entry.get("num_bits") or entry.get("w_bit")


def _format_name(entry: Mapping[str, Any]) -> str:
    keys = ("quant_algo", "quant_method", "dtype", "weights", "quant_type", "mode")
    words = [str(entry.get(key)).lower() for key in keys]
    if (bits := _bits(entry)) and entry.get("type") == "float":
        words.append(f"fp{bits}")
    elif bits in range(1, 9):  # integers of other widths are unpacked as the next wider ones are
        words.append("int4" if bits <= 4 else "int8")
    name = next((name for word in words for pattern, name in _FORMATS.items() if re.search(pattern, word)), "")
    return "mxfp4" if name == "nvfp4" and entry.get("group_size") == 32 else name


def _bytes_per_weight(name: str, entry: Mapping[str, Any]) -> float | None:
    """The size of a weight with its share of the scales, or None where the format has its usual size."""
    group_size = entry.get("group_size") or entry.get("q_group_size")
    method = str(entry.get("quant_method")).lower()
    if name == "fp8" and (group_size == 32 or "mxfp8" in (method, str(entry.get("quant_algo")).lower())):
        return 1 + 1 / 32
    if name not in ("int4", "int8"):
        return None
    usual_bits = 4 if name == "int4" else 8
    bits = _bits(entry) if _bits(entry) in range(1, 9) else usual_bits
    own_bytes = bits / 8
    if entry.get("load_in_4bit"):  # bitsandbytes has a scale for every 64 weights, in fp32 unless it is quantised too
        return own_bytes + (1 if entry.get("bnb_4bit_use_double_quant") else 4) / 64
    if group_size == -1 or entry.get("strategy") in ("channel", "tensor"):
        return own_bytes
    if group_size is None:
        return None if bits == usual_bits else own_bytes
    if not isinstance(group_size, int | float) or not group_size >= 1:
        raise TypeError(f"group_size is {group_size!r}")
    # Each group has a 16-bit scale. GPTQ keeps a zero point as wide as a weight even where it is symmetric.
    has_zero_point = entry.get("zero_point", entry.get("has_zero_point", method in ("awq", "gptq")))
    if has_zero_point or entry.get("symmetric") is False:
        return own_bytes + (2 + own_bytes) / group_size
    return own_bytes + 2 / group_size


def _matcher(patterns: Iterable[str]) -> Callable[[list[str]], bool]:
    """A pattern is "re:" and an expression, or consecutive parts of a module's path, perhaps with wildcards."""
    expressions = [re.compile(each[3:]) for each in patterns if each.startswith("re:")]
    paths = {".".join(_parts(each)) for each in patterns if not each.startswith("re:")}
    wildcards = re.compile("|".join(re.escape(each).replace(r"\*", ".*") for each in paths if "*" in each) or "$^")

    def matches(names: list[str]) -> bool:
        split = [_parts(name) for name in names]
        runs = {".".join(parts[start:end]) for parts in split for end in range(len(parts) + 1) for start in range(end)}
        by_expression = any(expression.match(name) for expression in expressions for name in names)
        return by_expression or not paths.isdisjoint(runs) or any(map(wildcards.fullmatch, runs))

    return matches


def _parts(path: str) -> list[str]:
    return [_SYNONYMS.get(part, part) for part in path.removesuffix(".weight").split(".") if part not in _WRAPPERS]


def _linear_weights(module: nn.Module) -> Iterator[tuple[list[str], nn.Module, nn.Parameter]]:
    """Each linear weight, with the names that a checkpoint may know it by. Stacked experts are a layer each there."""
    for path, part in module.named_modules():
        is_linear = isinstance(part, nn.Linear) or type(part).__name__ == "Conv1D"  # the latter is GPT-2's linear layer
        for name, weight in part.named_parameters(recurse=False):
            if is_linear and weight.ndim == 2 and not _is_router(module, path):
                yield [path], part, weight
            elif weight.ndim == 3 and "expert" in f"{path} {type(part).__name__}".lower():
                yield [f"{path}.{name}", f"{path}.0.{name.replace('gate_up', 'up')}"], part, weight


def _is_router(module: nn.Module, path: str) -> bool:
    """No checkpoint quantises one. In transformers 4 it is an ordinary linear layer."""
    parent, _, name = path.rpartition(".")
    return name in ("gate", "router") and hasattr(module.get_submodule(parent), "experts")
