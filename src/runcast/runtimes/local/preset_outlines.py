"""The outlines of the presets that people chat with, built in so that a question about them needs no trace.

scripts/write_preset_outlines.py writes the file, and a test holds it to new traces.
"""

import json
from collections import defaultdict
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from runcast.runtimes.kernels import Scan
from runcast.runtimes.local.gguf_names import Weight
from runcast.runtimes.local.model import Layer, LayerAttention
from runcast.runtimes.local.outline import Outline

SHIPPED = Path(__file__).with_suffix(".json")


@cache
def _stored() -> dict[str, Any]:
    return dict(json.loads(SHIPPED.read_text(encoding="utf-8")))


def chat_presets() -> tuple[str, ...]:
    return tuple(_stored())


@cache
def preset_outline(name: str) -> Outline | None:
    return unfolded(_stored()[name]) if name in _stored() else None


def folded(outline: Outline) -> dict[str, Any]:
    """As JSON data, with each distinct layer once."""
    weights = defaultdict(list)
    for weight in outline.weights:
        weights[weight.layer].append([weight.name.removeprefix(f"blk.{weight.layer}."), weight.shape, weight.is_mxfp4])
    layers = [json.dumps(asdict(layer) | {"tensors": weights[index]}) for index, layer in enumerate(outline.layers)]
    kinds = list(dict.fromkeys(layers))
    return asdict(replace(outline, layers=(), weights=())) | {
        "weights": weights[None],
        "layer_kinds": list(map(json.loads, kinds)),
        "layers": list(map(kinds.index, layers)),
    }


def unfolded(stored: dict[str, Any]) -> Outline:
    kinds = stored["layer_kinds"]
    layers = [_layer(kind) for kind in kinds]
    weights = [Weight(name, tuple(shape), None, is_mxfp4) for name, shape, is_mxfp4 in stored["weights"]]
    for index, kind in enumerate(stored["layers"]):
        weights += (
            Weight(f"blk.{index}.{name}", tuple(shape), index, is_mxfp4)
            for name, shape, is_mxfp4 in kinds[kind]["tensors"]
        )
    plain: dict[str, Any] = {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}
    del plain["layer_kinds"]
    plain |= {"layers": tuple(layers[kind] for kind in stored["layers"]), "weights": tuple(weights)}
    return Outline(**plain)


def _layer(kind: dict[str, Any]) -> Layer:
    attention = kind["attention"] and LayerAttention(**kind["attention"])
    return Layer((), attention, kind["scan"] and Scan(**kind["scan"]), kind["state_elements"])
