"""How the config of an MLX checkpoint says that its weights are quantised. PyTorch cannot load those weights."""

from collections.abc import Mapping
from typing import Any

from runcast.base.errors import RuncastError

PLAIN_MODEL_NOTE = "The config is an MLX checkpoint's. PyTorch runs the unquantised model, and only MLX its own types."

_USUAL_GROUP_SIZE = 64
_FLOAT_MODES = ("mxfp4", "mxfp8", "nvfp4")
_MIXED_RECIPES = ((2, 6), (3, 4), (3, 6), (4, 6))  # of mlx-lm's converter
_ROUTERS = ("gate", "router", "router.proj", "shared_expert_gate")  # most mixtures keep these at 8 bits


def mlx_scheme(figures: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """mlx-lm writes it under "quantization", with a copy under "quantization_config". It names no method."""
    scheme = figures.get("quantization")
    if isinstance(scheme, Mapping) and {"bits", "group_size"} <= scheme.keys() and "quant_method" not in scheme:
        return scheme
    return None


def mlx_mix(scheme: Mapping[str, Any]) -> str:
    """The name that `quantize` takes for it, such as "mlx-4bit"."""
    mode, bits, group_size = scheme.get("mode") or "affine", scheme["bits"], scheme["group_size"]
    if recipe := _recipe(scheme):
        return recipe
    if mode in _FLOAT_MODES:
        return f"mlx-{mode}"
    if mode != "affine" or bits not in (2, 3, 4, 5, 6, 8) or group_size not in (32, 64, 128):
        stated = f"{bits} bits in groups of {group_size}, in the mode {mode}"
        raise RuncastError(f"the config's quantization is none that MLX is known to have: {stated[:100]}.")
    return f"mlx-{bits:g}bit" if group_size == _USUAL_GROUP_SIZE else f"mlx-{bits:g}bit-g{group_size:g}"


def mlx_notes(scheme: Mapping[str, Any]) -> list[str]:
    differing = [bits for bits in _bits_of_layers(scheme) if bits != scheme["bits"]]
    if not differing or _recipe(scheme):
        return [PLAIN_MODEL_NOTE]
    unread = f"The config gives {len(differing):,} layers another number of bits, which is not taken into account."
    return [PLAIN_MODEL_NOTE, unread]


def _bits_of_layers(scheme: Mapping[str, Any]) -> list[int]:
    """Of the layers that have an entry of their own, but for the routers."""
    routers = tuple(f".{name}" for name in _ROUTERS)
    entries = [entry for path, entry in scheme.items() if isinstance(entry, Mapping) and not path.endswith(routers)]
    return [entry["bits"] for entry in entries if isinstance(entry.get("bits"), int)]


def _recipe(scheme: Mapping[str, Any]) -> str | None:
    """The usual mix of two widths that the layers' entries follow, if any."""
    widths = tuple(sorted(set(_bits_of_layers(scheme))))
    if scheme.get("mode") == "mxfp4" and widths in ((4,), (8,)):  # only the experts are in MXFP4
        return f"mlx-mxfp4-q{widths[0]}"
    return f"mlx-mixed_{widths[0]}_{widths[1]}" if widths in _MIXED_RECIPES else None
