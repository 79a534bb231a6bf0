"""Our own files of results: JSON that imports again, and CSV for spreadsheets."""

import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

from runcast.base.errors import RuncastError
from runcast.base.files.documents import check_format
from runcast.base.files.tables import write_table
from runcast.results.benchmark_record import Record, content

FORMAT = "runcast-results"
VERSION = 1
# With one result to a line between these two, a file of any size can be read back line by line.
FIRST_LINE = f'{{"format": "{FORMAT}", "version": {VERSION}, "results": ['
LAST_LINE = "]}"

_COLUMNS = (
    *("id", "source", "measured_at", "model", "mode", "batch", "dtype", "device", "status", "error"),
    *("median_seconds", "min_seconds", "mean_seconds", "p90_seconds", "samples_per_second", "timed"),
)
_NESTED_COLUMNS = ("options", "choices", "versions", "reported")


def shareable(record: Record) -> dict[str, Any]:
    """Exactly what an export or a push holds of a record."""
    return {"id": record.id, **content(record)}


def envelope(results: Iterable[Record]) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "results": [shareable(record) for record in results]}


def unwrap(document: Any, source: object) -> list[Any]:
    check_format(document, source, name=FORMAT, version=VERSION)
    if not isinstance(document.get("results"), list):
        raise RuncastError(f'{source} has no list of "results".')
    return list(document["results"])


def write_json(file: IO[str], results: Iterable[Record]) -> int:
    count = 0
    file.write(FIRST_LINE)
    for count, record in enumerate(results, 1):
        file.write((",\n" if count > 1 else "\n") + json.dumps(shareable(record)))
    file.write(f"\n{LAST_LINE}\n")
    return count


def write_csv(file: IO[str], results: Iterable[Record]) -> int:
    count = 0

    def rows() -> Iterator[list[object]]:
        nonlocal count
        for record in results:
            count += 1
            nested = [json.dumps(getattr(record, name), ensure_ascii=False) for name in _NESTED_COLUMNS]
            yield [*(getattr(record, name) for name in _COLUMNS), record.host.get("hardware_id"), *nested]

    write_table(file, (*_COLUMNS, "hardware_id", *_NESTED_COLUMNS), rows())
    return count
