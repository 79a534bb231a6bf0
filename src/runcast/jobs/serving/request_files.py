"""Files of requests: CSV or JSON Lines with lengths and perhaps arrival times, such as Azure's and Mooncake's."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from runcast.base.errors import RuncastError
from runcast.base.files.documents import parse_json, read_lines
from runcast.base.files.tables import MAX_TITLE_LINES, column_name, parse_number, read_table
from runcast.base.files.writing import StrPath
from runcast.jobs.serving.arrival_times import arrival_of, days_of, time_column

MAX_REQUESTS = 1_000_000
MAX_TOKENS = 2**27
BLOCK_TOKENS = 512  # that each of a request's hash_ids stands for

_MAX_LINE_CHARACTERS = 2**24
_NAMES = {
    "input_tokens": "contexttokens context_tokens input_length input_len prompt_tokens prompt_len seq "
    "num_prefill_tokens request_tokens",
    "output_tokens": "generatedtokens generated_tokens output_length output_len completion_tokens new_tokens "
    "num_decode_tokens response_tokens",
}
_ALIASES = {other: name for name, others in _NAMES.items() for other in others.split()}
_SMALL_NUMBER = re.compile(r"\d{1,9}(\.\d*)?")
_LENGTHS = ("input_tokens", "output_tokens")


class Listed(NamedTuple):
    prompt: int
    output: int
    arrival: float | None = None  # seconds after the first
    blocks: tuple[int | str, ...] = ()


def read_requests(
    source: StrPath | Iterable[Mapping[str, Any]], first: int | None = None, *, timed: bool = True
) -> list[Listed]:
    """In the order of their arrival. `source` may also be the rows themselves.

    Unless they are `timed`, only their order matters, and a time that cannot be told is passed over.
    """
    is_file = isinstance(source, str) or hasattr(source, "__fspath__")
    name = source if is_file else "requests"
    rows = _file_rows(source) if is_file else _objects(enumerate(source, 1), "requests, item")  # type: ignore[arg-type]
    found, dates = [], []
    for where, cells, separator in islice(rows, first or MAX_REQUESTS + 1):
        try:
            request, date = _listed(cells, separator, timed)
            found.append(request)
            dates.append(date)
        except RuncastError as error:
            raise RuncastError(f"{where}: {error}") from None
        if (found[-1].arrival is None) != (found[0].arrival is None):
            raise RuncastError(f"{where}: some requests have an arrival time and others have none.")
    if not found:
        raise RuncastError(f"{name} holds no requests.")
    if len(found) > MAX_REQUESTS:
        raise RuncastError(
            f"{name} is over the limit of {MAX_REQUESTS:,} requests. Set num_requests to take its first."
        )
    if found[0].arrival is None:
        return found
    days = days_of(set(dates), name)
    found = [each._replace(arrival=(each.arrival or 0.0) + days[date]) for each, date in zip(found, dates, strict=True)]
    found.sort(key=lambda each: each.arrival or 0.0)
    return [each._replace(arrival=(each.arrival or 0.0) - (found[0].arrival or 0.0)) for each in found]


def _file_rows(path: StrPath) -> Iterator[tuple[str, Mapping[str, Any], str]]:
    start = [line.lstrip() for line in islice(read_lines(path, _MAX_LINE_CHARACTERS), MAX_TITLE_LINES)]
    if not any(line.startswith("{") for line in start):
        for row in read_table(path, _LENGTHS, aliases=_ALIASES):
            yield f"{path}, line {row.line}", row.cells, row.separator
        return
    lines = enumerate(read_lines(path, _MAX_LINE_CHARACTERS), 1)
    filled = ((number, line) for number, line in lines if line.strip() and not line.lstrip().startswith("#"))
    yield from _objects(((n, parse_json(line, f"{path}, line {n}")) for n, line in filled), f"{path}, line")


def _objects(items: Iterable[tuple[int, Any]], where: str) -> Iterator[tuple[str, Mapping[str, Any], str]]:
    in_milliseconds = None
    for number, item in items:
        if not isinstance(item, Mapping):
            raise RuncastError(f"{where} {number}: a request must be an object with {' and '.join(_LENGTHS)}.")
        cells = {_ALIASES.get(name := column_name(str(key)), name): value for key, value in item.items()}
        if in_milliseconds is None:  # Mooncake's names and unit, unless the first is a date or a Unix time
            in_milliseconds = "input_length" in item and bool(_SMALL_NUMBER.fullmatch(str(cells.get("timestamp"))))
        if in_milliseconds and "timestamp" in cells:
            cells["arrival_ms"] = cells.pop("timestamp")
        yield f"{where} {number}", cells, ","


def _listed(cells: Mapping[str, Any], separator: str, timed: bool) -> tuple[Listed, str]:
    """A date that is not in ISO form is given apart, since only the whole file shows its order."""

    def number(name: str) -> float:
        if cells.get(name) in (None, ""):
            raise RuncastError(f"{name} is missing.")
        try:
            return parse_number(str(cells[name]), separator)
        except RuncastError as error:
            raise RuncastError(f"{name}: {error}") from None

    prompt, output = lengths = [number(name) for name in _LENGTHS]
    for name, value in zip(_LENGTHS, lengths, strict=True):
        if not value.is_integer() or not 1 <= value <= MAX_TOKENS:
            raise RuncastError(f"{name} must be a whole number from 1 to {MAX_TOKENS:,}, not {value:g}.")
    arrival, date = None, ""
    try:
        if column := time_column(cells):
            arrival, date = arrival_of(cells, column, separator)
    except RuncastError:
        if timed:
            raise
    ids = cells.get("hash_ids") or []
    ids = parse_json(ids, "hash_ids") if isinstance(ids, str) else ids
    if not isinstance(ids, list | tuple) or not all(isinstance(each, int | float | str) for each in ids):
        raise RuncastError("hash_ids must be a list of numbers or strings.")
    return Listed(int(prompt), int(output), arrival, tuple(dict.fromkeys(ids[: int(prompt) // BLOCK_TOKENS]))), date
