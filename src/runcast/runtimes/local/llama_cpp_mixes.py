"""The type that llama-quantize gives each tensor in each of its mixes.

The mixes whose names start with "iq" are taken to be made with an importance matrix, as published files are, and the
others without one.
"""

from collections.abc import Iterator
from typing import NamedTuple

from runcast.runtimes.local.formats import block_of, stored
from runcast.runtimes.local.gguf_names import Weight
from runcast.runtimes.local.outline import Outline
from runcast.runtimes.local.quantize_names import NamedMix
from runcast.trace.stored_weights import StoredTensor

_FLOATS = ("f32", "f16", "bf16")
_ONE_BIT = ("iq1_s", "iq1_m")
_NARROW_TWO_BITS = ("iq2_xxs", "iq2_xs")
_WIDE_TWO_BITS = ("iq2_s", "iq2_m")
_LOWEST = (*_ONE_BIT, *_NARROW_TWO_BITS, *_WIDE_TWO_BITS)

# Of most matrices, where that is not the mix's own name.
_MAIN_TYPES = {
    **{"q2_k_s": "q2_k", "q3_k_s": "q3_k", "q3_k_m": "q3_k", "q3_k_l": "q3_k", "q4_k_s": "q4_k", "q4_k_m": "q4_k"},
    **{"q5_k_s": "q5_k", "q5_k_m": "q5_k", "iq2_s": "iq2_xs", "iq2_m": "iq2_s", "iq3_xs": "iq3_s", "iq3_m": "iq3_s"},
}
_EMBEDDING_TYPES = {
    **dict.fromkeys((*_ONE_BIT, *_NARROW_TWO_BITS), "q2_k"),
    **dict.fromkeys((*_WIDE_TWO_BITS, "iq3_xxs"), "iq3_s"),
    **dict.fromkeys(("tq1_0", "tq2_0"), "q4_k"),
}
_QUERY_AND_KEY_TYPES = {"iq3_xs": "iq3_xxs", "iq3_xxs": "iq2_s"}
_VALUE_TYPES = {
    **dict.fromkeys((*_ONE_BIT, *_NARROW_TWO_BITS), "q2_k"),
    **dict.fromkeys(_WIDE_TWO_BITS, "iq3_s"),
    **{"q2_k": "q3_k", "iq3_m": "q4_k", "q3_k_m": "q4_k", "q3_k_l": "q5_k"},
}
# Where four or more query heads share a value head, so that more bits cost little.
_SHARED_VALUE_TYPES = {
    **dict.fromkeys((*_LOWEST, "q2_k", "q2_k_s", "iq3_xxs", "iq3_xs", "iq3_s"), "q4_k"),
    **dict.fromkeys(("iq4_nl", "iq4_xs"), "q5_k"),
}
_ATTENTION_OUTPUT_TYPES = {
    **dict.fromkeys(_ONE_BIT, "iq2_xxs"),
    **dict.fromkeys((*_WIDE_TWO_BITS, "iq3_xxs"), "iq3_s"),
    **{"q2_k": "q3_k", "q3_k_m": "q4_k", "q3_k_l": "q5_k", "iq3_m": "q4_k"},
}
# With exactly eight experts, these have the attention's output in q5_k.
_EIGHT_EXPERTS_WIDEN = (
    *_LOWEST,
    *("q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m", "iq3_xxs", "iq3_xs", "iq3_s", "iq3_m", "iq4_nl", "iq4_xs"),
)
_DOWN_TYPES = {"q2_k": "q3_k", "q3_k_m": "q4_k", "q3_k_l": "q5_k"}
_EARLY_DOWN_TYPES = {  # in the first eighth of the layers
    **dict.fromkeys((*_ONE_BIT, *_NARROW_TWO_BITS), "q2_k"),
    **dict.fromkeys(_WIDE_TWO_BITS, "iq3_s"),
    **{"q2_k_s": "q4_k", "iq3_m": "q4_k", "q4_k_s": "q5_k"},
}
# For rows that are no multiple of 256. The "iq" types fall back to iq4_nl.
_FALLBACKS = {
    **dict.fromkeys(("q2_k", "q3_k", "tq1_0", "tq2_0"), "q4_0"),
    **{"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"},
}
_MOST_HEADS = 256
_VALUES = ("attn_v", "attn_qkv", "attn_kv_b")
_KEPT_IN_F32 = ("ffn_gate_inp", "ssm_conv1d", "shortconv", "position_embd", "token_types", "ssm_a", "ssm_d")
_KEPT_IN_16_BITS = ("per_layer_model_proj", "altup", "laurel")


class _Position(NamedTuple):
    """A tensor's place among those of its kind, or its layer's among the layers."""

    number: int
    total: int

    @property
    def is_early(self) -> bool:
        return self.number < self.total // 8

    @property
    def is_late(self) -> bool:
        return self.number >= 7 * self.total // 8


