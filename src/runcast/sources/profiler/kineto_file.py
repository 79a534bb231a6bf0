"""Kineto's JSON file, decoded a piece at a time so that its size does not set the memory needed."""

import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from runcast.base.errors import RuncastError
from runcast.base.files.documents import GZIP_START
from runcast.base.units import format_bytes
from runcast.sources.profiler.mending import mended

MAX_TRACE_BYTES = 4 * 2**30  # unpacked
MAX_PIECE_CHARACTERS = 32 * 2**20  # of one event, or of all that comes before the first
PIECE_CHARACTERS = 2**20
# Real traces unpack to at most 30 times their size.
MAX_UNPACKING_RATIO = 200

HOW_TO_RECORD = "Take one with torch.profiler.profile(), and save it with its export_chrome_trace()."

_EVENTS_START = re.compile(r'"traceEvents"\s*:\s*\[')
# A quote inside a string is escaped, so this never matches within a name.
_BETWEEN_EVENTS = re.compile(r'\}\s*,\s*(?=\{\s*"(?:ph|args|cat|name|ts|pid)")')
_NOTHING = Raw(b"")
_PADDING = " \t\r\n\0\x1a"
_SAMPLE_CHARACTERS = 16 * 2**20


class EventArgs(Struct, gc=False):
    """The arguments that are read. Inputs stay undecoded, as most of them repeat."""

    correlation: int | None = None
    external_id: int | None = field(default=None, name="External id")
    old_external_id: int | None = field(default=None, name="external id")
    sequence: int | None = field(default=None, name="Sequence number")
    forward_thread: int | None = field(default=None, name="Fwd thread id")
    dims: Raw = field(default=_NOTHING, name="Input Dims")
    old_dims: Raw = field(default=_NOTHING, name="Input dims")
    types: Raw = field(default=_NOTHING, name="Input type")
    strides: Raw = field(default=_NOTHING, name="Input Strides")
    values: Raw = field(default=_NOTHING, name="Concrete Inputs")
    call_stack: Any = field(default=None, name="Call stack")
    device: Any = None
    stream: Any = None
    bytes: Any = None
    collective: Any = field(default=None, name="Collective name")
    dtype: Any = None
    input_elements: Any = field(default=None, name="In msg nelems")
    output_elements: Any = field(default=None, name="Out msg nelems")
    group_size: Any = field(default=None, name="Group size")
    group: Any = field(default=None, name="Process Group Name")
    group_ranks: Any = field(default=None, name="Process Group Ranks")
    device_type: int | None = field(default=None, name="Device Type")
    device_id: int | None = field(default=None, name="Device Id")
    allocated: int | None = field(default=None, name="Total Allocated")
    reserved: int | None = field(default=None, name="Total Reserved")


