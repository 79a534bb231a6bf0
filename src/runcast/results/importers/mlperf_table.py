"""Published MLPerf rows: summary_results.json, the submission checker's summary.csv, and CM's cm-result.json."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.files import tables
from runcast.base.files.documents import read_text
from runcast.results.benchmark_record import Record
from runcast.results.importers.base import (
    Importer,
    NoResult,
    PendingRecord,
    build,
    listed,
    number,
    optional_number,
    text,
)
from runcast.results.importers.mlperf_system import PERCENTILES, describe_system, model_name, scenario_name

# A unit, the figure that it gives, and the divisor that leads there.
_UNITS = {
    "latency (s)": ("published_seconds", 1),
    "latency (ms)": ("published_seconds", 1e3),
    "latency (us)": ("published_seconds", 1e6),
    "latency (ns)": ("published_seconds", 1e9),
    "samples/s": ("samples_per_second", 1),
    "queries/s": ("samples_per_second", 1),
    "tokens/s": ("tokens_per_second", 1),
    "streams": ("streams", 1),
    "watts": ("power_watts", 1),
    "power (w)": ("power_watts", 1),
    "millijoules": ("energy_joules", 1e3),
    "millijoules/stream": ("energy_joules", 1e3),
    "joules": ("energy_joules", 1),
}
_ALIASES = {
    "performance_result": "result",
    "performance_units": "result_units",
    "power_result": "result_power",
    "power_units": "result_power_units",
    "organization": "submitter",
    "category": "division",
    "system": "system_name",
    "systemname": "system_name",
    "software": "framework",
    "processor": "host_processor_model_name",
    "accelerator": "accelerator_model_name",
    "a": "accelerators_per_node",
    "nodes": "number_of_nodes",
}
_DTYPES = ("fp32", "tf32", "fp16", "bf16", "fp8", "fp4", "int8", "int4")


def _columns(row: dict[str, Any]) -> dict[str, Any]:
    return {_ALIASES.get(name := tables.column_name(key), name): value for key, value in row.items()}


def _recognises(document: Any, path: Path) -> bool:
    if not isinstance(document, list):
        return False
    rows = [_columns(row) for row in document[:20] if isinstance(row, dict)]
    return path.name == "cm-result.json" or any("scenario" in r and {"result", "result_power"} & set(r) for r in rows)


def _rows(document: Any, path: Path) -> Iterator[PendingRecord]:
    for index, row in enumerate(listed(document, "a table of results"), 1):
        yield f"row {index}", partial(_record, _columns(row))


def is_summary_csv(path: Path) -> bool:
    lines = read_text(path).casefold().split("\n", tables.MAX_TITLE_LINES + 1)[: tables.MAX_TITLE_LINES + 1]
    return any("scenario" in line and "result" in line and "units" in line for line in lines)


def csv_rows(path: Path) -> Iterator[PendingRecord]:
    def record(row: tables.Row) -> Record:
        figures = {name: row.number(name) if row.text(name) else None for name in ("result", "result_power")}
        return _record({**row.cells, **figures})

    for row in tables.read_table(path, ("scenario", "result"), aliases=_ALIASES):
        yield f"line {row.line}", partial(record, row)


def _figure(value: Any, unit: str) -> dict[str, float]:
    if value is None or value == "":
        return {}
    if unit.casefold() not in _UNITS:
        raise RuncastError(f'unknown unit "{unit}". Known units are {", ".join(_UNITS)}.')
    name, divisor = _UNITS[unit.casefold()]
    return {name: number(value, "the result") / divisor}


def _record(row: dict[str, Any]) -> Record:
    unit = text(row.get("result_units"), row.get("units"))
    figures = _figure(row.get("result"), unit)
    if power_unit := text(row.get("result_power_units"), not figures and unit):
        figures |= _figure(row.get("result_power"), power_unit)
    if not figures:
        raise NoResult("the row has no result.")
    scenario = scenario_name(text(row.get("scenario")))
    latency, percentile = figures.get("published_seconds"), PERCENTILES.get(scenario)
    statistic = f"{percentile}th-percentile latency" if percentile else "latency"
    errors = optional_number(row.get("errors"))
    dtype = text(row.get("weight_data_types")).casefold()
    return build(
        source="cm" if "uid" in row else "mlperf",
        source_id=text(row.get("uid"), row.get("id")),
        model=model_name(text(row.get("model"), row.get("mlperfmodel"), row.get("usedmodel"))),
        status="invalid" if errors else "ok",
        error=f"the submission checker found {errors:g} errors" if errors else "",
        timed=f"the published {statistic} of a query" if latency else f"the published figure, in {unit}",
        options={
            "mode": "generate" if "tokens_per_second" in figures else "forward",
            "batch": 1 if scenario == "SingleStream" else None,
            "dtype": dtype if dtype in _DTYPES else None,
        },
        choices={"scenario": scenario, "library": text(row.get("framework"))},
        samples_seconds=[latency] if latency else [],
        reported=figures,
        details={name: text(row.get(name)) for name in ("submitter", "division", "version", "accuracy", "location")},
        notes=[
            latency and f"The row has one figure, the {statistic}. It stands as the only sample, and so as the median.",
            optional_number(row.get("inferred")) and "MLPerf inferred this result from another scenario's run.",
        ],
        **describe_system(row, text(row.get("platform"))),
    )


TABLES = Importer(_recognises, _rows)
