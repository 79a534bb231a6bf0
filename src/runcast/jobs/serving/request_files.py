"""Files of requests: CSV or JSON Lines with lengths and perhaps arrival times, such as Azure's and Mooncake's."""

import re
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np

from runcast.base.collector import collector_paused
from runcast.base.errors import RuncastError
from runcast.base.files.documents import parse_json, read_lines
from runcast.base.files.tables import MAX_TITLE_LINES, column_name, parse_number, read_table
from runcast.base.files.writing import StrPath
from runcast.jobs.serving.arrival_times import (
    ARRIVAL_COLUMNS,
    arrival_of,
    days_of,
    is_clock_time,
    refuse_rising_column,
    time_column,
)
from runcast.jobs.serving.shared_text import Counts, Sharing, sharing_of_blocks, sharing_of_sessions
from runcast.step.costs.cost_model import Array

MAX_REQUESTS = 1_000_000
MAX_TOKENS = 2**27
MAX_IMAGES = 256
BLOCK_TOKENS = 512  # that each of a request's hash_ids stands for, unless there are too many for that
LENGTHS = ("input_tokens", "output_tokens")

_ROWS_LOOKED_AT = 100  # for a time of arrival under an unknown name
_MAX_HASH_IDS = 100_000_000
_ID_TYPES = {int, float, str, np.float64}
_MAX_LINE_CHARACTERS = 2**24
_NAMES = {
    "input_tokens": "contexttokens context_tokens input_length input_len prompt_tokens prompt_len seq "
    "num_prefill_tokens request_tokens",
    "output_tokens": "generatedtokens generated_tokens output_length output_len completion_tokens new_tokens "
    "num_decode_tokens response_tokens",
    "session_id": "session sessionid conversation conversation_id conversationid",
    "model": "model_name modelname model_id modelid",
    "images": "num_images numimages image_count",
}
_ALIASES = {other: name for name, others in _NAMES.items() for other in others.split()}
_SMALL_NUMBER = re.compile(r"-?\d{1,9}(\.\d*)?")


@dataclass(frozen=True, eq=False)
class Listed:
    """Requests as columns, in the order of their arrival."""

    prompts: Counts
    outputs: Counts
    arrivals: Array | None = None  # seconds after the first
    sharing: Sharing | None = None
    images: Counts | None = None
    start: float | None = None  # the Unix time of the first, if the file tells it
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.prompts)

    def part(self, rows: Counts) -> "Listed":
        """Those rows, in rising order. A turn whose last one is not among them waits for none."""
        sharing = self.sharing
        if sharing:
            previous = sharing.previous
            if previous is not None:
                at = np.searchsorted(rows, previous[rows]).clip(max=len(rows) - 1)
                previous = np.where(rows[at] == previous[rows], at, -1)
            sharing = Sharing(sharing.texts, sharing.text[rows], sharing.tokens[rows], sharing.family[rows], previous)
        arrivals = None if self.arrivals is None else self.arrivals[rows]
        return replace(
            self,
            prompts=self.prompts[rows],
            outputs=self.outputs[rows],
            arrivals=None if arrivals is None else arrivals - arrivals[0],
            sharing=sharing,
            images=None if self.images is None else self.images[rows],
            start=None if self.start is None or arrivals is None else self.start + arrivals[0],
        )


@collector_paused()
def read_requests(
    source: StrPath | Iterable[Mapping[str, Any]],
    first: int | None = None,
    *,
    timed: bool = True,
    lengths: Sequence[str] = LENGTHS,
) -> Listed:
    """`source` may also be the rows themselves. A length that is not among `lengths` is taken to be 1.

    Unless they are `timed`, only their order matters, and a time that cannot be told is passed over.
    """
    is_file = isinstance(source, str) or hasattr(source, "__fspath__")
    name = str(source) if is_file else "requests"
    place = f"{name}, line" if is_file else "requests, item"
    rows = _file_rows(source, lengths) if is_file else _objects(enumerate(source, 1), place)  # type: ignore[arg-type]
    columns = _Columns(lengths, timed=timed)
    first_rows, separator = [], ","
    for line, cells, separator in islice(rows, first or MAX_REQUESTS + 1):
        if len(columns.prompts) < _ROWS_LOOKED_AT:
            first_rows.append(cells)
        try:
            columns.add(cells, separator)
        except RuncastError as error:
            raise RuncastError(f"{place} {line}: {error}") from None
    if not columns.prompts:
        raise RuncastError(f"{name} holds no requests.")
    if len(columns.prompts) > MAX_REQUESTS:
        raise RuncastError(
            f"{name} is over the limit of {MAX_REQUESTS:,} requests. Set num_requests to take its first."
        )
    listed = columns.listed(name)
    if timed and listed.arrivals is None:
        refuse_rising_column(first_rows, separator, name)
    return listed