def gets_more_bits(index: int, total: int) -> bool:
    """The first and the last eighth do, and every third between them."""
    position = _Position(index, total)
    return position.is_early or position.is_late or (index - total // 8) % 3 == 2


def llama_cpp_tensors(outline: Outline, named: NamedMix) -> Iterator[StoredTensor]:
    rules = _Rules(outline, named)
    for weight in outline.weights:
        yield stored(weight.name, weight.shape, rules.type_of(weight))


class _Rules:
    """Asked about each weight in the file's order, since some rules count the tensors so far."""

    def __init__(self, outline: Outline, named: NamedMix) -> None:
        self.mix, self.has_wide_ends = named.mix, named.has_wide_ends
        self.main_type = _MAIN_TYPES.get(self.mix, self.mix)
        self.layers, self.experts = len(outline.layers), outline.experts
        self.head = "token_embd" if outline.ties_head else "output"
        attention = next((layer.attention for layer in outline.layers if layer.attention), None)
        self.shares_values = attention is not None and attention.heads >= 4 * attention.kv_heads
        # llama.cpp knows the models of 70 billion parameters by their depth.
        self.is_70b = self.layers == 80 and self.shares_values and not self.experts
        self.values = sum(each.kind in _VALUES and each.name.endswith("weight") for each in outline.weights)
        self.values_seen = self.downs_seen = 0

    def type_of(self, weight: Weight) -> str:
        kind = weight.kind
        if len(weight.shape) < 2 or weight.name.endswith("bias") or kind in _KEPT_IN_F32 or _is_norm(weight):
            return "f32"
        if weight.is_mxfp4:
            return "mxfp4"
        if self.mix in _FLOATS:
            return self.mix
        if kind.startswith(_KEPT_IN_16_BITS):
            return "bf16"
        return _fitting(self._wanted_type(weight), weight.shape[-1])

    def _wanted_type(self, weight: Weight) -> str:
        kind, mix = weight.kind, self.mix
        is_embedding = kind.endswith("token_embd")
        if mix == "mxfp4_moe":
            return "mxfp4" if len(weight.shape) == 3 else "q8_0"
        if self.has_wide_ends and (is_embedding or kind == "output"):
            return "q8_0"
        if kind == self.head or (is_embedding and self.head == "token_embd"):
            return self._head_type(weight.shape[-1])
        if is_embedding:
            return _EMBEDDING_TYPES.get(mix, self.main_type)
        if kind in _VALUES:
            return self._value_type()
        if kind == "attn_k" and self.experts == 8:
            return "q4_k" if mix in _LOWEST else "q8_0"
        if kind in ("attn_q", "attn_k"):
            return _QUERY_AND_KEY_TYPES.get(mix, self.main_type)
        if kind == "attn_output" and self.experts == 8:
            return "q5_k" if mix in _EIGHT_EXPERTS_WIDEN else self.main_type
        if kind == "attn_output":
            return _ATTENTION_OUTPUT_TYPES.get(mix, self.main_type)
        position = _Position(weight.layer or 0, self.layers)
        if kind.startswith("ffn_down"):
            return self._down_type(position)
        if mix == "iq3_xs" and kind.startswith(("ffn_gate", "ffn_up")) and not (position.is_early or position.is_late):
            return "iq3_xxs"
        return self.main_type

    def _head_type(self, row_size: int) -> str:
        if self.mix == "q8_0" or row_size % block_of(self.main_type).elements:
            return "q8_0"
        return "q5_k" if self.mix in (*_LOWEST, "iq3_xxs") else "q6_k"

    def _value_type(self) -> str:
        mix, index = self.mix, self.values_seen
        self.values_seen += 1
        wanted = _VALUE_TYPES.get(mix, self.main_type)
        if self.shares_values or (mix in _LOWEST and self.experts >= 4):
            wanted = _SHARED_VALUE_TYPES.get(mix, wanted)
        if mix in _LOWEST:
            return wanted
        if self.experts == 8:
            return "q8_0"
        if mix in ("q4_k_m", "q5_k_m") and gets_more_bits(index, self.values):
            return "q6_k"
        if (mix == "q3_k_m" and index < 2) or (mix == "q4_k_s" and index < 4):
            return "q5_k"
        return "q5_k" if self.is_70b and wanted in ("q3_k", "q4_k") else wanted

    def _down_type(self, position: _Position) -> str:
        mix = self.mix
        if mix in _LOWEST:  # these count tensors, of which a layer with a shared expert has two
            position = _Position(self.downs_seen, self.layers)
        self.downs_seen += 1
        if mix in ("q4_k_m", "q5_k_m") and gets_more_bits(*position):
            return "q6_k"
        if mix == "q3_k_m" and position.number < self.layers // 16:
            return "q5_k"
        if mix == "iq3_m" and self.experts == 8 and gets_more_bits(*position):
            return "q4_k"
        if position.is_early and mix in _EARLY_DOWN_TYPES:
            return _EARLY_DOWN_TYPES[mix]
        return _DOWN_TYPES.get(mix, self.main_type)


def _is_norm(weight: Weight) -> bool:
    """Some have a row for each head, which is far less than any matrix has."""
    return weight.kind.endswith("norm") and weight.shape[0] <= _MOST_HEADS


def _fitting(wanted: str, row_size: int) -> str:
    """A row must be a whole number of blocks."""
    candidates = (wanted, _FALLBACKS.get(wanted, "iq4_nl"), "f16")
    return next(each for each in candidates if row_size % block_of(each).elements == 0)
