"""Text, JSON and TOML files as people save them, within stated limits."""

import gzip
import io
import json
import math
import zlib
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import IO, Any, TypeVar

from runcast.base.errors import RuncastError
from runcast.base.files.writing import StrPath, is_gzip_name
from runcast.base.units import format_bytes

T = TypeVar("T")

MAX_BYTES = 256 * 2**20
MAX_DEPTH = 64

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_SAMPLE_BYTES = 2**20
GZIP_START = b"\x1f\x8b"


def open_bytes(path: StrPath) -> IO[bytes]:
    """Open a user's file, unpacking it if its name ends in .gz. Browsers unpack such files and keep the name."""
    try:
        if is_gzip_name(path):
            with open(path, "rb") as file:
                if file.read(len(GZIP_START)) == GZIP_START:
                    return gzip.open(path)  # type: ignore[return-value]
        return open(path, "rb")
    except OSError as error:
        raise RuncastError(f"cannot read {path}: {error.strerror}.") from error


def _encoding(data: bytes, path: StrPath) -> str:
    from charset_normalizer import from_bytes

    # A table of symbols and digits is text, however unlike a language it looks. With a sample of one character and no
    # threshold, the library judges by validity alone, and so never takes valid UTF-8 for something else.
    match = from_bytes(
        data, cp_isolation=_ENCODINGS, steps=1, chunk_size=1, threshold=math.inf, preemptive_behaviour=False
    ).best()
    if match is None:
        raise RuncastError(f"{path} is not text. Save it as UTF-8.")
    return match.encoding


def read_lines(path: StrPath, max_characters: int) -> Iterator[str]:
    """Streams a file of any length, with plain newlines."""
    try:
        with open_bytes(path) as raw:
            buffered = io.BufferedReader(raw, _SAMPLE_BYTES)  # type: ignore[type-var]
            start = buffered.peek()
            # An even number of bytes that ends at a line's end cuts no character in two.
            whole_lines = start[: (start.rfind(b"\n") + 1) // 2 * 2] if len(start) == _SAMPLE_BYTES else start
            text = io.TextIOWrapper(buffered, _encoding(whole_lines, path))
            for number, line in enumerate(iter(lambda: text.readline(max_characters + 1), ""), 1):
                if len(line) > max_characters:
                    raise RuncastError(f"{path}, line {number}: over the limit of {max_characters:,} characters.")
                yield line.strip("\x1a\ufeff")
    except UnicodeError as error:
        raise RuncastError(f"{path} is not text in one encoding. Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise RuncastError(f"cannot read {path}: {error}.") from error


def read_text(path: StrPath, *, max_bytes: int = MAX_BYTES) -> str:
    """The file's text with plain newlines."""
    try:
        with open_bytes(path) as file:  # one read of `max_bytes` would allocate that much for any file
            chunks = iter(lambda: file.read(io.DEFAULT_BUFFER_SIZE), b"")
            data = b"".join(islice(chunks, max_bytes // io.DEFAULT_BUFFER_SIZE + 1))
    except (OSError, EOFError, zlib.error) as error:
        raise RuncastError(f"cannot read {path}: {error}.") from error
    if len(data) > max_bytes:
        raise RuncastError(f"{path} is larger than the limit of {format_bytes(max_bytes)}.")
    return io.TextIOWrapper(io.BytesIO(data), _encoding(data, path)).read().strip("\x1a\ufeff")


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
        if not level:
            return
    raise _too_deep(source, max_depth)


def parse_json(text: str | bytes, source: object, *, max_depth: int = MAX_DEPTH) -> Any:
    """Parses JSON within a limit of depth. `source` names the text in errors."""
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
    import tomllib  # a script's process may be Python 3.10, which has none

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


def validated(kind: type[T], value: Any, problem: str = "") -> T:
    """Checks `value` against `kind` with pydantic. An error is `problem`, then the first fault and its place."""
    from pydantic import ValidationError

    try:
        return _adapter(kind).validate_python(value)  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]
        parts = (problem, ".".join(map(str, first["loc"]))[:200], first["msg"].removeprefix("Value error, "))
        raise RuncastError(": ".join(filter(None, parts)) + ".") from None


@cache
def _adapter(kind: type) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)
