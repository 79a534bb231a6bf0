"""Writes that either finish or leave the old file alone."""

import gzip
import io
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from runcast.base.errors import RuncastError

StrPath = str | os.PathLike[str]

# Outputs that were absent when checked. Another command may take the name while this one works.
_promised_new: set[Path] = set()


def check_output(path: StrPath, *, overwrite: bool) -> Path:
    """Refuse an output before the work that would fill it. Without `overwrite`, its write replaces nothing either."""
    checked = _writable(path, overwrite)
    (_promised_new.discard if overwrite else _promised_new.add)(checked.resolve())
    return checked


def _writable(path: StrPath, overwrite: bool) -> Path:
    path = Path(path)
    if path.is_dir():
        raise RuncastError(f"{path} is a folder. Give a file name.")
    if path.exists() and not overwrite:
        raise RuncastError(f"{path} already exists. Choose another name, or pass --overwrite.")
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise RuncastError(f"cannot write {path}: {nearest} is not a writable folder.")
    return path


@contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Yields a scratch path that replaces `path` if the block ends without an exception."""
    if Path(path).exists() and not Path(path).is_file() and not Path(path).is_dir():
        yield Path(path)  # a pipe or a device such as /dev/stdout must be written to, never replaced
        return
    target = _writable(path, overwrite=True).resolve()
    scratch = target.with_name(f".{secrets.token_hex(4)}.{target.name}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if target in _promised_new:
            _promised_new.discard(target)
            target.touch(exist_ok=False)  # of several writers, only one can
        elif target.exists():
            scratch.chmod(target.stat().st_mode)
        scratch.replace(target)
    except OSError as error:
        if isinstance(error, FileExistsError) and scratch.exists():
            kept = scratch.replace(target.with_name(scratch.name.lstrip(".")))
            raise RuncastError(f"another program wrote {path} meanwhile, so this output is in {kept}.") from None
        raise RuncastError(f"cannot write {path}: {error.strerror or error}.") from error
    finally:
        scratch.unlink(missing_ok=True)


def is_gzip_name(path: StrPath) -> bool:
    return Path(path).suffix.lower() == ".gz"


@contextmanager
def atomic_text(path: StrPath) -> Iterator[TextIO]:
    """Writes a text file whole or not at all. It is compressed if the name ends in .gz."""
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        # Without the scratch file's name and the time, equal text gives equal bytes.
        packed = gzip.GzipFile(filename="", mode="wb", fileobj=file, mtime=0) if is_gzip_name(path) else file
        with io.TextIOWrapper(packed, encoding="utf-8", newline="") as text:
            yield text


def write_text(path: StrPath, text: str) -> None:
    with atomic_text(path) as file:
        file.write(text)
