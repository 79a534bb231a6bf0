"""Reading and writing checkpoints without their weights."""

import json
import os
import pickle
import re
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys
from torch.utils._pytree import tree_map_only

from runcast.sources.emulation.cuda.places import GPU, HOST, is_stand_in, stand_in_for
from runcast.sources.emulation.patching import Inert, always, around, assign, nothing, on_import
from runcast.sources.workloads.weightless import SMALL_FLOATS

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".msgpack", ".h5", ".onnx", ".gguf")
_PLACEHOLDER = "weights-not-downloaded"
_MOST_BYTES_READ = 2**26  # a larger checkpoint is mapped
_WEIGHT_NAME = re.compile(r"(^|[._])(weight|bias|exp_avg|momentum_buffer)")
# Isolation would refuse these, and the script would die of that.
_HUB_CHANGES = re.compile(
    r"(create|upload|preupload|delete|permanently_delete|update|move|merge|copy|batch|super_squash|duplicate|sync)_"
)


class Unfetched(dict[str, Any]):
    """Stands for weights that were not downloaded. Any model loads it."""


def stand_in_for_checkpoints(scratch: Path) -> None:
    _load_without_weights()
    _skip_pretrained_weights(scratch)
    _skip_sharded_checkpoints()
    on_import("lightning.fabric.utilities.load", "lightning_fabric.utilities.load")(_skip_lazy_weights)
    on_import("safetensors.torch")(_stand_in_for_safetensors)
    on_import("huggingface_hub.hf_api")(_skip_hub_uploads)


def _load_without_weights() -> None:
    mapped: set[str] = set()

    @around(torch, "save")
    def save(original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        """Writing over a file in place would take the memory from under the tensors that were read from it."""
        if isinstance(f, str | os.PathLike) and os.path.realpath(f) in mapped:
            Path(f).resolve().unlink(missing_ok=True)
        original(obj, f, *args, **kwargs)

    @around(torch, "load")
    def load(original: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if _is_placeholder(f):
            return Unfetched()
        is_large = isinstance(f, str | os.PathLike) and os.path.isfile(f) and os.path.getsize(f) > _MOST_BYTES_READ
        if is_large and zipfile.is_zipfile(f):
            kwargs["mmap"] = True  # so that only what is read takes memory
            mapped.add(os.path.realpath(f))
        origins: set[str] = set()

        def on_host(storage: Any, origin: str) -> Any:
            origins.add(origin.partition(":")[0])
            return storage

        loaded = _without_weights(original(f, on_host, *args, **kwargs))
        if isinstance(map_location, str | torch.device):
            place = map_location
        else:
            place = GPU if map_location is None and GPU in origins else HOST
        if isinstance(loaded, nn.Module):
            return loaded.to(place)
        return loaded if place == HOST else tree_map_only(torch.Tensor, lambda each: each.to(place), loaded)

    @around(nn.Module, "load_state_dict")
    def load_state_dict(original: Any, module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        unfetched = isinstance(state_dict, Unfetched)
        return _IncompatibleKeys([], []) if unfetched else original(module, state_dict, *args, **kwargs)


def _skip_lazy_weights(module: Any) -> None:
    @around(module._NotYetLoadedTensor, "_load_tensor")
    def load_tensor(original: Any, lazy: Any) -> torch.Tensor:
        shaped = lazy.metatensor
        is_weight = shaped.is_floating_point() and shaped.numel() > SMALL_FLOATS
        return stand_in_for(shaped, HOST) if is_weight else original(lazy)


def _skip_pretrained_weights(scratch: Path) -> None:
    @on_import("torch.hub")
    def torch_hub(module: Any) -> None:
        assign(module, load_state_dict_from_url=lambda *args, **kwargs: Unfetched())

    @on_import("timm.models._builder")
    def timm(module: Any) -> None:
        assign(module, load_pretrained=nothing, load_custom_pretrained=nothing)

    @on_import("huggingface_hub.file_download")
    def hub_file(module: Any) -> None:
        @around(module, "hf_hub_download")
        def download(original: Any, repo_id: str, filename: str, **kwargs: Any) -> Any:
            if kwargs.get("repo_type") in (None, "model") and filename.endswith(_WEIGHT_SUFFIXES):
                (placeholder := scratch / f"{_PLACEHOLDER}{Path(filename).suffix}").touch()
                return str(placeholder)
            return original(repo_id, filename, **kwargs)


def _skip_sharded_checkpoints() -> None:
    @on_import("torch.distributed.checkpoint.state_dict_saver")
    def sharded_saving(module: Any) -> None:
        assign(module, save=_save_sharded, save_state_dict=_save_sharded, async_save=_save_sharded)

    @on_import("torch.distributed.checkpoint.state_dict_loader")
    def sharded_loading(module: Any) -> None:
        assign(module, load=nothing, load_state_dict=nothing)


def _stand_in_for_safetensors(module: Any) -> None:
    @around(module, "load_file")
    def load_file(original: Any, filename: Any, device: Any = "cpu", **options: Any) -> Any:
        if _is_placeholder(filename):
            return Unfetched()
        return {name: each.to(device) for name, each in _without_weights(original(filename, **options)).items()}

    @around(module, "save_file")
    def save_file(original: Any, tensors: Any, filename: Any, metadata: Any = None, **options: Any) -> None:
        if any(map(is_stand_in, tensors.values())):
            _write_hollow(tensors, filename, metadata, {kind: name for name, kind in module._TYPES.items()})
        else:
            original(tensors, filename, metadata, **options)

    around(module, "load_model")(lambda original, model, filename, *args, **kwargs: ([], []))


def _skip_hub_uploads(module: Any) -> None:
    for name in filter(_HUB_CHANGES.match, dir(module.HfApi)):
        answer = always(Inert())
        setattr(module.HfApi, name, answer)
        if hasattr(module, name):
            setattr(module, name, answer)


def _save_sharded(state_dict: Any, storage_writer: Any = None, *args: Any, **options: Any) -> Inert:
    """Only the folder and an empty index are written, for the script to rename, list or delete."""
    folder = options.get("checkpoint_id") or getattr(storage_writer, "path", None)
    if folder and "://" not in str(folder):
        from torch.distributed.checkpoint.metadata import Metadata

        os.makedirs(folder, exist_ok=True)
        Path(folder, ".metadata").write_bytes(pickle.dumps(Metadata(state_dict_metadata={})))
    return Inert()


def _is_placeholder(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and Path(path).stem == _PLACEHOLDER


def _without_weights(value: Any) -> Any:
    """State dicts get stand-ins. Other tensors may be data, so they keep their values."""
    if isinstance(value, dict):
        is_state = any(isinstance(key, str) and _WEIGHT_NAME.search(key) for key in value)
        for key, item in value.items():
            large = type(item) is torch.Tensor and item.is_floating_point() and item.numel() > SMALL_FLOATS
            value[key] = stand_in_for(item, HOST) if is_state and large else _without_weights(item)
    return value


def _write_hollow(tensors: Mapping[str, torch.Tensor], path: Any, metadata: Any, names: Mapping[Any, str]) -> None:
    """A valid file whose values are a hole, which takes no room."""
    header, end = {"__metadata__": metadata or {}}, 0
    for name, each in tensors.items():
        header[name] = {
            "dtype": names[each.dtype],
            "shape": each.shape,
            "data_offsets": (end, end := end + each.nbytes),
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
