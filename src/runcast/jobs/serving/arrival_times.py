"""When each request of a file arrives: which column says so, and in what unit or spelling."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.files.tables import parse_number

_UNIT_SECONDS = {"s": 1.0, "sec": 1.0, "seconds": 1.0, "ms": 1e-3, "millis": 1e-3, "us": 1e-6, "ns": 1e-9}
# The names of an arrival, the likeliest first, without their underscores. Any of them may end in a unit.
_ARRIVALS = (
    *("arrival", "arrivaltime", "arrivaltimestamp", "arrived", "arrivedat", "timestamp"),
    *("createdat", "created", "receivedat", "submittedat", "sentat", "requestedat", "startedat", "starttime", "start"),
    *("datetime", "time", "ts", "t", "date"),
)
ARRIVAL_COLUMNS = tuple(
    f"{name}{unit}"
    for name in ("arrival", "arrival_time", "arrived_at", "timestamp", "created_at", "start_time", "datetime", "time")
    for unit in ("", *(f"_{each}" for each in _UNIT_SECONDS))
)
_IN_SECONDS = ("arrival", "arrivaltime", "arrivedat")  # where no unit is named, as in Vidur's traces
_UNIX_SECONDS = (5e8, 5e9)  # from 1985 to 2128, which tells the unit of a Unix time
# Another column with one of the first words may be the arrival, unless one of the second makes it a duration or an end.
_TIME_WORDS = re.compile(r"(^|_)(time|timestamp|date|datetime|ts|at|when|epoch|offset|elapsed|clock|arriv[a-z]*)(_|$)")
_OTHER_WORDS = re.compile(
    r"latency|response|duration|token|total|(^|_)queue|process|prefill|decode|e2e|end|finish|complet"
)
_COUNTERS = re.compile(r"^(|i|n|#|request|unnamed.*)$|(^|_)(id|index|idx|no|nr|num|number|row|line|turn|round|images)$")
_MOMENT = re.compile(r"\w{1,9}\W{1,2}\w{1,9}\W{1,2}\d{2,4}\W{0,2}T?\d\d?:\d\d.*")
_CLOCK = re.compile(r"\d\d?:\d\d.*")
_SPELLED_MOMENT = re.compile(r"(\w{1,9}\W{1,2}\w{1,9}\W{1,2}\d{4}),? (\d\d?)(:.*)")
_STAND_IN_DAY = datetime(1970, 1, 2)  # for a date that is read later; no time zone makes it negative
_DATES = ("%d %m %Y", "%m %d %Y", "%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y")


def time_column(cells: Mapping[str, Any]) -> str | None:
    """None if the request has no time. A column that might hold it is never passed over."""
    filled = tuple(name for name, value in cells.items() if value not in (None, ""))
    column, doubtful = _time_columns(filled)
    if column is None:
        doubtful += tuple(name for name in filled if not _OTHER_WORDS.search(name) and _is_moment(cells[name]))
        if doubtful:
            raise RuncastError(_may_be_time(doubtful[0]))
    return column


def refuse_rising_column(rows: Sequence[Mapping[str, Any]], separator: str, file_name: str) -> None:
    """For the first rows of a file without a time. Numbers that only rise are one, unless their name says otherwise."""
    for name in rows[0]:
        if _OTHER_WORDS.search(name) or _COUNTERS.search(name):
            continue
        with suppress(RuncastError):
            numbers = [parse_number(str(row.get(name)), separator) for row in rows]
            if numbers == sorted(numbers) and numbers[0] < numbers[-1]:
                break
    else:
        return
    raise RuncastError(f"{file_name}: {_may_be_time(name)}")


def _may_be_time(column: str) -> str:
    return (
        f'the column "{column[:60]}" may be the time of arrival. If so, name it arrival_s, arrival_ms or timestamp. '
        "If not, remove it, or give a rate or a concurrency."
    )


@lru_cache(maxsize=64)
def _time_columns(names: tuple[str, ...]) -> tuple[str | None, tuple[str, ...]]:
    """The likeliest of the known names, and the other names that speak of a time."""
    known = [name for name in names if _name_and_unit(name)[0] in _ARRIVALS]
    column = min(known, key=lambda name: _ARRIVALS.index(_name_and_unit(name)[0]), default=None)
    return column, tuple(name for name in names if _TIME_WORDS.search(name) and not _OTHER_WORDS.search(name))


@lru_cache(maxsize=256)
def _name_and_unit(column: str) -> tuple[str, float | None]:
    name, _, ending = column.rpartition("_")
    if name and ending in _UNIT_SECONDS:
        return name.replace("_", ""), _UNIT_SECONDS[ending]
    return column.replace("_", ""), None


def _is_moment(value: object) -> bool:
    return isinstance(value, str) and ":" in value[:30] and bool(_MOMENT.fullmatch(value[:60]))


def arrival_of(cells: Mapping[str, Any], column: str, separator: str) -> tuple[float, str]:
    """In seconds. A date that is not in ISO form is given apart, since only the whole file shows its order."""
    text = str(cells[column]).strip()
    if ":" in text:
        if _CLOCK.fullmatch(text) and cells.get("date"):
            text = f"{cells['date']} {text}"
        return _moment(text, column)
    try:
        number = parse_number(text, separator)
    except RuncastError as error:
        raise RuncastError(f"{column}: {error}") from None
    seconds = number * _unit_seconds(column, number)
    if not math.fabs(seconds) < 1e11:
        raise RuncastError(f"{column} is out of range.")
    return seconds, ""


def _unit_seconds(column: str, number: float) -> float:
    name, unit = _name_and_unit(column)
    if unit:
        return unit
    for unit in (1.0, 1e-3, 1e-6, 1e-9):
        if _UNIX_SECONDS[0] < number * unit < _UNIX_SECONDS[1]:
            return unit
    if name in _IN_SECONDS:
        return 1.0
    raise RuncastError(f"{column} is {number:g}, in no known unit. Name its column arrival_s or arrival_ms.")


def is_clock_time(seconds: float) -> bool:
    """Whether it is a Unix time, which tells the hour of the day."""
    return seconds > _UNIX_SECONDS[0]


def _moment(text: str, column: str) -> tuple[float, str]:
    date, spelled = "", text.removesuffix(" UTC")
    if match := _SPELLED_MOMENT.fullmatch(spelled):
        date, spelled = match[1], f"{_STAND_IN_DAY.date()} {match[2].zfill(2)}{match[3]}"
    try:
        moment = datetime.fromisoformat(spelled.replace("/", "-"))
    except ValueError:
        raise RuncastError(f'{column} is "{text[:60]}", which is not like 2024-05-10 18:17:03.5.') from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp(), date


def days_of(dates: set[str], source: object) -> dict[str, float]:
    """The seconds to add to the times that `arrival_of` gave with each date."""
    if dates == {""}:
        return {"": 0.0}
    readings = []
    for spelling in _DATES:
        with suppress(ValueError):
            days = {date: datetime.strptime(re.sub(r"\W+", " ", date), spelling) for date in dates}
            readings.append({date: (day - _STAND_IN_DAY).total_seconds() for date, day in days.items()})
    # Readings that differ only in the first date give the same load.
    gaps = [[seconds - min(each.values()) for seconds in each.values()] for each in readings]
    if not readings or any(each != gaps[0] for each in gaps):
        fault = "could have the day or the month first" if readings else "cannot be read in one way"
        raise RuncastError(f'{source}: dates such as "{max(dates)[:60]}" {fault}. Write them like 2024-05-10.')
    return readings[0]