class KinetoEvent(Struct, gc=False):
    """Its times are in microseconds."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None
    dur: float | None = None
    args: EventArgs | None = None


class DeviceProperties(Struct, rename="camel"):
    id: int = 0
    name: str = ""
    total_global_mem: int = 0
    num_sms: int = 0
    compute_major: int = 0
    compute_minor: int = 0
    warp_size: int = 0


class DistributedInfo(Struct):
    rank: int | None = None
    world_size: int | None = None


class KinetoPiece(Struct, rename="camel"):
    """Some of the events, and whichever other keys stand beside them."""

    trace_events: list[KinetoEvent]
    device_properties: list[DeviceProperties] | None = None
    distributed_info: DistributedInfo | None = None


_DECODER = msgspec.json.Decoder(KinetoPiece, strict=False)


class NoTraceError(RuncastError):
    """The file is something else than a trace, and not a damaged one."""


def read_pieces(path: Path) -> Iterator[KinetoPiece]:
    """Cuts the text between two events, and closes each part so that it is a document of its own."""
    text = ""
    for more in _read_text(path):
        if not text and not more.lstrip().startswith("{") and not more.isspace():
            raise _no_trace(path, "it is not a JSON object")
        text += more
        events = _EVENTS_START.search(text)
        cut = events and _BETWEEN_EVENTS.search(text, max(events.end(), len(text) - PIECE_CHARACTERS // 16))
        if cut:
            try:
                yield _decode(text[: cut.start()] + "}]}", path)
                text = '{"traceEvents":[' + text[cut.end() :]
            except msgspec.DecodeError as error:
                # The cut may have been inside an event's arguments. If it was not, the next ones fail too.
                if len(text) > 4 * PIECE_CHARACTERS:
                    raise _damaged(path, error) from None
        if len(text) > MAX_PIECE_CHARACTERS:
            limit = format_bytes(MAX_PIECE_CHARACTERS)
            if events is None:
                raise _no_trace(path, f'it has no "traceEvents" within the limit of {limit} from its start')
            raise RuncastError(f"{path} has an event that is larger than the limit of {limit}.")
    if not _EVENTS_START.search(text):
        if '"schemaVersion"' in text and text.count("{") > text.count("}"):
            raise _truncated(path)
        raise _no_trace(path, 'it has no "traceEvents"' if text.strip() else "it is empty")
    try:
        yield _decode(text.rstrip(_PADDING), path)
    except msgspec.DecodeError as error:
        raise (_truncated(path) if "truncated" in str(error) else _damaged(path, error)) from None


def _decode(text: str, path: Path) -> KinetoPiece:
    try:
        try:
            return _DECODER.decode(text)
        except msgspec.DecodeError:
            return _DECODER.decode(mended(text))
    except msgspec.ValidationError as error:
        cause = re.sub(r"\[\d+\]", "[]", str(error))
        raise RuncastError(f"{path} is not a trace as torch.profiler writes them: {cause}.") from None
    except RecursionError:
        raise RuncastError(f"{path} is nested deeper than any trace.") from None


def _read_text(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            stored_bytes = os.fstat(file.fileno()).st_size
            if stored_bytes > MAX_TRACE_BYTES:
                raise _too_large(path)
            is_packed = file.peek().startswith(GZIP_START)
            raw = gzip.GzipFile(fileobj=file) if is_packed else file
            text = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), errors="replace", newline="")
            for number, more in enumerate(iter(lambda: text.read(PIECE_CHARACTERS), ""), 1):
                length = number * PIECE_CHARACTERS
                if length > MAX_TRACE_BYTES + PIECE_CHARACTERS:
                    raise _too_large(path)
                if is_packed and stored_bytes and length > _SAMPLE_CHARACTERS:
                    _check_unpacking(path, length / file.tell(), stored_bytes)
                if not is_packed and stored_bytes and number == 2 and not _is_closed(path):
                    raise _truncated(path)
                yield more
    except EOFError:
        raise _truncated(path) from None
    except (OSError, zlib.error) as error:
        raise RuncastError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _check_unpacking(path: Path, ratio: float, stored_bytes: int) -> None:
    """Judges a gzipped file by its start, so that refusing it does not take as long as reading it."""
    if ratio > MAX_UNPACKING_RATIO:
        raise RuncastError(
            f"{path} unpacks to more than the limit of {MAX_UNPACKING_RATIO} times its size, as no real trace does."
        )
    if ratio * stored_bytes > 1.5 * MAX_TRACE_BYTES:
        raise _too_large(path)


def _is_closed(path: Path) -> bool:
    """Looks at the end of a large file, to spare reading all of one that was cut short."""
    with path.open("rb") as file:
        file.seek(-4096, os.SEEK_END)
        return file.read().rstrip(_PADDING.encode())[-1:] in (b"}", b"")


def _no_trace(path: Path, reason: str) -> RuncastError:
    return NoTraceError(f"{path} is not a torch.profiler trace: {reason}. {HOW_TO_RECORD}")


def _truncated(path: Path) -> RuncastError:
    return RuncastError(
        f"{path} is truncated: it ends in the middle of the trace. "
        "The job may have stopped while it was writing, or the copy is incomplete."
    )


def _damaged(path: Path, error: Exception) -> RuncastError:
    cause = re.sub(r" \(byte \d+\)", "", str(error))
    return RuncastError(f"{path} is damaged: {cause}.")


def _too_large(path: Path) -> RuncastError:
    return RuncastError(
        f"{path} is larger than the limit of {format_bytes(MAX_TRACE_BYTES)}, unpacked. "
        "Record fewer steps, or leave out with_stack."
    )
