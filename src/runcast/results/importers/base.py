"""What importers share. Each copies only the fields that it names, so personal details stay behind."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.files.documents import read_json
from runcast.results.benchmark_record import MAX_NAME_CHARACTERS, Record, content_id, parse_record
from runcast.results.privacy import clean, clean_data, clean_name

# A name for messages, and the function that makes the record. One faulty row then costs only itself.
PendingRecord = tuple[str, Callable[[], Record]]


@dataclass(frozen=True, slots=True)
class Importer:
    """The reader of one format. Both functions take the file's parsed JSON (or its text) and its absolute path."""

    recognises: Callable[[Any, Path], bool]
    rows: Callable[[Any, Path], Iterable[PendingRecord]]


class NoResult(RuncastError):
    """The row is well formed, but holds no measurement."""


def section(value: Any, *keys: str) -> dict[str, Any]:
    """The object under these keys; empty if there is none."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def listed(value: Any, what: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise RuncastError(f"{what} must be a list of objects.")
    return value


def text(*candidates: Any) -> str:
    """Gives the first candidate that says something, as text."""
    for candidate in candidates:
        words = clean(str(candidate)[:4000]) if type(candidate) in (str, int, float) else ""
        if words.casefold() not in ("", "-", "n/a", "unknown"):
            return words
    return ""


def identity(*candidates: Any) -> str:
    """Gives the first candidate that says something, as a name that tells one workload from another."""
    return next((clean_name(str(candidate).strip()) for candidate in candidates if text(candidate)), "")


def number(value: Any, what: str) -> float:
    if (parsed := optional_number(value)) is None:
        raise RuncastError(f"{what} must be a number of at least 0, not {repr(value)[:60]}.")
    return parsed


def optional_number(value: Any) -> float | None:
    try:
        parsed = float(value) if type(value) in (str, int, float) else math.nan
    except (ValueError, OverflowError):
        return None
    return parsed if 0 <= parsed < math.inf else None


def count(*candidates: Any) -> int | None:
    """The first that is a whole number of at least 1, even if written as text."""
    numbers = (optional_number(candidate) for candidate in candidates)
    return next((int(value) for value in numbers if value and value.is_integer()), None)


def beside(path: Path) -> dict[str, Any]:
    """A file that describes the one being read. It may be absent, but must not be malformed."""
    return section(read_json(path)) if path.is_file() else {}


def build(*, samples_seconds: Iterable[float] = (), measured_at: str = "", **values: Any) -> Record:
    """Makes a record. Empty values are dropped, so that importers need not test for them."""
    for name in ("model", "device"):
        if len(whole := values[name]) > MAX_NAME_CHARACTERS:  # C++ templates make long names that differ at the end
            values[name] = f"{whole[: MAX_NAME_CHARACTERS - 12]}... {content_id(whole)[:8]}"
    try:
        values["measured_at"] = datetime.fromisoformat(measured_at.replace("/", "-")).isoformat()
    except ValueError:  # other spellings leave the order of day and month open
        unread = measured_at and f'The date "{measured_at[:60]}" is not in ISO form, so it is left out.'
        values["notes"] = [*values.get("notes", ()), unread]
    filled = {name: _filled(value) for name, value in values.items() if value is not None}
    return parse_record({**clean_data(filled), "samples_seconds": list(samples_seconds)})


def _filled(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: kept for key, item in value.items() if (kept := _filled(item)) not in (None, "", {})}
    return [_filled(item) for item in value if item] if isinstance(value, list) else value
