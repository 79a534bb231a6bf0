"""The checkpoint that a serving engine would load a model from."""

import os
from pathlib import Path

from runcast.runtimes.server_start import ServedCheckpoint
from runcast.sources.workloads.configs import is_hub_id
from runcast.sources.workloads.presets import CHECKPOINTS, UNSTRETCHED
from runcast.trace.trace import Trace

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf")
_UNKNOWN = "CHECKPOINT"


def checkpoint_of(trace: Trace) -> ServedCheckpoint:
    """A saved profile keeps the name of the model that it was made from."""
    name = trace.name
    path = Path(os.path.expanduser(name))
    if path.name == "config.json" and path.is_file():
        path = path.parent
    if (path / "config.json").is_file():
        has_weights = any(file.suffix in _WEIGHT_SUFFIXES for file in path.iterdir())
        notes = () if has_weights else (f"The command needs the weights and the tokenizer in {path.absolute()}.",)
        return ServedCheckpoint(str(path), notes=notes)
    if name in CHECKPOINTS:
        return ServedCheckpoint(CHECKPOINTS[name], *UNSTRETCHED.get(name, ()))
    if name not in trace.modules.values() and is_hub_id(name):
        return ServedCheckpoint(name)
    return ServedCheckpoint(
        _UNKNOWN, notes=(f"Put the checkpoint's folder or Hugging Face id in place of {_UNKNOWN}.",)
    )
