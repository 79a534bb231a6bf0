"""The measured training runs, each lowered once and kept on disk."""

import csv
import json
import pickle
import random
import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from accuracy_suite.fits import in_parallel, kept_file
from tables.training_rows import Predictor, Row, options_of

from runcast import RuncastError
from runcast.base.options import take
from runcast.fit.allocator import MemoryRun
from runcast.hardware.catalogue import find_device
from runcast.hardware.cluster import Cluster, Wiring, cluster_of
from runcast.jobs.parsing import parse_jobs
from runcast.runtimes.caching_allocator import RUNTIME_BYTES, cache_causes
from runcast.runtimes.lower import Lowered, lower
from runcast.runtimes.peak import Memory
from runcast.step.pricing import target_of

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class TrainingRun:
    table: str
    row: Row
    cluster: Cluster
    lowered: Lowered  # without its tensors, and without its launches unless the run is timed
    memory: Memory
    cache_causes: np.ndarray

    def measured(self, column: str) -> float | None:
        return float(self.row[column]) if self.row.get(column) else None

    @property
    def seconds(self) -> float | None:
        return float(self.row["step_ms"]) / 1e3 if is_timed(self.row) else None

    @cached_property
    def memory_run(self) -> MemoryRun:
        reserved_bytes = None
        if shown_gib := self.measured("nvidia_smi_gib"):  # nvidia-smi also counts the runtime
            reserved_bytes = shown_gib * 2**30 - RUNTIME_BYTES
        elif reserved_gib := self.measured("peak_reserved_gib"):
            reserved_bytes = reserved_gib * 2**30
        return MemoryRun(
            table=self.table,
            memory=self.memory,
            cache_causes=self.cache_causes,
            capacity_bytes=self.cluster.device.memory_bytes,
            reserved_bytes=reserved_bytes,
            out_of_memory=self.row["oom"] == "1",
        )


def is_timed(row: Row) -> bool:
    return bool(row["step_ms"] and not row["flag"])


def size_of(row: Row) -> str:
    """One model at several context lengths is one test."""
    return re.sub(r"-pos\d+$", "", row["model"])


class Refusal(NamedTuple):
    table: str
    row: Row
    reason: str


def sampled(items: list[T], most: int) -> list[T]:
    """Always the same ones."""
    return random.Random(0).sample(items, most) if len(items) > most else items


def read_runs(data: Path, cache: Path, jobs: int, sample: int | None) -> tuple[list[TrainingRun], list[Refusal]]:
    """Of every table in the folder. With `sample`, only so many of each table's timed rows."""
    runs, failures = [], []
    for table in sorted(path.parent.name for path in data.glob("*/e2e.csv")):
        with (data / table / "e2e.csv").open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        if sample:
            rows = sampled([row for row in rows if is_timed(row)], sample)
        predictor = Predictor(
            json.loads((data / table / "model_configs.json").read_text(encoding="utf-8")), data / table, cache
        )
        path = kept_file(cache, f"training-{table}")
        known = pickle.loads(path.read_bytes()) if path.exists() else {}
        missing = sorted((row for row in rows if _key(row) not in known), key=lambda row: (_traced(row), _divided(row)))
        groups = [list(alike) for _, alike in groupby(missing, _traced)]
        for found in in_parallel(lambda alike, of=predictor: _lowered(of, alike), groups, jobs, f"lowering {table}"):
            known |= found
        if missing:
            path.write_bytes(pickle.dumps(known))
        for row in rows:
            if isinstance(result := known[_key(row)], str):
                failures.append(Refusal(table, row, result))
                continue
            asked = options_of(row)
            cluster = cluster_of(find_device(asked["on"]), take(Wiring, asked))
            runs.append(TrainingRun(table, row, cluster, *result))
    return runs, failures


def _traced(row: Row) -> tuple[str, ...]:
    return tuple(row.get(name, "") for name in ("model", "seq", "dtype", "lora_rank", "quantize"))


def _divided(row: Row) -> tuple[str, str]:
    return row["micro_batch"], row["tp"]


def _key(row: Row) -> str:
    return repr((row["model"], options_of(row), is_timed(row)))


def _lowered(predictor: Predictor, rows: list[Row]) -> dict[str, tuple | str]:
    found: dict[str, tuple | str] = {}
    for row in rows:
        asked = options_of(row)
        try:
            (job,) = parse_jobs(predictor.profile(row), asked.pop("on"), asked)
            job.check()
            result = lower(job.trace, target_of(job))
            kept = {} if is_timed(row) else {"kernels": (), "schedules": ()}
            found[_key(row)] = replace(result, lifetimes=(), **kept), result.memory, cache_causes(result.lifetimes)
        except RuncastError as error:
            found[_key(row)] = str(error)
    return found