def _file_rows(path: StrPath, lengths: Sequence[str]) -> Iterator[tuple[int, Mapping[str, Any], str]]:
    start = [line.lstrip() for line in islice(read_lines(path, _MAX_LINE_CHARACTERS), MAX_TITLE_LINES)]
    if not any(line.startswith("{") for line in start):
        for row in read_table(path, lengths, aliases=_ALIASES, any_of=() if lengths else ARRIVAL_COLUMNS):
            yield row.line, row.cells, row.separator
        return
    lines = enumerate(read_lines(path, _MAX_LINE_CHARACTERS), 1)
    filled = ((number, line) for number, line in lines if line.lstrip()[:1] not in ("", "#"))
    yield from _objects(((n, parse_json(line, f"{path}, line {n}")) for n, line in filled), f"{path}, line")


def _objects(items: Iterable[tuple[int, Any]], place: str) -> Iterator[tuple[int, Mapping[str, Any], str]]:
    in_milliseconds = None
    for number, item in items:
        if type(item) is not dict and not isinstance(item, Mapping):
            raise RuncastError(f"{place} {number}: a request must be an object with {' and '.join(LENGTHS)}.")
        cells = dict(zip(_our_names(tuple(item)), item.values(), strict=True))
        if in_milliseconds is None:  # Mooncake's names and unit, unless the first is a date or a Unix time
            in_milliseconds = "input_length" in item and bool(_SMALL_NUMBER.fullmatch(str(cells.get("timestamp"))))
        if in_milliseconds and "timestamp" in cells:
            cells["arrival_ms"] = cells.pop("timestamp")
        yield number, cells, ","


@lru_cache(maxsize=64)
def _our_names(keys: tuple[object, ...]) -> tuple[str, ...]:
    return tuple(_ALIASES.get(name := column_name(str(key)), name) for key in keys)


