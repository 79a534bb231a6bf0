"""The names that people give to a mix of weight types, in llama.cpp, Ollama and MLX."""

import re
from typing import NamedTuple

from runcast.base.errors import RuncastError

LLAMA_CPP_MIXES = (
    *("f32", "f16", "bf16", "q8_0", "q6_k", "q5_1", "q5_k_m", "q5_k_s", "q5_0", "q4_1", "q4_k_m", "q4_k_s", "q4_0"),
    *("iq4_nl", "iq4_xs", "mxfp4_moe", "q3_k_l", "q3_k_m", "iq3_m", "iq3_s", "q3_k_s", "iq3_xs", "iq3_xxs", "q2_k"),
    *("q2_k_s", "iq2_m", "iq2_s", "iq2_xs", "iq2_xxs", "tq2_0", "iq1_m", "tq1_0", "iq1_s", "q1_0"),
)
MLX_MIXES = (
    *("mlx-bf16", "mlx-f16", "mlx-8bit", "mlx-mxfp8", "mlx-6bit", "mlx-5bit", "mlx-mixed_4_6", "mlx-4bit"),
    *("mlx-nvfp4", "mlx-mxfp4", "mlx-mxfp4-q8", "mlx-mxfp4-q4", "mlx-mixed_3_6", "mlx-mixed_3_4", "mlx-3bit"),
    *("mlx-mixed_2_6", "mlx-2bit"),
)
QUALITY_ORDER = {
    "llama.cpp": (
        *("bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "iq4_xs"),
        *("q3_k_m", "iq3_m", "iq3_xxs", "q2_k", "iq2_m"),
    ),
    "mlx": ("mlx-bf16", "mlx-8bit", "mlx-6bit", "mlx-5bit", "mlx-4bit", "mlx-3bit"),
}
MLX_GROUP_SIZE = 64

_ALIASES = {
    **{"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"},
    **{"fp16": "f16", "fp32": "f32", "mxfp4": "mxfp4_moe"},
}
# Publishers' names for one of llama-quantize's mixes with the embedding and the head in q8_0.
_WIDE_ENDS = {"q2_k_l": "q2_k", "q3_k_xl": "q3_k_l", "q4_k_l": "q4_k_m", "q5_k_l": "q5_k_m", "q6_k_l": "q6_k"}
# Publishers' mixes that choose a type for each tensor, and the one of llama-quantize's that each is built round.
_OWN_CHOICES = {
    **{"q2_k_xl": "q2_k", "q3_k_xl": "q3_k_m", "q4_k_xl": "q4_k_m", "q5_k_xl": "q5_k_m", "q6_k_xl": "q6_k"},
    **{"q8_k_xl": "q8_0", "iq4_nl_xl": "iq4_nl"},
}
_TYPES = "|".join(sorted({*LLAMA_CPP_MIXES, *_ALIASES, *_WIDE_ENDS, *_OWN_CHOICES}, key=len, reverse=True))
_LLAMA_CPP_NAME = re.compile(
    rf"(?:^|[-:.])(?P<dynamic>ud-)?(?P<type>{_TYPES.replace('_', '[-_]')})(?:-(?P<bits>\d\d?(?:\.\d+)?)bpw)?$"
)
_MLX_BITS = re.compile(r"(?:^(?:mlx-)?q?([2-68])|(?:^|[-:])([2-68])[- ]?bits?)(?:-gs?(32|64|128))?$")
_MLX_ALIASES = {"fp16": "f16", "float16": "f16", "bfloat16": "bf16", "16": "bf16", "16bit": "bf16", "16-bit": "bf16"}


class NamedMix(NamedTuple):
    """What a name says of a file."""

    mix: str  # that the engine's own converter makes
    has_wide_ends: bool = False  # the embedding and the head are in q8_0
    is_approximate: bool = False  # its publisher chose each tensor's type, and `mix` is only the nearest
    bits_per_weight: float | None = None


def quantize_name(engine: str, text: str) -> str:
    """The usual spelling of a mix of types. `text` may be a whole tag that ends in one."""
    folded = text.strip().lower()
    if engine == "mlx":
        name = _mlx_name(folded)
        choices = f"{', '.join(MLX_MIXES)}. A number of bits may take a group size, as in mlx-4bit-g32"
    else:
        name = _llama_cpp_name(folded)
        choices = ", ".join(LLAMA_CPP_MIXES)
    if name is None:
        raise RuncastError(
            f'"{text[:80]}" names no type of weights that {engine} has. Choose one of {choices}. '
            "For a publisher's own mix, give the file or its size."
        )
    return name


def named_mix(name: str) -> NamedMix:
    """`name` is one that `quantize_name` gave."""
    match = _LLAMA_CPP_NAME.fullmatch(name)
    if match is None:
        return NamedMix(name)
    type_name, bits = match["type"], float(match["bits"]) if match["bits"] else None
    if type_name in _WIDE_ENDS and not (match["dynamic"] and type_name in _OWN_CHOICES):
        return NamedMix(_WIDE_ENDS[type_name], has_wide_ends=True, is_approximate=True, bits_per_weight=bits)
    is_approximate = bool(match["dynamic"] or match["bits"]) or type_name in _OWN_CHOICES
    return NamedMix(_OWN_CHOICES.get(type_name, type_name), is_approximate=is_approximate, bits_per_weight=bits)


def _llama_cpp_name(text: str) -> str | None:
    match = _LLAMA_CPP_NAME.search(text)
    if match is None or text.startswith("mlx-"):
        return None
    type_name = match["type"].replace("-", "_")
    bits = f"-{match['bits']}bpw" if match["bits"] else ""
    return f"{match['dynamic'] or ''}{_ALIASES.get(type_name, type_name)}{bits}"


def _mlx_name(text: str) -> str | None:
    bare = text.removeprefix("mlx-")
    bare = _MLX_ALIASES.get(bare, bare)
    for name in MLX_MIXES:
        if f"-{bare}".replace("_", "-").endswith(name.removeprefix("mlx").replace("_", "-")):
            return name
    match = _MLX_BITS.search(text)
    if match is None:
        return None
    name = f"mlx-{match[1] or match[2]}bit"
    return name if match[3] in (None, str(MLX_GROUP_SIZE)) else f"{name}-g{match[3]}"
