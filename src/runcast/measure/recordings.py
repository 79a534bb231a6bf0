"""Recordings: timed operators, one to a row, in Parquet or CSV. Any column not named here is a parameter."""

import json
import math
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from runcast.base.errors import RuncastError, describe
from runcast.base.files.documents import check_format, open_bytes
from runcast.base.files.tables import parse_number, read_table, write_table
from runcast.base.files.writing import StrPath, atomic_path
from runcast.base.timing.samples import median_interval
from runcast.runtimes.kernels import Kernel
from runcast.step.costs.calibrated.stored import DAMAGE, decode_kernel, encode_kernels

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError as error:  # from its release 26 it needs NumPy 2, and does not tell pip so
    raise RuncastError(f'recordings need pyarrow ({error}). Beside NumPy 1, run: pip install "pyarrow<26"') from error

FORMAT, VERSION = "runcast-recording", 1
MAX_ROWS = 2_000_000
IN_MODEL = "timed_in_model"  # the parameter that marks an operator timed inside a running model

_LEADING = {"operator": pa.string(), "pass": pa.string(), "dtype": pa.string()}
_TRAILING = {
    **dict.fromkeys(("median_seconds", "low_seconds", "high_seconds"), pa.float64()),
    "samples_seconds": pa.list_(pa.float64()),
    **dict.fromkeys(("failure", "detail", "hardware_id", "device", "torch_device"), pa.string()),
    **dict.fromkeys(("threads", "memory_bytes"), pa.int64()),
    "fresh_byte_seconds": pa.float64(),
    "pace_seconds": pa.list_(pa.float64()),
    **dict.fromkeys(("worker", "host", "kernels", "between", "format"), pa.string()),
    "version": pa.int64(),
}
COLUMNS = (*_LEADING, *_TRAILING)
_REQUIRED = ("format", "version", "operator", "samples_seconds", "host", "kernels")
_LISTS = ("samples_seconds", "pace_seconds")
_parse_json = lru_cache(maxsize=64)(json.loads)


@dataclass(frozen=True, slots=True, kw_only=True)
class Measurement:
    operator: str
    which: str  # the pass
    dtype: str
    parameters: Mapping[str, Any]
    samples_seconds: tuple[float, ...] = ()
    failure: str = ""
    detail: str = ""
    kernels: tuple[tuple[Kernel, int], ...] = ()  # what it launched, and how often
    between: Mapping[str, float] = field(default_factory=dict)  # set for a whole network
    host: Mapping[str, Any] = field(default_factory=dict)
    worker: str = ""
    device: str = ""  # the processor's name
    torch_device: str = "cpu"
    threads: int = 1
    memory_bytes: int = 0
    fresh_byte_seconds: float = 0.0
    pace_seconds: tuple[float, ...] = ()  # readings of `MachineSpeed`

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples_seconds)

    @property
    def machine(self) -> tuple[str, str, int]:
        return str(self.host.get("hardware_id")), self.torch_device, self.threads


def is_csv(path: StrPath) -> bool:
    """Whether an output's name asks for CSV rather than Parquet."""
    if (suffix := Path(path).suffix.lower()) not in (".csv", ".parquet", ".pq"):
        raise RuncastError(f"cannot tell the format of {path}. End its name in .parquet or .csv.")
    return suffix == ".csv"


def write_recording(path: StrPath, measurements: Sequence[Measurement]) -> None:
    rows = [_row(measurement) for measurement in measurements]
    parameters = list(dict.fromkeys(name for each in measurements for name in each.parameters))
    columns = {name: [row.get(name) for row in rows] for name in (*_LEADING, *parameters, *_TRAILING)}
    with atomic_path(path) as scratch:
        if is_csv(path):
            columns |= {name: [json.dumps(times) for times in columns[name]] for name in _LISTS}
            with scratch.open("w", encoding="utf-8", newline="") as file:
                write_table(file, list(columns), zip(*columns.values(), strict=True))
        else:
            types = _LEADING | _TRAILING
            arrays = {name: _array(values, types.get(name)) for name, values in columns.items()}
            pq.write_table(pa.table(arrays), scratch, compression="zstd")


def _array(values: list[Any], kind: Any) -> Any:
    try:
        return pa.array(values, kind)
    except (pa.ArrowException, OverflowError):  # two operators use one parameter name for different things
        return pa.array([None if value is None else str(value) for value in values], pa.string())


