"""All the tables of kernels."""

from pathlib import Path

from runcast.base.progress import progress

from . import amd_rows, attention_layers, nvidia_rows, served_traces
from .sweeps import Sweeps, read_sweeps


def read_all(data: Path) -> list[Sweeps]:
    tables = [*nvidia_rows.tables(data), *attention_layers.TABLES, *amd_rows.TABLES, *served_traces.TABLES]
    found: list[Sweeps] = []
    with progress("reading kernel tables", len(tables)) as advance:
        for table in tables:
            found += read_sweeps(data, table)
            advance(1)
    return found
