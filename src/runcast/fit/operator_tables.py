"""Operator tables, such as those that NeuSight and aiconfigurator publish, as observations to fit."""

import heapq
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from scipy import sparse

from runcast.base.errors import RuncastError
from runcast.base.files.tables import Row, read_table
from runcast.base.files.writing import StrPath
from runcast.base.progress import progress
from runcast.fit.observations import Linear, Observations
from runcast.fit.table_rows import READERS, Reader
from runcast.hardware.catalogue import find_device
from runcast.hardware.cluster import Wiring, cluster_of
from runcast.hardware.device import Device
from runcast.runtimes.kernels import DTYPE_BYTES, MemoryBoundKernel
from runcast.step.costs.datasheet.datasheet_model import KernelTable
from runcast.step.costs.datasheet.gpu import Array, Gpu

# The shapes of a sweep lie close together, so a sample says as much as all of them.
SAMPLE_ROWS = 400
_SAMPLE_VECTOR_ROWS = 60
# What a sweep is worth in independent measurements: its rows share one machine and its quirks.
_SWEEP_WEIGHT = 12
_VECTOR_SWEEP_WEIGHT = 2
# Rows much shorter than this mostly time the method, and add little to a model's time.
_SHORT_SECONDS = 20e-6

_REQUIRED = ("device", "op", "dtype", "latency_ms")
_TABLE_NAMES = ("gemm*", "conv2d*", "vector*", "attention*", "collectives*")


@dataclass(slots=True)
class Tables:
    observations: list[Observations] = field(default_factory=list)
    rows: int = 0
    left_out: Counter[str] = field(default_factory=Counter)  # why -> rows


@dataclass(frozen=True, slots=True)
class SingleKernels:
    """Rows that each time one kernel, plus whatever the timing method adds."""

    fastest_seconds: float

    def linearise(self, seconds: Array, host_seconds: Array, gpu: Gpu) -> Linear:
        identity = sparse.eye_array(len(seconds), format="csr")
        return Linear(identity, identity * 0, self._overhead)

    def _overhead(self, gpu: Gpu) -> Array:
        return np.array([gpu.fitted["table.overhead_share"] * self.fastest_seconds])


def table_paths(paths: Iterable[StrPath]) -> list[Path]:
    """In a folder, operator tables are known by their names, so no end-to-end table is ever read."""
    found: list[Path] = []
    for path in map(Path, paths):
        if not path.is_dir():
            found.append(path)
            continue
        inside = sorted(file for name in _TABLE_NAMES for end in (".csv", ".csv.gz") for file in path.rglob(name + end))
        if not inside:
            raise RuncastError(f"{path} holds no operator table. Their names are {', '.join(_TABLE_NAMES)}.csv[.gz].")
        found += inside
    return list(dict.fromkeys(found))


def read_tables(paths: Iterable[StrPath]) -> Tables:
    tables, files = Tables(), table_paths(paths)
    with progress("reading tables", len(files)) as advance:
        for path in files:
            _read(path, tables)
            advance(1)
    if not tables.observations:
        why = ", ".join(tables.left_out) or "no rows"
        raise RuncastError(f"nothing to fit ({why}). `runcast devices add` makes a new device known.")
    return tables


def _read(path: Path, tables: Tables) -> None:
    samples: dict[tuple[str, ...], list[tuple[int, int, Row]]] = {}
    counts: Counter[tuple[str, ...]] = Counter()
    shape: tuple[str, ...] = ()
    for row in read_table(path, _REQUIRED):
        shape = shape or _shape_columns(row)
        sweep = tuple(row.text(column).lower() for column in ("device", "op", "dtype", "source_split"))
        if not all(sweep[:3]):
            raise row.error(f"{_REQUIRED[sweep.index('')]} is empty. Fill it in, or remove the row.")
        counts[sweep] += 1
        entry = (_digest(row, shape), row.line, row)
        sample = samples.setdefault(sweep, [])
        limit = _SAMPLE_VECTOR_ROWS if "cols" in shape else SAMPLE_ROWS
        (heapq.heappush if len(sample) < limit else heapq.heappushpop)(sample, entry)
    for sweep, sample in sorted(samples.items()):
        tables.rows += counts[sweep]
        rows = [row for *_, row in sorted(sample)]
        for outcome in _observe(path.absolute().parent.name, READERS[shape], rows, *sweep):
            if isinstance(outcome, str):
                tables.left_out[outcome] += counts[sweep]
            else:
                tables.observations.append(outcome)


def _digest(row: Row, shape: Sequence[str]) -> int:
    """Choosing by it picks the same rows whatever their order, and however their numbers are spelled."""
    sizes = (text if (text := row.text(column)).isdecimal() else f"{row.number(column):.0f}" for column in shape)
    return zlib.crc32(",".join(sizes).encode())


def _shape_columns(row: Row) -> tuple[str, ...]:
    for columns in READERS:
        if row.cells.keys() >= set(columns):
            return columns
    raise row.error(f"no columns give the shape. Expected one of: {'; '.join(', '.join(of) for of in READERS)}.")


def _observe(
    source: str, reader: Reader, rows: Sequence[Row], name: str, operator: str, dtype: str, split: str
) -> Iterator[Observations | str]:
    """One sweep's observations, or why it cannot be used."""
    try:
        device = find_device(name)
    except RuncastError:
        yield f"unknown device {name}"
        return
    if split == "test":  # a source's own test rows would make a comparison with that source unfair
        yield "the source's own test split"
        return
    dtype = dtype.removesuffix("_storage")
    if problem := _unusable(device, dtype):
        yield problem
        return
    timed = [(kernel, _seconds(row, column)) for row in rows for kernel, column in reader(row, operator, dtype)]
    if not timed:
        yield f"unknown operator {operator}"
        return
    table, seconds = KernelTable([kernel for kernel, _ in timed]), np.array([taken for _, taken in timed])
    weights = seconds / (seconds + _SHORT_SECONDS)
    weights *= (_VECTOR_SWEEP_WEIGHT if isinstance(timed[0][0], MemoryBoundKernel) else _SWEEP_WEIGHT) / len(timed)
    software = rows[0].text("software").partition(" ")[0]
    traits = (f"machine={source} {device.name} {operator}", f"setup={source} {software} {type(timed[0][0]).__name__}")
    topics = tuple(table.topics) or ("memory-bound kernels",)
    yield Observations(
        cluster_of(device, Wiring(interconnect=device.link)),  # all in one machine
        table,
        SingleKernels(min(seconds.min(), _SHORT_SECONDS * 2)),
        seconds,
        weights,
        topics,
        traits,
    )


def _unusable(device: Device, dtype: str) -> str:
    if device.calibration is not None:
        return f"{device.name} has no datasheet"
    return "" if dtype in DTYPE_BYTES and device.supports(dtype) else f"{device.name} has no {dtype}"


def _seconds(row: Row, column: str) -> float:
    if (milliseconds := row.number(column)) <= 0:
        raise row.error(f"{column} must be above zero, not {row.text(column)}.")
    return milliseconds / 1e3
