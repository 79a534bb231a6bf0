"""runcast's own results: an export, or what a command printed with --json."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.files.documents import MAX_BYTES, open_bytes, parse_json
from runcast.results import export
from runcast.results.benchmark_record import Record, parse_record
from runcast.results.importers.base import Importer, PendingRecord, section


def _results(document: Any) -> list[Any]:
    return document if isinstance(document, list) else [document]


def _recognises(document: Any, path: Path) -> bool:
    first = section(next(iter(_results(document)), None))
    return first.get("format") == export.FORMAT or {"source", "status", "samples_seconds"} <= first.keys()


def _rows(document: Any, path: Path) -> Iterator[PendingRecord]:
    results = export.unwrap(document, "it") if "format" in section(document) else _results(document)
    for index, values in enumerate(results, 1):
        yield f"result {index}", partial(parse_record, values)


def is_untouched_export(path: Path) -> bool:
    with open_bytes(path) as file:
        return file.readline(len(export.FIRST_LINE) + 2).rstrip() == export.FIRST_LINE.encode()


def streamed_rows(path: Path) -> Iterator[PendingRecord]:
    """Reads an export that is too large to hold at once, record by record."""

    def record(line: bytes) -> Record:
        return parse_record(parse_json(line.rstrip(b", \r\n"), "the line"))

    with open_bytes(path) as file:
        file.readline()
        for number, line in enumerate(iter(lambda: file.readline(MAX_BYTES), b""), 2):
            if line.strip() == export.LAST_LINE.encode():
                return
            yield f"line {number}", partial(record, line)
    raise RuncastError(f"the file is cut short: it does not end in {json.dumps(export.LAST_LINE)}.")


EXPORTS = Importer(_recognises, _rows)
