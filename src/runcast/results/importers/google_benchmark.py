"""Google Benchmark's JSON, as written by --benchmark_out."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from runcast.base.errors import RuncastError
from runcast.results.benchmark_record import Record
from runcast.results.importers.base import (
    Importer,
    NoResult,
    PendingRecord,
    build,
    count,
    identity,
    listed,
    number,
    section,
    text,
)

_PER_SECOND = {"ns": 1e9, "us": 1e6, "ms": 1e3, "s": 1.0}
_STATISTICS = ("mean", "median", "stddev")

_Entries = list[dict[str, Any]]


@dataclass
class _Benchmark:
    repetitions: _Entries = field(default_factory=list)
    aggregates: _Entries = field(default_factory=list)


def _recognises(document: Any, path: Path) -> bool:
    rows = section(document).get("benchmarks")
    first = section(rows[0]) if isinstance(rows, list) and rows else {}
    return rows is not None and ("context" in document or "real_time" in first)


def _rows(document: Any, path: Path) -> Iterator[PendingRecord]:
    rows = listed(document["benchmarks"], "benchmarks")
    names = {str(row.get("name") or "") for row in rows}
    runs: dict[str, _Benchmark] = defaultdict(_Benchmark)
    for row in rows:
        name = str(row.get("name") or "")
        base, _, ending = name.rpartition("_")
        # Old files mark an aggregate only by its name. They never have a mean without a standard deviation.
        by_name = ending in ("BigO", "RMS") or (ending in (*_STATISTICS, "cv") and f"{base}_stddev" in names)
        if row.get("run_type", "aggregate" if by_name else "iteration") == "aggregate":
            run = identity(row.get("run_name"), by_name and base, name)
            runs[run].aggregates.append({"aggregate_name": ending if by_name else "", **row})
        else:
            runs[identity(row.get("run_name"), name)].repetitions.append(row)
    for name, benchmark in runs.items():
        yield name, partial(_record, name, benchmark.repetitions, benchmark.aggregates, section(document, "context"))


def _seconds(row: dict[str, Any], clock: str) -> float:
    unit = text(row.get("time_unit"), "ns")
    if unit not in _PER_SECOND:
        raise RuncastError(f'unknown time_unit "{unit}". Known units are {", ".join(_PER_SECOND)}.')
    return number(row.get(clock), clock) / _PER_SECOND[unit]


def _record(name: str, rows: _Entries, aggregates: _Entries, context: dict[str, Any]) -> Record:
    if not name:
        raise RuncastError("a benchmark has no name.")
    good = [row for row in rows if not row.get("error_occurred") and not row.get("skipped")]
    used = [] if rows else [row for row in aggregates if row["aggregate_name"] in _STATISTICS]
    figures = {f"{row['aggregate_name']}_seconds": _seconds(row, "real_time") for row in used}
    if not rows and not figures:
        raise NoResult("it has only aggregate rows, and no mean or median among them.")
    if good and all("cpu_time" in row for row in good):
        figures["median_cpu_seconds"] = median(_seconds(row, "cpu_time") for row in good)
    first, failed = (rows or used)[0], bool(rows) and not good
    cpus, mhz = count(context.get("num_cpus")), count(context.get("mhz_per_cpu"))
    scaling = context.get("cpu_scaling_enabled")
    return build(
        source="google-benchmark",
        model=name,
        device=_device(cpus, mhz),
        status="failed" if failed else "ok",
        error=text(first.get("error_message"), first.get("skip_message"), "no reason given") if failed else "",
        timed="one iteration, by the wall clock (real_time); a sample is the mean of a repetition's iterations",
        measured_at=text(context.get("date")),
        choices={"threads": count(first.get("threads"))},
        host={"cpu": {"threads": cpus}, "frequency_scaling": scaling if isinstance(scaling, bool) else None},
        versions={"google-benchmark": text(context.get("library_version"))},
        samples_seconds=[_seconds(row, "real_time") for row in good],
        reported=figures,
        details={"build": text(context.get("library_build_type")), "label": text(first.get("label"))},
        notes=_notes(rows, good, aggregates, used),
    )


def _device(cpus: int | None, mhz: int | None) -> str:
    if not cpus:
        return "unknown"
    return f"{cpus} CPUs at {mhz} MHz" if mhz else f"{cpus} CPUs"


def _notes(rows: _Entries, good: _Entries, aggregates: _Entries, used_aggregates: _Entries) -> list[str]:
    notes = []
    if good and aggregates:
        notes.append(f"{len(aggregates)} aggregate rows are left out.")
    if good and len(good) < len(rows):
        notes.append(f"{len(rows) - len(good)} failed repetitions are left out.")
    if any("time_unit" not in row for row in good or used_aggregates):
        notes.append("No time_unit is given; nanoseconds are assumed.")
    return notes


BENCHMARKS = Importer(_recognises, _rows)