def _row(each: Measurement) -> dict[str, Any]:
    low, high = median_interval(each.samples_seconds) if each.samples_seconds else (None, None)
    plain = ("operator", "dtype", "device", "torch_device", "threads", "memory_bytes", "worker")
    return {
        **each.parameters,
        **{name: getattr(each, name) for name in (*plain, *_LISTS, "fresh_byte_seconds")},
        "pass": each.which,
        "median_seconds": each.seconds if each.samples_seconds else None,
        "low_seconds": low,
        "high_seconds": high,
        "failure": each.failure or None,
        "detail": each.detail or None,
        "hardware_id": each.host.get("hardware_id"),
        "host": json.dumps(each.host),
        "kernels": json.dumps(encode_kernels(each.kernels), separators=(",", ":")),
        "between": json.dumps(each.between) if each.between else None,
        "format": FORMAT,
        "version": VERSION,
    }


def _is_parquet(path: StrPath) -> bool:
    with open_bytes(path) as file:
        return file.read(4) == b"PAR1"


def is_recording(path: StrPath) -> bool:
    """Whether the file means to be a recording, sound or not."""
    try:
        return _is_parquet(path) or next(read_table(path, _REQUIRED), None) is not None
    except (RuncastError, OSError):
        return False


def read_recordings(paths: Iterable[StrPath]) -> list[Measurement]:
    """A row that is in several of the files counts once."""
    merged: dict[object, Measurement] = {}
    for path in paths:
        for number, row in enumerate(_parquet_rows(path) if _is_parquet(path) else _csv_rows(path), 1):
            if number > MAX_ROWS:
                raise RuncastError(f"{path} has more rows than the limit of {MAX_ROWS:,}.")
            check_format(row, f"{path} (row {number})", name=FORMAT, version=VERSION)
            try:
                each = _measurement(row)
            except (*DAMAGE, AttributeError) as error:
                raise RuncastError(f"{path}: row {number} is damaged ({describe(error)}). Remove it.") from error
            parameters = frozenset((name, str(value).removesuffix(".0")) for name, value in each.parameters.items())
            key = (each.machine, each.worker, each.operator, each.which, each.dtype, parameters, each.samples_seconds)
            merged.setdefault(key, each)
    return list(merged.values())


def _parquet_rows(path: StrPath) -> Iterator[dict[str, Any]]:
    try:
        with pq.ParquetFile(path) as file:
            for batch in file.iter_batches(4096):
                yield from batch.to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise RuncastError(
            f"{path} is not a whole Parquet file ({describe(error)}). Copy or record it again."
        ) from error


def _csv_rows(path: StrPath) -> Iterator[dict[str, Any]]:
    for row in read_table(path, _REQUIRED):
        cells: dict[str, Any] = {name: text for name, text in row.cells.items() if name and text}
        for name, text in cells.items():
            if name in ("version", "threads", "memory_bytes"):
                cells[name] = round(row.number(name))
            elif name == "fresh_byte_seconds":
                cells[name] = row.number(name)
            elif name not in COLUMNS:
                cells[name] = _parameter(text, row.separator)
        yield cells


def _parameter(text: str, separator: str) -> Any:
    try:
        number = parse_number(text, separator)
    except RuncastError:
        return {"true": True, "false": False}.get(text.lower(), text)
    return int(number) if number.is_integer() else number


def _measurement(row: Mapping[str, Any]) -> Measurement:
    samples, machine_speed = (
        json.loads(cell) if isinstance(cell := row.get(name, ()), str) else cell for name in _LISTS
    )
    if not all(0 < seconds < math.inf for seconds in (*samples, *machine_speed)) or len(machine_speed) not in (0, 2):
        raise ValueError("a time is not a positive number")
    between = {str(name): float(count) for name, count in json.loads(row.get("between") or "{}").items()}
    kernels = tuple((decode_kernel(kernel), int(kernel["count"])) for kernel in json.loads(row["kernels"]))
    fresh_byte_seconds = float(row.get("fresh_byte_seconds") or 0)
    if not all(
        0 <= amount < math.inf for amount in (*between.values(), fresh_byte_seconds, *(n - 1 for _, n in kernels))
    ):
        raise ValueError("a count is out of range")
    if not re.fullmatch("[a-z]+", torch_device := str(row["torch_device"]).lower()):
        raise ValueError(f"{torch_device} is not a kind of torch device")
    return Measurement(
        **{name: str(row.get(name) or "") for name in ("operator", "dtype", "failure", "detail", "worker", "device")},
        which=str(row.get("pass") or ""),
        parameters={name: value for name, value in row.items() if name not in COLUMNS and value is not None},
        samples_seconds=tuple(map(float, samples)),
        pace_seconds=tuple(map(float, machine_speed)),
        kernels=kernels,
        between=between,
        host=dict(_parse_json(row["host"])),
        torch_device=torch_device,
        threads=int(row["threads"]),
        memory_bytes=int(row["memory_bytes"]),
        fresh_byte_seconds=fresh_byte_seconds,
    )
