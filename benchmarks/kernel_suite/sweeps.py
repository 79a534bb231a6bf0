"""A table's usable rows, sampled and sorted into sweeps: those of one device, one software and one kind of kernel."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pyarrow.csv

from runcast import RuncastError
from runcast.fit.kernel_tables import Timing, observe_timings
from runcast.fit.observations import Observations
from runcast.hardware.catalogue import find_device
from runcast.hardware.cluster import cluster_of

# The shapes of a sweep lie close together, so a sample says as much as all of them.
SAMPLE_ROWS = 100
# What a full sweep is worth in independent measurements: its rows share one machine and its quirks.
SWEEP_WEIGHT = 12
_MOST_READ_ROWS = 200_000

Row = SimpleNamespace


def existing(path: Path) -> Path:
    if not path.is_file():
        raise RuncastError(f"{path} is missing. Give the data folder that holds kernels/, gpu/ and traces/.")
    return path


def read_rows(path: Path) -> Iterator[Row]:
    """In a fixed random order."""
    table = pyarrow.csv.read_csv(existing(path))
    order = np.random.default_rng(0).permutation(len(table))[:_MOST_READ_ROWS]
    for batch in table.take(order).to_batches(10_000):
        for cells in batch.to_pylist():
            yield Row(**cells)


class Timed(NamedTuple):
    """What a reader makes of a row."""

    label: str  # the kind of kernel, under which it is scored
    timing: Timing
    traits: tuple[str, ...]
    part: object = ""  # rows of one label that are sampled apart
    looped_copies: int = 1  # of the weights, that the timing loop takes in turn; 0 if none stays in the cache


class Table(NamedTuple):
    path: str  # under the data folder; its folder is its origin
    read: Callable[[Row], Iterable[Timed]]  # gives nothing for a row that is left out
    rows: Callable[[Path], Iterable[Row]] = read_rows


class Sweeps(NamedTuple):
    """Observations, with what each row is."""

    origin: str
    seen: Observations
    labels: list[str]
    rows: list[Row]


def read_sweeps(data: Path, table: Table) -> Iterator[Sweeps]:
    samples: dict[tuple[str, tuple[str, ...], int], dict[object, list[tuple[Timed, Row]]]] = defaultdict(dict)
    for row in table.rows(data / table.path):
        if getattr(row, "over_peak", 0) or row.device == "mi308x":  # a cut-down MI300X without a datasheet
            continue
        for timed in table.read(row):
            sweeps = samples[row.device, timed.traits, timed.looped_copies]
            sample = sweeps.setdefault((timed.label, timed.part), [])
            if len(sample) < SAMPLE_ROWS:
                sample.append((timed, row))
    origin = Path(table.path).parent.name.replace("aiconfigurator", "aisimulate")  # one project under two names
    for (name, traits, copies), sweeps in sorted(samples.items()):
        cluster = cluster_of(find_device(name))
        chosen = [each for sample in sweeps.values() for each in sample]
        weights = np.concatenate([np.full(len(each), _row_weight(len(each))) for each in sweeps.values()])
        seen = observe_timings(cluster, [timed.timing for timed, _ in chosen], weights, traits)
        seen.looped_copies = copies
        yield Sweeps(origin, seen, [timed.label for timed, _ in chosen], [row for _, row in chosen])


def _row_weight(rows: int) -> float:
    """A short sweep counts for less than a full one, though for more than its share of the rows."""
    return min(1.0, SWEEP_WEIGHT / (rows * SAMPLE_ROWS) ** 0.5)
