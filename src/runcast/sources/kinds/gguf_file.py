"""A GGUF, on this machine or on the Hugging Face Hub. Only its header is read."""

import os
from pathlib import Path

from runcast.sources.gguf.hub_names import parse_hub_name
from runcast.sources.gguf.source import GgufSource
from runcast.sources.inputs import ModelInputs
from runcast.sources.workloads.configs import INDEX

_MAGIC = b"GGUF"


def recognise(model: object, inputs: ModelInputs) -> GgufSource | None:
    if not isinstance(model, str | os.PathLike):
        return None
    name = os.fspath(model).strip()
    path = Path(os.path.expanduser(name))
    hub_name = parse_hub_name(name) if isinstance(model, str) and not os.path.exists(path) else None
    # A mistyped path under a folder that is here is not sent to the hub.
    if hub_name and not (hub_name.file and os.path.isdir(path.parts[0])):
        from runcast.sources.gguf.on_hub import read_from_hub

        return GgufSource(*read_from_hub(hub_name), inputs, is_on_hub=True)
    if not name or not _is_on_disk(path):
        return None
    from runcast.sources.gguf.on_disk import read_from_disk

    first_part, header = read_from_disk(path)
    return GgufSource(str(first_part), header, inputs, is_on_hub=False)


def _is_on_disk(path: Path) -> bool:
    """By the suffix or, as Ollama's files have none, by the first bytes. A folder with a config stands for that."""
    try:
        if path.is_dir():
            has_config = (path / "config.json").exists() or (path / INDEX).exists()
            return not has_config and any(path.glob("*.gguf"))
        if path.suffix.lower() == ".gguf":
            return True
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except (OSError, ValueError):  # whichever source takes it next says what is wrong
        return False
