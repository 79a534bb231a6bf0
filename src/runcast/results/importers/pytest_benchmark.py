"""pytest-benchmark's JSON, as saved by --benchmark-json or --benchmark-save."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from runcast.base.errors import RuncastError
from runcast.results.benchmark_record import MAX_SAMPLES, Record
from runcast.results.importers.base import (
    Importer,
    PendingRecord,
    build,
    count,
    identity,
    listed,
    number,
    section,
    text,
)


def _recognises(document: Any, path: Path) -> bool:
    rows = section(document).get("benchmarks")
    first = section(rows[0]) if isinstance(rows, list) and rows else {}
    return rows is not None and ("machine_info" in document or "stats" in first)


def _rows(document: Any, path: Path) -> Iterator[PendingRecord]:
    for index, benchmark in enumerate(listed(document["benchmarks"], "benchmarks"), 1):
        yield text(benchmark.get("name"), f"benchmark {index}"), partial(_record, benchmark, document)


def _record(benchmark: dict[str, Any], document: dict[str, Any]) -> Record:
    if not (name := identity(benchmark.get("name"), benchmark.get("fullname"))):
        raise RuncastError("the benchmark has no name.")
    stats, machine = section(benchmark, "stats"), section(document, "machine_info")
    others = [statistic for statistic in ("min", "max", "mean", "stddev", "q1", "q3") if statistic in stats]
    figures = {f"{key}_seconds": number(stats.get(key), f"stats.{key}") for key in ("median", *others)}
    rounds = count(stats.get("rounds"))
    data = stats["data"] if isinstance(stats.get("data"), list) else []
    # A part of the samples would give other statistics than the file states.
    whole = len(data) == rounds and len(data) <= MAX_SAMPLES and all(type(value) in (int, float) for value in data)
    cpu = text(section(machine, "cpu").get("brand_raw"), section(machine, "cpu").get("brand"))
    timer = text(section(benchmark, "options").get("timer")) or "the default timer"
    return build(
        source="pytest-benchmark",
        model=name,
        device=text(cpu, machine.get("processor"), machine.get("machine")) or "unknown",
        status="ok",
        timed=f"one call of the function, by {timer}; a sample is the mean of a round's calls",
        measured_at=text(document.get("datetime")),
        choices={"test": identity(benchmark.get("fullname"))},
        host={
            "cpu": {
                "name": cpu,
                "architecture": text(machine.get("machine")),
                "threads": count(section(machine, "cpu").get("count")),
            },
            "os": f"{text(machine.get('system'))} {text(machine.get('release')).split('-')[0]}",
        },
        versions={"python": text(machine.get("python_version")), "pytest-benchmark": text(document.get("version"))},
        samples_seconds=data if whole else [],
        reported={**figures, "rounds": rounds, "calls_per_round": count(stats.get("iterations"))},
        details={"commit": text(section(document, "commit_info").get("id")), "group": text(benchmark.get("group"))},
        notes=[
            data and not whole and "The file's samples are incomplete or too many, so only its statistics are kept."
        ],
    )


BENCHMARKS = Importer(_recognises, _rows)
