"""The measured runs, simulated under any fit."""

import csv
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tables.serving_rows import FIELDS, Predictor, cells, settings, weights_format

import runcast
from runcast.fit.serving import Benchmarked
from runcast.fit.serving_memory import LoggedMemory
from runcast.fit.typical_steps import RunFigures, typical_steps
from runcast.jobs.serving.fleet import Served, run_load
from runcast.jobs.serving.needed_settings import replica_for
from runcast.jobs.serving.replica import Replica, replica_of
from runcast.jobs.serving.simulation import summarise
from runcast.jobs.serving.traffic import Targets, Traffic
from runcast.jobs.simulate import parse_serving_jobs
from runcast.runtimes.serving_fit import ServingFit
from runcast.step.job import Job
from runcast.step.serving import interval_kind, serving_of

_SAME_ORIGIN = {"inferencex-2026": "inferencex"}  # one harness on the same machines
# Unflagged rows that their stated settings cannot explain. They are scored, but nothing is fitted on them.
_UNEXPLAINED = (
    # 512 requests at once, with a time per token that 100 would not reach.
    {"table": "inferencex", "engine_version": "0.11.2"},
    # Prompts go over twice as fast as under SGLang on the same GPU, as if a prefix cache held them.
    {"table": "aiconfigurator", "engine": "vllm", "device": "h200-sxm"},
    # Both engines run at half the speed of the same model on this GPU in aiconfigurator's table.
    {"table": "gpustack", "model": "qwen3-32b", "device": "h100-sxm"},
)
# Throughput stops growing as if the cache ended here, which is a quarter of the room that the weights leave.
_SMALL_CACHE, _SMALL_CACHE_TOKENS = {"table": "dstack", "device": "h100-sxm"}, 70_000


class _Simulated(NamedTuple):
    replica: Replica
    served: Served
    summary: runcast.Simulation


@dataclass(frozen=True, eq=False)
class MeasuredRun:
    table: str
    row: dict[str, str]
    job: Job
    traffic: Traffic
    architecture: str  # the type of its model, which a model's later releases share

    @property
    def origin(self) -> str:
        return _SAME_ORIGIN.get(self.table, self.table)

    @property
    def series(self) -> tuple[str, ...]:
        """The rows of one differ only in load."""
        return tuple(self.row[name] for name in ("model", "tp", "pp", "device", "engine", "engine_version", "quantize"))

    @cached_property
    def interval_kind(self) -> str:
        return interval_kind(self.job, serving_of(self.job).model)

    @property
    def unexplained(self) -> bool:
        cells = {"table": self.table, **self.row}.items()
        if _SMALL_CACHE.items() <= cells:
            return (self.traffic.load.concurrency or 0) * sum(self.traffic.longest) > _SMALL_CACHE_TOKENS
        return any(each.items() <= cells for each in _UNEXPLAINED)

    def measured(self, column: str) -> float | None:
        return float(self.row[column]) if self.row.get(column) else None

    def predicted(self, fit: ServingFit) -> dict[str, float | None]:
        simulated = self._simulate(fit)
        return cells(simulated.summary) if simulated else dict.fromkeys(FIELDS)

    def benchmarked(self, fit: ServingFit) -> Benchmarked | None:
        """For the fit of the engines' costs. None if it cannot run."""
        if (simulated := self._simulate(fit)) is None:
            return None
        measured = RunFigures(
            tpot_seconds=(self.measured("tpot_ms") or math.nan) / 1e3,
            ttft_seconds=(self.measured("ttft_ms") or math.nan) / 1e3,
            output_tokens_per_second=self.measured("output_tokens_per_s") or math.nan,
        )
        return Benchmarked(typical_steps(*simulated), measured, self.origin, self.series)

    def logged_memory(self, fit: ServingFit) -> LoggedMemory:
        """For the fit of the engines' memory."""
        replica = replica_of(replace(self.job, serving_fit=fit))
        return LoggedMemory(replica, self.measured("kv_cache_tokens"), self.measured("cuda_graphs_gib"))

    def _simulate(self, fit: ServingFit) -> _Simulated | None:
        """As `runcast.simulate` does, but for its search for the highest rate. None if it cannot run."""
        try:
            replica = replica_for(replace(self.job, serving_fit=fit), self.traffic)
            served = run_load(replica, self.traffic)
        except runcast.RuncastError:
            return None
        return _Simulated(replica, served, summarise(replica, self.traffic, served, Targets(), None))


def read_runs(folder: Path, cache: Path, files: Sequence[str] = ("e2e.csv", "kv_cache.csv")) -> Iterator[MeasuredRun]:
    """Without the flagged rows."""
    for path in sorted(path for file in files for path in folder.glob(f"*/{file}")):
        predictor = Predictor(
            json.loads(path.with_name("model_configs.json").read_text(encoding="utf-8")), path.parent, cache
        )
        with path.open(newline="", encoding="utf-8") as file:
            rows = [row for row in csv.DictReader(file) if not row.get("flag")]
        # Rows that share a table of steps come one after another.
        for row in sorted(
            rows, key=lambda row: [row[name] for name in ("model", "quantize", "tp", "device", "engine")]
        ):
            profile = predictor.profile(row["model"], row["dtype"], weights_format(row))
            (job,), traffic = parse_serving_jobs(profile, row["device"], settings(row) | predictor.load(row))
            yield MeasuredRun(path.parent.name, row, job, traffic, predictor.configs[row["model"]]["model_type"])
