"""TFRecord's framing: each payload has its length before it, and a checksum of both."""

import struct
import zlib
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from google_crc32c import value as crc32c

from runcast.base.errors import RuncastError
from runcast.base.files.documents import open_bytes
from runcast.base.units import format_bytes

MAX_RECORD_BYTES = 64 * 2**20

_HEADER_BYTES = 12


def _checksum(data: bytes) -> bytes:
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def framed(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return length + _checksum(length) + payload + _checksum(payload)


def read_payloads(path: Path) -> Iterator[tuple[str, bytes]]:
    """Each payload, after the words that name its record. Records count from 1."""
    with open_bytes(path) as file:
        for number in count(1):
            origin = f"{path}, record {number}"
            try:
                if not (header := file.read(_HEADER_BYTES)):
                    return
                if len(header) < _HEADER_BYTES:
                    raise RuncastError(f"{origin}: the file is truncated inside the record's header.")
                if _checksum(header[:8]) != header[8:]:
                    cause = "is damaged" if number > 1 else "is damaged, is compressed (name it .gz) or is no TFRecord"
                    raise RuncastError(f"{origin}: bad checksum of the record's length. The file {cause}.")
                (length,) = struct.unpack("<Q", header[:8])
                if length > MAX_RECORD_BYTES:
                    raise RuncastError(f"{origin}: larger than the limit of {format_bytes(MAX_RECORD_BYTES)}.")
                payload, checksum = file.read(length), file.read(4)
            except (OSError, EOFError, zlib.error) as error:
                raise RuncastError(f"{origin}: cannot read it: {error}.") from error
            if len(checksum) < 4:
                raise RuncastError(f"{origin}: the file is truncated inside this record of {length} bytes.")
            if _checksum(payload) != checksum:
                raise RuncastError(f"{origin}: bad checksum of the record's data. The file is damaged.")
            yield origin, payload
