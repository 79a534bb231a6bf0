"""Finding a model's or a pipeline's config: a file, a folder or a Hugging Face id. Weights are never fetched."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from runcast.base.errors import RuncastError, describe, did_you_mean
from runcast.base.files.documents import read_json
from runcast.base.units import format_bytes
from runcast.sources.workloads.presets import PRESETS

MAX_CONFIG_BYTES = 16 * 2**20
MAX_LAYERS = 10_000
INDEX = "model_index.json"  # of a diffusers pipeline
SCHEME_KEYS = ("quantization_config", "compression_config", "quantization")

_PARTS = ("text_encoder", "text_encoder_2", "text_encoder_3", "unet", "transformer", "vae", "scheduler")
_MODELOPT = "hf_quant_config.json"
HUB_TIMEOUT_SECONDS = 10
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_WAYS = "`runcast profile --help` lists the presets; a config.json, timm:NAME or file.py:factory also works."
_FILE_SUFFIXES = (".json", ".py", ".pt", ".pth", ".onnx", ".safetensors", ".gguf", ".gz", ".toml", ".yaml")
_SIZES = re.compile(
    r"(num_(hidden_)?|n_|encoder_|decoder_)layers?|hidden_size|n_embd|d_model|vocab_size|n_head|num_attention_heads"
)
_DEPTHS = re.compile(r"(^|_)(n?layers?|depths?|n?blocks|stages|repeats|per_block)$")


def read_config(model: str) -> dict[str, Any]:
    path = Path(os.path.expanduser(model))
    if model and os.path.isdir(path):
        path = path / (INDEX if (path / INDEX).is_file() and not (path / "config.json").is_file() else "config.json")
        if not path.is_file():
            raise RuncastError(f"the folder {model} has no config.json. Give a model's folder or its config file.")
    elif not model or not os.path.exists(path):
        return hub_config(model)
    elif path.suffix.lower() == ".gguf":
        raise RuncastError(f"{path} is a GGUF, which this command cannot run. Time it with llama-bench, or predict it.")
    elif path.suffix.lower() in (".pt", ".pth", ".onnx", ".safetensors", ".bin"):
        raise RuncastError(f"{path} holds weights, which runcast does not read. Give a config.json or file.py:factory.")
    return _with_modelopt(_read(path, model, path.parent.joinpath), partial(path.with_name, _MODELOPT))


def hub_config(model: str) -> dict[str, Any]:
    """`model` is never taken for a path."""
    config = _read(_download(model, "config.json", INDEX), model, partial(_download, model))
    return _with_modelopt(config, partial(_download_if_there, model, _MODELOPT))


def _with_modelopt(config: dict[str, Any], find: Callable[[], Path | None]) -> dict[str, Any]:
    """TensorRT Model Optimizer describes its checkpoints in a file of its own. What the config says comes first."""
    scheme = config.get("quantization_config") or {}
    if "model_type" not in config or not isinstance(scheme, dict):
        return config
    if (scheme and scheme.get("quant_method") != "modelopt") or not (path := find()) or not path.is_file():
        return config
    described = read_json(path, max_bytes=MAX_CONFIG_BYTES)
    if not isinstance(described, dict) or not isinstance(inner := described.get("quantization", described), dict):
        raise RuncastError(f"{path} does not describe a quantization.")
    if scheme:
        inner = {"kv_cache_quant_algo": inner.get("kv_cache_quant_algo")} | scheme
    return config | {"quantization_config": inner}


def _read(path: Path, model: str, beside: Callable[[str], Path]) -> dict[str, Any]:
    config = read_json(path, max_bytes=MAX_CONFIG_BYTES)
    if isinstance(config, dict) and str(config.get("format")).startswith("runcast"):
        raise RuncastError(f"{path} holds saved results, not a model that can be run. Give the model itself.")
    if isinstance(config, dict) and "_class_name" in config and "scheduler" in config:
        return _pipeline(config, model, beside)
    return checked_config(config, model)


def checked_config(config: Any, model: str) -> dict[str, Any]:
    if isinstance(config, dict) and "_class_name" in config and "model_type" not in config:
        raise RuncastError(f"{model} is one part of a diffusers pipeline. Give the pipeline's id or its folder.")
    if not isinstance(config, dict) or not (isinstance(config.get("model_type"), str) or is_timm_config(config)):
        raise RuncastError(f'{model} is not a model\'s config: it has no "model_type".')
    _check_sizes(config, model)
    return config


def _pipeline(index: dict[str, Any], model: str, beside: Callable[[str], Path]) -> dict[str, Any]:
    """A pipeline's class and switches, and the class and config of each part that costs anything."""
    figures: dict[str, Any] = {key: value for key, value in index.items() if isinstance(value, bool)}
    figures["pipeline"] = str(index["_class_name"])
    for name in _PARTS:
        if not isinstance(listed := index.get(name), list) or len(listed) != 2 or listed[0] is None:
            continue
        if listed[0] not in ("diffusers", "transformers") or not isinstance(listed[1], str):
            raise RuncastError(f"the {name} of {model} is defined by code that comes with it. Give it as a factory.")
        file = "scheduler/scheduler_config.json" if name == "scheduler" else f"{name}/config.json"
        if not isinstance(config := read_json(beside(file), max_bytes=MAX_CONFIG_BYTES), dict):
            raise RuncastError(f"{model}: {file} is not a config.")
        _check_sizes(config, f"{model}/{file}", nested=True)
        figures[name] = (listed[1], config)
    if "scheduler" not in figures:
        raise RuncastError(f"{model} names no scheduler in its {INDEX}.")
    return figures


