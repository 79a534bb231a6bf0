"""The header of one GGUF. The `gguf` package's own reader makes an object of every token, which takes seconds."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import gguf
from gguf import GGUFValueType

from runcast.base.errors import RuncastError
from runcast.base.units import format_bytes
from runcast.trace.stored_weights import StoredTensor

MAX_HEADER_BYTES = 64 * 2**20
MAX_KEYS = 4096
MAX_TENSORS = 100_000

_VERSIONS = (2, 3)
_MAX_AXES = 4
# Longer values are the tokenizer's, a chat template or a licence.
_LONGEST_KEPT = 1024
# The later parts of a split file have no tokenizer, and their headers are short.
_FIRST_READ_BYTES = 2**17
_READ_BYTES = 2**22
_LENGTH = struct.Struct("<Q")
_NUMBER_CODES: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}

# Gives a file's bytes from a start up to an end, which is not included.
ReadRange = Callable[[int, int], bytes]


@dataclass(frozen=True)
class Header:
    keys: dict[str, Any]  # numbers, short texts and short lists of numbers
    tensors: tuple[StoredTensor, ...]
    file_bytes: int


def read_header(name: str, file_bytes: int, read_range: ReadRange) -> Header:
    """Also checks that the file is long enough for its tensors. `name` is for messages."""
    cursor = _Cursor(name, file_bytes, read_range)
    _check_version(cursor)
    tensor_count, key_count = cursor.numbers("Q", 2)
    for count, limit, what in ((tensor_count, MAX_TENSORS, "tensors"), (key_count, MAX_KEYS, "keys")):
        if count > limit:
            raise RuncastError(f"the header of {name} lists {count:,} {what}, over the limit of {limit:,}.")

    keys = {}
    for _ in range(key_count):
        key, value = cursor.name_text(), _value(cursor)
        if value is not None:
            keys[key] = value
    placed = [_tensor(cursor) for _ in range(tensor_count)]

    alignment = keys.get(gguf.Keys.General.ALIGNMENT, gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise cursor.damaged("its alignment is not a power of two")
    data_start = cursor.position + -cursor.position % alignment
    needed_bytes = max((data_start + offset + tensor.size_bytes for tensor, offset in placed), default=0)
    if needed_bytes > file_bytes:
        raise RuncastError(
            f"{name} is truncated: its tensors need {needed_bytes:,} bytes, and the file has {file_bytes:,}. "
            "Download it again."
        )
    return Header(keys, tuple(tensor for tensor, _ in placed), file_bytes)


class _Cursor:
    """A position in a file, of which only as much is fetched as has been asked for."""

    def __init__(self, name: str, file_bytes: int, read_range: ReadRange) -> None:
        self.name = name
        self.file_bytes = file_bytes
        self.position = 0
        self._read_range = read_range
        self._fetched = bytearray()

    def damaged(self, cause: str) -> RuncastError:
        return RuncastError(f"the header of {self.name} is damaged: {cause}.")

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        start = self.skip(count * struct.calcsize(f"<{code}"))
        return struct.unpack_from(f"<{count}{code}", self._fetched, start)

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def text(self) -> str | None:
        """None if it is too long to be of use."""
        length = self.number("Q")
        start = self.skip(length)
        return self._fetched[start : self.position].decode(errors="replace") if length <= _LONGEST_KEPT else None

    def name_text(self) -> str:
        name = self.text()
        if not name or not name.isprintable():
            raise self.damaged(f"what ends at byte {self.position:,} should be a name")
        return name

    def skip(self, size_bytes: int) -> int:
        """Gives the position before."""
        start = self.position
        self.position += size_bytes
        self._fetch_to(self.position)
        return start

    def skip_texts(self, count: int) -> None:
        """Nearly all of a header is tokens and merges, so this loop does nothing but hop from length to length."""
        length_at, length_bytes, fetched = _LENGTH.unpack_from, _LENGTH.size, self._fetched
        position = self.position
        self._fetch_to(position + count * length_bytes)
        last_length_at = len(fetched) - length_bytes
        for _ in range(count):
            if position > last_length_at:
                self._fetch_to(position + length_bytes)
                last_length_at = len(fetched) - length_bytes
            position += length_bytes + length_at(fetched, position)[0]
        self.skip(position - self.position)

    def _fetch_to(self, end: int) -> None:
        start = len(self._fetched)
        if end <= start:
            return
        if end > MAX_HEADER_BYTES:
            raise RuncastError(
                f"the header of {self.name} is damaged, or larger than the limit of {format_bytes(MAX_HEADER_BYTES)}."
            )
        if end <= self.file_bytes:
            ahead = start + (_READ_BYTES if start else _FIRST_READ_BYTES)
            self._fetched += self._read_range(start, min(max(end, ahead), self.file_bytes, MAX_HEADER_BYTES))
        if end > len(self._fetched):
            raise RuncastError(
                f"{self.name} is truncated: it ends inside its header, after {self.file_bytes:,} bytes. "
                "Download it again."
            )


def _check_version(cursor: _Cursor) -> None:
    name = cursor.name
    if not cursor.file_bytes:
        raise RuncastError(f"{name} is empty. Download it again.")
    if cursor.file_bytes < 4 or cursor.number("I") != gguf.GGUF_MAGIC:
        raise RuncastError(
            f'{name} is not a GGUF: it does not start with "GGUF". A failed download, a Git LFS pointer or a file '
            "in the older GGML format looks like this."
        )
    version = cursor.number("I")
    if version in _VERSIONS:
        return
    if version == 1:
        raise RuncastError(f"{name} is in version 1 of GGUF, which llama.cpp no longer reads. Get a newer file.")
    if version >> 24 in _VERSIONS and not version & 0xFFFFFF:
        raise RuncastError(f"{name} is a big-endian GGUF. Give the little-endian file of the same model.")
    raise RuncastError(f"{name} is in version {version} of GGUF, and runcast reads versions 2 and 3.")


def _value(cursor: _Cursor) -> Any:
    """None for a value that is passed over."""
    kind = cursor.number("I")
    if kind == GGUFValueType.STRING:
        return cursor.text()
    if kind != GGUFValueType.ARRAY:
        return cursor.number(_number_code(cursor, kind))
    kind, count = cursor.number("I"), cursor.number("Q")
    if kind == GGUFValueType.STRING:
        cursor.skip_texts(count)
        return None
    code = _number_code(cursor, kind)
    if count <= _LONGEST_KEPT:
        return list(cursor.numbers(code, count))
    cursor.skip(count * struct.calcsize(f"<{code}"))
    return None


def _number_code(cursor: _Cursor, kind: int) -> str:
    if kind not in _NUMBER_CODES:
        raise cursor.damaged(f"a value before byte {cursor.position:,} has the type {kind}, which llama.cpp refuses")
    return _NUMBER_CODES[kind]


def _tensor(cursor: _Cursor) -> tuple[StoredTensor, int]:
    """A tensor, and where it starts in the file's data."""
    name, axes = cursor.name_text(), cursor.number("I")
    if axes > _MAX_AXES:
        raise cursor.damaged(f"{name} has {axes:,} axes")
    shape = cursor.numbers("Q", axes)[::-1] or (1,)
    kind, offset = cursor.number("I"), cursor.number("Q")
    if kind not in gguf.GGML_QUANT_SIZES:
        raise RuncastError(
            f"{cursor.name} stores {name} in ggml's type {kind}, which the gguf package does not know. "
            "A newer release of it may, unless the type is a fork's own or has been withdrawn."
        )
    block_elements, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    stored_as = gguf.GGMLQuantizationType(kind).name.lower()
    if shape[-1] % block_elements:
        raise cursor.damaged(f"the rows of {name} are not whole blocks of {stored_as}")
    return StoredTensor(name, shape, stored_as, prod(shape) // block_elements * block_bytes), offset
