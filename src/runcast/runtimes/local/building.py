"""Builds a `LocalModel` from a trace, with its weights from a file, from the name of a mix, or from a size."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from math import isfinite, log, prod
from typing import NamedTuple

from runcast.base.errors import RuncastError
from runcast.runtimes.local.gguf_names import INPUT_TABLES
from runcast.runtimes.local.llama_cpp_mixes import llama_cpp_tensors
from runcast.runtimes.local.mlx_mixes import mlx_tensors
from runcast.runtimes.local.model import LocalModel, is_routed
from runcast.runtimes.local.outline import Outline, outline_of
from runcast.runtimes.local.quantize_names import QUALITY_ORDER, named_mix, quantize_name
from runcast.trace.stored_weights import StoredTensor, WeightsFile
from runcast.trace.trace import Trace

# A token's text, its kind and its merges. Tokenizers take from about 25 to 65 bytes for each.
HEADER_BYTES_PER_TOKEN = 40
_DEFAULT_MIXES = {"llama.cpp": "q4_k_m", "mlx": "mlx-4bit"}
_MXFP4_MIXES = {"llama.cpp": "mxfp4_moe", "mlx": "mlx-mxfp4-q8"}
_SMALLEST_MIXES = {"llama.cpp": ("iq2_xxs", "iq1_s"), "mlx": ("mlx-2bit",)}
_MOST_SCALING = 1.25  # a size that is further from the named mix's is of another mix
_SAME_MIX = 0.02  # how far, in proportion, two files of one mix may differ
_WITH_FIRST_LAYER = ("per_layer_model_proj", "per_layer_proj_norm")
_FEWEST_BITS, _MOST_BITS = 1, 33  # for each weight of a file


class _Stored(NamedTuple):
    quantize: str
    tensors: tuple[StoredTensor, ...]
    file_bytes: int
    notes: tuple[str, ...] = ()


@lru_cache(maxsize=256)
def local_model(
    traced: Trace | Outline,
    engine: str,
    quantize: str | None,
    file: WeightsFile | None = None,
    file_bytes: float | None = None,
) -> LocalModel:
    """A trace is of a short generation. A `file` decides the weights; `file_bytes` is the size of an unknown mix."""
    outline = traced if isinstance(traced, Outline) else outline_of(traced)
    if file is None:
        weights = _converted(outline, engine, quantize, file_bytes)
        weights = weights._replace(notes=outline.weight_notes + weights.notes)
    elif engine == "llama.cpp":
        weights = _Stored(file.quantize, file.tensors, file.size_bytes)
    else:
        raise RuncastError(f"{file.location} is a GGUF, which {engine} does not run. Use --engine llama.cpp.")
    return _assembled(engine, outline, weights)


def _converted(outline: Outline, engine: str, quantize: str | None, file_bytes: float | None) -> _Stored:
    if quantize is not None:
        name = quantize_name(engine, quantize)
    elif any(weight.is_mxfp4 for weight in outline.weights):
        name = _MXFP4_MIXES[engine]
    else:
        name = _DEFAULT_MIXES[engine]
    named, weights = named_mix(name), _mixed(outline, engine, name)
    parameters = sum(prod(weight.shape) for weight in outline.weights)
    if file_bytes is None and named.bits_per_weight is not None:
        file_bytes = _header_bytes(outline) + parameters * named.bits_per_weight / 8
    if file_bytes is None:
        if named.is_approximate:
            ends = " with the embedding and the head in q8_0" if named.has_wide_ends else ""
            note = f"{name} is a publisher's own mix, taken to be {named.mix}{ends}. Its file or size would tell more."
            return weights._replace(notes=(note,))
        return weights

    bits = 8 * (file_bytes - _header_bytes(outline)) / parameters
    if not (isfinite(bits) and _FEWEST_BITS <= bits <= _MOST_BITS):
        raise RuncastError(
            f"a file of {file_bytes / 1e9:.3g} GB would have {bits:.3g} bits for each of the model's {parameters:,} "
            f"parameters, and types have from {_FEWEST_BITS} to 32. Check the size and its unit."
        )
    nearest = weights
    if quantize is None or _distance(weights, file_bytes) > log(_MOST_SCALING):
        nearest = _nearest(outline, engine, file_bytes)
    if quantize is not None and outline.experts and _distance(weights, file_bytes) > log(_MOST_SCALING):
        # A config need not say that its experts were published in MXFP4. The size then does.
        repacked = _with_mxfp4_experts(outline)
        if _distance(_mixed(repacked, engine, name), file_bytes) < _SAME_MIX:
            outline, nearest = repacked, _mixed(repacked, engine, name)
    resized = _resized(outline, nearest, round(file_bytes))
    return resized if quantize is None else resized._replace(quantize=name)


@lru_cache(maxsize=256)
def _mixed(outline: Outline, engine: str, name: str) -> _Stored:
    tensors = tuple(mlx_tensors(outline, name) if engine == "mlx" else llama_cpp_tensors(outline, named_mix(name)))
    return _Stored(name, tensors, _header_bytes(outline) + sum(each.size_bytes for each in tensors))


@lru_cache(maxsize=32)
def _with_mxfp4_experts(outline: Outline) -> Outline:
    weights = (each._replace(is_mxfp4=each.kind.endswith("_exps")) for each in outline.weights)
    return replace(outline, weights=tuple(weights))


def _header_bytes(outline: Outline) -> int:
    return HEADER_BYTES_PER_TOKEN * outline.vocabulary


def _distance(weights: _Stored, file_bytes: float) -> float:
    return abs(log(weights.file_bytes / file_bytes))


def _nearest(outline: Outline, engine: str, file_bytes: float) -> _Stored:
    names = (*QUALITY_ORDER[engine], *_SMALLEST_MIXES[engine])
    if outline.experts:
        names = (_MXFP4_MIXES[engine], *names)
    return min((_mixed(outline, engine, name) for name in names), key=lambda each: _distance(each, file_bytes))


def _resized(outline: Outline, weights: _Stored, file_bytes: int) -> _Stored:
    """The first group of matrices that can take up the difference does, and each keeps its type's name."""
    published = {weight.name for weight in outline.weights if weight.is_mxfp4}
    groups: dict[str, Callable[[StoredTensor], bool]] = {
        "routed experts": lambda each: is_routed(each) and each.name not in published,
        "matrices besides the experts": lambda each: bool(published) and each.name not in published,
        "matrices": lambda each: True,
    }
    for group, belongs in groups.items():  # noqa: B007
        scaled = {each for each in weights.tensors if len(each.shape) > 1 and each.format != "f32" and belongs(each)}
        size_bytes = sum(each.size_bytes for each in scaled)
        if abs(file_bytes - weights.file_bytes) < size_bytes / 2:
            break
    else:
        scaled, size_bytes = set(weights.tensors), sum(each.size_bytes for each in weights.tensors)
    factor = 1 + (file_bytes - weights.file_bytes) / size_bytes
    tensors = tuple(
        each._replace(size_bytes=round(each.size_bytes * factor)) if each in scaled else each
        for each in weights.tensors
    )
    note = f"The types are taken to be those of {weights.quantize}, with the {group} at {factor:.1%} of their size."
    return _Stored(weights.quantize, tensors, file_bytes, (note,))


