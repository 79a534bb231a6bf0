"""A GGUF on this machine."""

import os
from pathlib import Path

from runcast.base.errors import RuncastError
from runcast.sources.gguf.header import Header, read_header
from runcast.sources.gguf.parts import check_all_there, joined, models_among, part_names

_MOST_NAMED = 10


def read_from_disk(path: Path) -> tuple[Path, Header]:
    """The first part's path, and the header of the whole. `path` is any part, or a folder that holds one model."""
    if os.path.isdir(path):
        path = _only_model_in(path)
    elif not os.path.isfile(path):
        raise RuncastError(f"cannot read {path}: there is no such file.")
    names = part_names(str(path))
    check_all_there(names, os.path.isfile)
    return Path(names[0]), joined(names, [_header_of(name) for name in names])


def _only_model_in(folder: Path) -> Path:
    models = models_among(os.listdir(folder))
    if len(models) != 1:
        named = f": {', '.join(models[:_MOST_NAMED])}" if models else ""
        raise RuncastError(f"the folder {folder} holds {len(models)} language models{named}. Give a model's file.")
    return folder / models[0]


def _header_of(name: str) -> Header:
    try:
        with open(name, "rb") as file:

            def read_range(start: int, end: int) -> bytes:
                file.seek(start)
                return file.read(end - start)

            return read_header(name, os.fstat(file.fileno()).st_size, read_range)
    except OSError as error:
        raise RuncastError(f"cannot read {name}: {error.strerror}.") from error
