"""Text, JSON and TOML files as people save them, within stated limits."""

import codecs
import gzip
import io
import json
import tomllib
import zlib
from pathlib import Path
from typing import IO, Any

from runcast.errors import RuncastError
from runcast.files.writing import StrPath
from runcast.units import format_bytes

MAX_BYTES = 256 * 2**20
MAX_DEPTH = 64

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def open_bytes(path: StrPath) -> IO[bytes]:
    """Open a user's file, unpacking it if its name ends in .gz."""
    try:
        return gzip.open(path) if Path(path).suffix.lower() == ".gz" else open(path, "rb")  # type: ignore[return-value]
    except OSError as error:
        raise RuncastError(f"cannot read {path}: {error.strerror}.") from error


def encoding_of(start: bytes | bytearray) -> str:
    """The encoding that a file's first bytes point to. Text that is not UTF-8 is taken as Windows' default."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return encoding
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"


def read_text(path: StrPath, *, max_bytes: int = MAX_BYTES) -> str:
    """The file's text with plain newlines."""
    try:
        data = bytearray()
        with open_bytes(path) as file:  # one read of `max_bytes` would allocate that much for any file
            while len(data) <= max_bytes and (chunk := file.read(io.DEFAULT_BUFFER_SIZE)):
                data += chunk
        if len(data) > max_bytes:
            raise RuncastError(f"{path} is larger than the limit of {format_bytes(max_bytes)}.")
        text = data.decode(encoding_of(data))
    except (OSError, EOFError, zlib.error) as error:
        raise RuncastError(f"cannot read {path}: {error}.") from error
    except UnicodeDecodeError as error:
        raise RuncastError(f"{path} is not text (byte {error.start}). Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _too_deep(source: object, max_depth: int) -> RuncastError:
    return RuncastError(f"{source} is nested deeper than the limit of {max_depth} levels.")


def _check_depth(value: Any, source: object, max_depth: int) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(max_depth):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is list or type(child) is dict
        ]
    if level:
        raise _too_deep(source, max_depth)


def parse_json(text: str | bytes, source: object, *, max_depth: int = MAX_DEPTH) -> Any:
    """`source` names the text in errors."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise _too_deep(source, max_depth) from None
    except ValueError as error:
        raise RuncastError(f"{source} is not valid JSON: {error}.") from error
    _check_depth(value, source, max_depth)
    return value


def read_json(path: StrPath, *, max_bytes: int = MAX_BYTES) -> Any:
    return parse_json(read_text(path, max_bytes=max_bytes), path)


def read_toml(path: StrPath, *, max_bytes: int = 4 * 2**20) -> dict[str, Any]:
    try:
        value = tomllib.loads(read_text(path, max_bytes=max_bytes))
    except RecursionError:
        raise _too_deep(path, MAX_DEPTH) from None
    except tomllib.TOMLDecodeError as error:
        raise RuncastError(f"{path} is not valid TOML: {error}.") from error
    _check_depth(value, path, MAX_DEPTH)
    return value


def check_format(document: Any, source: object, *, name: str, version: int) -> None:
    """Every stored format says what it is and which version, under the keys `format` and `version`."""
    if not isinstance(document, dict) or document.get("format") != name:
        raise RuncastError(f'{source} is not a {name} file: it lacks "format": "{name}".')
    found = document.get("version")
    if type(found) is not int or found < 1:
        raise RuncastError(f'{source} has no valid "version".')
    if found > version:
        raise RuncastError(f"{source} has format version {found}; this runcast reads up to {version}. Upgrade runcast.")