def is_hub_id(name: str) -> bool:
    """Whether a name has the form of a Hugging Face id. The hub is not asked."""
    return bool(HUB_ID.fullmatch(name)) and not name.lower().endswith(_FILE_SUFFIXES)


def is_timm_config(config: Mapping[str, Any]) -> bool:
    return "model_type" not in config and isinstance(config.get("architecture"), str)


def _check_sizes(config: dict[str, Any], source: str, *, nested: bool = False) -> None:
    for key, value in config.items():
        for part in value if isinstance(value, list) else [value]:
            if isinstance(part, dict):
                _check_sizes(part, source, nested=True)
        if _DEPTHS.search(key) and (count := _largest(value)) > MAX_LAYERS:
            raise RuncastError(f'{source}: "{key}" is {count:,}, over the limit of {MAX_LAYERS:,} layers.')
        if not _SIZES.fullmatch(key) or value is None or isinstance(value, list | dict):
            continue
        # A part of a model may be switched off with a size of zero.
        if type(value) is not int or (value < 1 and not nested):
            raise RuncastError(f'{source}: "{key}" must be a whole number of at least 1, not {value!r}.')


def _largest(value: Any) -> int:
    """The largest entry of a list, which may hold the depths of stages or the positions of layers."""
    if isinstance(value, list):
        return max(map(_largest, value), default=0)
    return value if isinstance(value, int) else 0


def _download_if_there(model: str, file: str) -> Path | None:
    """Offline, the cache is all that there is. An error of the server does not say that the file is absent."""
    try:
        return _download(model, file)
    except RuncastError as error:
        if error.__cause__ is None or http_status(error.__cause__) not in (None, 404):
            raise
    return None


def http_status(failure: BaseException) -> int | None:
    return getattr(getattr(failure, "response", None), "status_code", None)


def _download(model: str, *files: str) -> Path:
    """The first of the files that the model has."""
    if model.lower().endswith(_FILE_SUFFIXES) or model.startswith((".", "/", "~")):
        raise RuncastError(f"cannot read {model}: there is no such file or folder.")
    if not HUB_ID.fullmatch(model):
        raise RuncastError(f'unknown model "{model}".{_near_presets(model)} {_WAYS}')

    import huggingface_hub as hub

    for file in files:
        try:
            # Asked first because it fails at once, where a download tries again for half a minute.
            found = hub.get_hf_file_metadata(hub.hf_hub_url(model, file), timeout=HUB_TIMEOUT_SECONDS)
            if (getattr(found, "size", 0) or 0) <= MAX_CONFIG_BYTES:
                return Path(hub.hf_hub_download(model, file))
        except Exception as error:  # the HTTP library, and so its errors, differ between releases of the client
            failure = error
        else:
            raise RuncastError(f"{file} of {model} is larger than the limit of {format_bytes(MAX_CONFIG_BYTES)}.")
        if http_status(failure) != 404:
            break
    if not isinstance(failure, hub.errors.HFValidationError):
        for file in files:
            if isinstance(cached := hub.try_to_load_from_cache(model, file), str):
                return Path(cached)
    raise RuncastError(_why_not_downloaded(model, files[0], failure)) from failure


def _why_not_downloaded(model: str, file: str, failure: Exception) -> str:
    from huggingface_hub import errors

    near = _near_presets(model)
    if isinstance(failure, errors.GatedRepoError):
        return f"{model} is gated on Hugging Face. Accept its terms there and set HF_TOKEN, or use a preset.{near}"
    if isinstance(failure, errors.HFValidationError) or http_status(failure) in (401, 403, 404):
        as_gguf = f" For a GGUF, add its type: {model}:Q4_K_M." if "/" in model else ""
        return (
            f'unknown model "{model}": not a preset or a file, and Hugging Face offers no {file} for it '
            f"(a private model needs HF_TOKEN).{near} {_WAYS}{as_gguf}"
        )
    if "/" not in model:
        return f'unknown model "{model}": not a preset or a file, and Hugging Face cannot be reached.{near} {_WAYS}'
    return (
        f"cannot reach Hugging Face to fetch the config of {model} ({describe(failure)}). "
        f"Check the network, or work offline from a preset or a config.json.{near}"
    )


def _near_presets(model: str) -> str:
    return did_you_mean(model.rpartition("/")[2], PRESETS)
