"""A trace's parameters under the names and in the shapes that llama.cpp's converter gives them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from math import prod
from typing import NamedTuple

from gguf import TENSOR_NAMES, TensorNameMap

from runcast.runtimes.local.model import LayerAttention
from runcast.trace.trace import Parameter

INPUT_TABLES = ("token_embd", "per_layer_token_embd", "position_embd", "token_types")

# The converter renames these itself before it looks in the `gguf` package's table, or chooses among several there.
# A key is the end of a parameter's path.
_RENAMED = {
    "feed_forward.up_proj": "ffn_up",
    "feed_forward.down_proj": "ffn_down",
    "mixer.out_proj": "ssm_out",
    "conv.conv": "shortconv",
    "dt_bias": "ssm_dt",
    "in_proj_qkvz": "attn_qkvz",
    "in_proj_qkv": "attn_qkv",
    "in_proj_z": "attn_gate",
    "sinks": "attn_sinks",
    "post_attention_layernorm": "ffn_norm",
}


class Weight(NamedTuple):
    """A tensor whose type is yet to be chosen."""

    name: str
    shape: tuple[int, ...]
    layer: int | None = None
    is_mxfp4: bool = False  # as published, which converters keep

    @property
    def kind(self) -> str:
        """Its name without the layer and the ending, such as "ffn_down_exps"."""
        return self.name.split(".")[0 if self.layer is None else 2]


def outer_weight(parameter: Parameter, is_table: bool, vocabulary: int, hidden_size: int) -> Weight:
    """For a parameter that is in no layer. A token looks up one row of a table."""
    path, ending = _without_ending(parameter.name)
    if is_table and "per_layer" in path:
        kind = "per_layer_token_embd"
    elif is_table:
        kind = "token_embd" if parameter.shape[0] >= vocabulary else "position_embd"
    elif parameter.shape[0] == vocabulary and parameter.shape[1:] in ((), (hidden_size,)):
        kind = "output"
    else:
        kind = _outer_kinds().get(path.rpartition(".")[2], path.replace(".", "_"))
    return Weight(f"{kind}.{ending}", parameter.shape)


def layer_weights(
    index: int, parameters: Sequence[Parameter], attention: LayerAttention | None, hidden_size: int
) -> list[Weight]:
    """The parameters' names start inside the layer, as "self_attn.q_proj.weight" does."""
    weights: dict[str, Weight] = {}
    has_norm_before_ffn = any(each.name.startswith("pre_feedforward") for each in parameters)
    for parameter in parameters:
        path, ending = _without_ending(parameter.name)
        if "experts" in path.split(".")[:-1] and len(parameter.shape) == (3 if ending == "weight" else 2):
            parts = list(_stacked_experts(path, parameter.shape, hidden_size))
        else:
            if path == "post_attention_layernorm" and has_norm_before_ffn:
                path = "post_attention_norm"
            free = (kind for kind in _layer_kinds(path) if f"blk.{index}.{kind}.{ending}" not in weights)
            parts = list(_converted(next(free), parameter.shape, attention, parameters))
        for kind, shape in parts:
            name = f"blk.{index}.{kind}.{ending}"
            weights[name] = Weight(name, shape, index, parameter.quantized == "mxfp4")
    return sorted(weights.values())


def _without_ending(name: str) -> tuple[str, str]:
    if name.endswith("bias") and not name.endswith("dt_bias"):
        return name[: -len(".bias")], "bias"
    return name.removesuffix(".weight"), "weight"


def _stacked_experts(path: str, shape: tuple[int, ...], hidden_size: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Gate and up come apart, and each matrix has its inputs last."""
    own_name = path.rpartition(".")[2]
    kinds = [f"ffn_{part}_exps" for part in ("gate", "up", "down") if part in own_name] or [f"ffn_{own_name}_exps"]
    if len(shape) == 3 and hidden_size in shape[1:]:
        inner_size = prod(shape[1:]) // hidden_size
        shape = (shape[0], hidden_size, inner_size) if "down" in own_name else (shape[0], inner_size, hidden_size)
    for kind in kinds:
        yield kind, (shape[0], shape[1] // len(kinds), *shape[2:])


def _converted(
    kind: str, shape: tuple[int, ...], attention: LayerAttention | None, siblings: Sequence[Parameter]
) -> Iterator[tuple[str, tuple[int, ...]]]:
    if kind == "attn_kv_b" and attention and attention.is_latent:
        heads, rank = attention.heads, attention.value_dim
        yield "attn_k_b", (heads, rank, attention.plain_key_dim)
        yield "attn_v_b", (heads, shape[0] // heads - attention.plain_key_dim, rank)
    elif kind == "attn_qkvz":  # all but the gate goes through the convolution
        channels = next(each.shape[0] for each in siblings if "conv" in each.name)
        yield "attn_qkv", (channels, shape[1])
        yield "attn_gate", (shape[0] - channels, shape[1])
    else:
        yield kind, tuple(size for size in shape if size > 1) or (1,)


@cache
def _layer_kinds(path: str) -> tuple[str, ...]:
    """What GGUF may call it, the likeliest first. One name can stand for different norms in different models."""
    renamed = (kind for ending, kind in _RENAMED.items() if f".{path}".endswith(f".{ending}"))
    return (*renamed, *_known_layer_kinds().get(path, ()), path.replace(".", "_"))


@cache
def _known_layer_kinds() -> dict[str, list[str]]:
    kinds = defaultdict(list)
    for tensor, names in TensorNameMap.block_mappings_cfg.items():
        stack, _, kind = TENSOR_NAMES[tensor].partition(".{bid}.")
        if stack == "blk" and "." not in kind:
            for name in names:
                kinds[name.partition("{bid}.")[2]].append(kind)
    return dict(kinds)


@cache
def _outer_kinds() -> dict[str, str]:
    kinds: dict[str, str] = {
        "norm": "output_norm",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
    }
    for tensor, names in TensorNameMap.mappings_cfg.items():
        if "." not in TENSOR_NAMES[tensor] and TENSOR_NAMES[tensor] not in (*INPUT_TABLES, "output"):
            for name in names:
                kinds.setdefault(name.rpartition(".")[2], TENSOR_NAMES[tensor])
    return kinds
