"""Which records are of one machine, and which are two accounts of one run."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from runcast.results.benchmark_record import Record
from runcast.results.selection import name_key

_MLPERF_SOURCES = ("mlperf", "cm")
_PUBLISHED = ("published_seconds", "samples_per_second", "completed_samples_per_second", "tokens_per_second")
_TABLE_PRECISION = 1e-5  # MLPerf's tables keep six digits


class Machine(NamedTuple):
    device: str
    build: str  # what else its source says of it


class Runs(NamedTuple):
    records: list[Record]
    dtypes: dict[str, str | None]  # by id. MLPerf's table states a run's dtype, and its log does not.


def machine_of(record: Record) -> Machine:
    """Machines with one CPU name may differ in their cores, their memory or their board."""
    build = record.host.get("hardware_id") or record.host.get("platform") or ""
    return Machine(name_key(record.device), name_key(str(build)))


def one_for_each_run(records: Sequence[Record]) -> Runs:
    """An MLPerf run may be stored as its log and as rows of published tables. The log, which says most, is kept."""
    kept: dict[object, list[Record]] = defaultdict(list)
    dtypes: dict[str, str | None] = {}
    for record in sorted(records, key=_is_table_row):
        if record.source not in _MLPERF_SOURCES:
            dtypes[record.id] = record.dtype
            continue
        alike = kept[name_key(record.model), str(record.choices.get("scenario"))]
        if same := next((each for each in alike if _is_row_of(record, each)), None):
            dtypes[same.id] = dtypes[same.id] or record.dtype
        else:
            alike.append(record)
            dtypes[record.id] = record.dtype
    return Runs([record for record in records if record.id in dtypes], dtypes)


def _is_table_row(record: Record) -> bool:
    return "location" in record.details or "/" not in record.source_id


def _is_row_of(row: Record, run: Record) -> bool:
    """A row repeats a figure of its run to the last digit. Two logs are always two runs."""
    if not (_is_table_row(row) and (machine_of(row) == machine_of(run) or _is_at(row, run))):
        return False
    figures = [run.reported[name] for name in _PUBLISHED if name in run.reported]
    published = [row.reported[name] for name in _PUBLISHED if name in row.reported]
    return any(math.isclose(one, other, rel_tol=_TABLE_PRECISION) for one in published for other in figures)


def _is_at(row: Record, log: Record) -> bool:
    """Whether the row names the folder of the log's system. A log that was imported alone has no other name for it."""
    system = log.source_id.partition("/")[0]
    return bool(system) and system in str(row.details.get("location", "")).split("/")