class _Columns:
    """The requests that have been read, in the file's order."""

    def __init__(self, lengths: Sequence[str], *, timed: bool) -> None:
        self._has_prompts, self._has_outputs = (name in lengths for name in LENGTHS)
        self._timed = timed
        self.prompts, self._outputs, self._images = array("q"), array("q"), array("q")
        self._times = array("d")
        self._dates = array("q")  # those not in ISO form, since only the whole file shows their order
        self._sessions = array("q")
        self._ids, self._id_counts = array("q"), array("q")
        self._date_numbers: dict[str, int] = {}
        self._session_numbers: dict[str, int] = {}
        self._time_column: str | None = None
        self._model: str | None = None

    def add(self, cells: Mapping[str, Any], separator: str) -> None:
        self.prompts.append(_count(cells, "input_tokens", separator) if self._has_prompts else 1)
        self._outputs.append(_count(cells, "output_tokens", separator) if self._has_outputs else 1)
        self._images.append(_count(cells, "images", separator, 0, MAX_IMAGES) if cells.get("images") else 0)
        self._add_time(cells, separator)
        if (model := cells.get("model")) and model != self._model:
            self._check_model(str(model))
        session, numbers = cells.get("session_id"), self._session_numbers
        self._sessions.append(-1 if session in (None, "") else numbers.setdefault(str(session), len(numbers)))
        ids = cells.get("hash_ids")
        self._id_counts.append(self._add_ids(ids) if ids else 0)

    def _add_time(self, cells: Mapping[str, Any], separator: str) -> None:
        seconds, date = None, ""
        try:
            if cells.get(self._time_column or "") in (None, "") or not self._time_column:
                self._time_column = time_column(cells)
            if self._time_column:
                seconds, date = arrival_of(cells, self._time_column, separator)
        except RuncastError:
            if self._timed:
                raise
        if seconds is not None:
            if seconds < 0:
                raise RuncastError(
                    f"the time of arrival is negative ({seconds:g} s). Count from the first request, or give dates."
                )
            self._times.append(seconds)
            self._dates.append(self._date_numbers.setdefault(date, len(self._date_numbers)))
        if self._times and len(self._times) != len(self.prompts):
            raise RuncastError("some requests have an arrival time and others have none.")

    def _check_model(self, model: str) -> None:
        if self._model and model.strip().casefold() != self._model.strip().casefold():
            raise RuncastError(
                f'the requests are for several models, such as "{self._model[:60]}" and "{model[:60]}". Keep the rows '
                "of one, or remove the column to send them all to this model."
            )
        self._model = model

    def _add_ids(self, ids: Any) -> int:
        ids = parse_json(ids, "hash_ids") if isinstance(ids, str) else ids
        if not isinstance(ids, list | tuple) or not _ID_TYPES.issuperset(map(type, ids)):
            raise RuncastError("hash_ids must be a list of numbers or strings.")
        self._ids.extend(map(hash, ids))
        if len(self._ids) > _MAX_HASH_IDS:
            raise RuncastError(f"the file is over the limit of {_MAX_HASH_IDS:,} hash_ids.")
        return len(ids)

    def listed(self, name: str) -> Listed:
        order, arrivals, start = np.arange(len(self.prompts)), None, None
        if self._times:
            days = days_of(set(self._date_numbers), name)
            times = np.array(self._times) + np.array([days[date] for date in self._date_numbers])[self._dates]
            order = times.argsort(kind="stable")
            first = float(times[order[0]])
            arrivals, start = times[order] - first, first if is_clock_time(first) else None
        prompts, outputs, images = (np.array(each)[order] for each in (self.prompts, self._outputs, self._images))
        sharing, notes = self._sharing(order, prompts, outputs)
        return Listed(prompts, outputs, arrivals, sharing, images if images.any() else None, start, notes)

    def _sharing(self, order: Counts, prompts: Counts, outputs: Counts) -> tuple[Sharing | None, tuple[str, ...]]:
        if self._ids:
            counts = np.array(self._id_counts)
            first, counts = (counts.cumsum() - counts)[order], counts[order]
            block_tokens = BLOCK_TOKENS
            while block_tokens > 1 and ((counts - 1) * block_tokens > prompts + outputs).any():
                block_tokens //= 2
            whole_blocks = np.minimum(counts, prompts // block_tokens)
            sharing = sharing_of_blocks(np.frombuffer(self._ids, np.int64), first, whole_blocks, block_tokens)
            note = f"Each of the hash_ids is taken to stand for {block_tokens} tokens, going by how many there are."
            return sharing if sharing.texts else None, () if block_tokens == BLOCK_TOKENS else (note,)
        if not self._session_numbers:
            return None, ()
        sessions = np.array(self._sessions)[order]
        sharing = sharing_of_sessions(sessions.tolist(), prompts.tolist(), outputs.tolist())
        assert sharing.previous is not None
        later_turns = int((sessions >= 0).sum()) - len(self._session_numbers)
        restarts = later_turns - int((sharing.previous >= 0).sum())
        note = (
            f"{restarts:,} of {later_turns:,} later turns are no longer than the turn before, so they are taken to "
            "share nothing with it. input_tokens must count the whole prompt, with its history."
        )
        return sharing if sharing.texts else None, (note,) if restarts > later_turns / 10 else ()


def _count(cells: Mapping[str, Any], name: str, separator: str, least: int = 1, most: int = MAX_TOKENS) -> int:
    cell = cells.get(name)
    if type(cell) is int and least <= cell <= most:
        return cell
    if cell in (None, ""):
        raise RuncastError(f"{name} is missing.")
    try:
        number = parse_number(str(cell), separator)
    except RuncastError as error:
        raise RuncastError(f"{name}: {error}") from None
    if not number.is_integer() or not least <= number <= most:
        raise RuncastError(f"{name} must be a whole number from {least} to {most:,}, not {number:g}.")
    return int(number)