def _assembled(engine: str, outline: Outline, weights: _Stored) -> LocalModel:
    in_layers: dict[str, list[StoredTensor]] = defaultdict(list)
    inputs, outputs = [], []
    for tensor in weights.tensors:
        first, _, rest = tensor.name.partition(".")
        if first == "blk":
            in_layers[rest.partition(".")[0]].append(tensor)
        elif first in _WITH_FIRST_LAYER:
            in_layers["0"].append(tensor)
        elif first in INPUT_TABLES:
            inputs.append(tensor)
        else:
            outputs.append(tensor)
    layers = tuple(
        replace(layer, tensors=tuple(in_layers.pop(str(index), ()))) for index, layer in enumerate(outline.layers)
    )
    embedding = _named("token_embd.weight", inputs)
    if embedding is None or not all(layer.tensors for layer in layers):
        raise RuncastError(f"the weights of {outline.name} lack the embedding, or some of its {len(layers)} layers.")
    notes = [*outline.notes, *weights.notes]
    if in_layers:
        notes.append(f"The file's last {len(in_layers)} layers draft tokens. They are taken not to be loaded.")
    ties_head = _named("output.weight", outputs) is None
    if ties_head:
        outputs.append(embedding._replace(name="output.weight"))
    return LocalModel(
        name=outline.name,
        engine=engine,
        quantize=weights.quantize,
        layers=layers,
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        ties_head=ties_head,
        hidden_size=outline.hidden_size,
        vocabulary=outline.vocabulary,
        experts_per_token=outline.experts_per_token,
        max_context=outline.max_context,
        file_bytes=weights.file_bytes,
        notes=tuple(notes),
    )


def _named(name: str, tensors: Sequence[StoredTensor]) -> StoredTensor | None:
    return next((each for each in tensors if each.name == name), None)
