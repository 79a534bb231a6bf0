"""The model that a benchmark runs: how a record names it, and how a replay finds it again."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runcast.base.errors import RuncastError
from runcast.results.privacy import FACTORY, clean_data, public_name
from runcast.results.selection import Entry
from runcast.sources.workloads.configs import HUB_ID, read_config
from runcast.sources.workloads.presets import preset_name

_TIMM_NAME = re.compile(r"timm:[\w.]+", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Subject:
    name: str  # as the record shows it
    source: str  # as `load_workload` takes it
    details: Mapping[str, Any]  # shared
    local: Mapping[str, str] = field(default_factory=dict)  # kept on this machine


def find_subject(model: str | os.PathLike[str]) -> Subject:
    """Refuses what can be told to be wrong without starting a process."""
    if not isinstance(model, str | os.PathLike):
        raise RuncastError(
            "a benchmark runs in fresh processes, so it needs a name: a preset, a config or file.py:factory."
        )
    name = os.fspath(model).strip()
    if factory := FACTORY.fullmatch(name):
        path = Path(factory[1]).expanduser().absolute()
        try:
            digest = hashlib.sha256(path.read_bytes()).hexdigest()
        except OSError as error:
            raise RuncastError(f"cannot read {factory[1]}: {error.strerror}.") from error
        source = f"{path}{factory[2] or ''}"
        return Subject(public_name(name), source, {"kind": "factory", "sha256": digest}, {"model": source})
    if name.lower().startswith("timm:"):
        return Subject(public_name(name), name, {"kind": "timm"})
    path = Path(name).expanduser()
    on_disk = os.path.isfile(path) or os.path.isfile(path / "config.json")
    if not on_disk and (preset := preset_name(name)):
        return Subject(preset, preset, {"kind": "preset"})
    config = read_config(name)
    if not on_disk:
        return Subject(name, name, {"kind": "hub"})
    return Subject(public_name(name), str(path.absolute()), {"kind": "config", "config": _anonymous(config)})


def _anonymous(config: Any) -> Any:
    """Strips a config of its path, the user's class names, and kernels that transformers would download."""
    if not isinstance(config, dict):
        return clean_data(config)
    private = ("_name_or_path", "name_or_path", "id2label", "label2id")
    kept = {
        key: _anonymous(value)
        for key, value in config.items()
        if key not in private and not ("implementation" in key and "/" in str(value))
    }
    return kept | ({"num_labels": len(config["id2label"])} if isinstance(config.get("id2label"), dict) else {})


def subject_of(entry: Entry, scratch: Path) -> Subject:
    """A record may be a stranger's, so only this machine's own note of a path can lead to code."""
    record, kind = entry.record, entry.record.details.get("kind")
    if "model" in entry.local:
        return find_subject(entry.local["model"])
    if kind == "config" and isinstance(config := record.details.get("config"), dict):
        (scratch / "config.json").write_text(json.dumps(_anonymous(config)))
        return Subject(record.model, str(scratch), {"kind": kind, "config": read_config(str(scratch))})
    named = {"timm": _TIMM_NAME, "hub": HUB_ID}.get(str(kind))
    if not FACTORY.fullmatch(record.model):
        if named and named.fullmatch(record.model):
            return find_subject(record.model)
        if kind in (None, "preset") and (preset := preset_name(record.model)):
            return Subject(preset, preset, {"kind": "preset"})
    what = "code that a record does not carry" if kind == "factory" else "not one of runcast's presets"
    raise RuncastError(f'"{record.model}" is {what}. Name its PyTorch equivalent with --model.')
