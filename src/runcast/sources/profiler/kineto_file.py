"""Kineto's JSON file, decoded a piece at a time so that its size does not set the memory needed."""

import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from runcast.base.errors import RuncastError
from runcast.base.files.documents import open_bytes
from runcast.base.units import format_bytes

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
    grid: Any = None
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
    is_first = True
    for more in _read_text(path):
        if is_first and not text and not more.lstrip().startswith("{") and not more.isspace():
            raise _no_trace(path, "it is not a JSON object")
        text += more
        events = _EVENTS_START.search(text)
        cut = events and _BETWEEN_EVENTS.search(text, max(events.end(), len(text) - PIECE_CHARACTERS // 16))
        if cut:
            try:
                yield _decode(text[: cut.start()] + "}]}", path)
                text = '{"traceEvents":[' + text[cut.end() :]
                is_first = False
            except msgspec.DecodeError as error:
                # The cut may have been inside an event's arguments. If it was not, the next one fails too.
                if len(text) > 4 * PIECE_CHARACTERS:
                    raise _damaged(path, error) from None
        if len(text) > MAX_PIECE_CHARACTERS:
            limit = format_bytes(MAX_PIECE_CHARACTERS)
            if events is None:
                raise _no_trace(path, f'its first {limit} have no "traceEvents"')
            raise RuncastError(f"{path} has an event that is larger than the limit of {limit}.")
    if not _EVENTS_START.search(text):
        if '"schemaVersion"' in text and not text.rstrip().endswith("}"):
            raise _truncated(path)
        raise _no_trace(path, 'it has no "traceEvents"' if text.strip() else "it is empty")
    try:
        yield _decode(text, path)
    except msgspec.DecodeError as error:
        raise (_truncated(path) if "truncated" in str(error) else _damaged(path, error)) from None


def _decode(text: str, path: Path) -> KinetoPiece:
    try:
        return _DECODER.decode(text)
    except msgspec.ValidationError as error:
        raise RuncastError(f"{path} has an event that torch.profiler does not write: {error}.") from None
    except RecursionError:
        raise RuncastError(f"{path} is nested deeper than any trace.") from None


def _read_text(path: Path) -> Iterator[str]:
    try:
        stored_bytes = path.stat().st_size
        if stored_bytes > MAX_TRACE_BYTES:
            raise _too_large(path)
        with open_bytes(path) as raw:
            buffered = io.BufferedReader(raw)  # type: ignore[type-var]
            text = io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)), errors="replace", newline="")
            length = 0
            while more := text.read(PIECE_CHARACTERS):
                length += len(more)
                if length > MAX_TRACE_BYTES:
                    raise _too_large(path)
                yield more
    except EOFError:
        raise _truncated(path) from None
    except (OSError, zlib.error) as error:
        raise RuncastError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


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
