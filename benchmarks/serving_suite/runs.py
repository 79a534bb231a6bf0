"""The measured runs, simulated under any fit."""

import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from tables.serving_rows import FIELDS, Predictor, cells, settings

import runcast
from runcast.jobs.serving.fleet import run_load
from runcast.jobs.serving.replica import replica_of
from runcast.jobs.serving.simulation import summarise
from runcast.jobs.serving.traffic import Targets, Traffic
from runcast.jobs.simulate import parse_serving_jobs
from runcast.runtimes.serving_fit import ServingFit
from runcast.step.job import Job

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


@dataclass(frozen=True, eq=False)
class MeasuredRun:
    table: str
    row: dict[str, str]
    job: Job
    traffic: Traffic

    @property
    def layout(self) -> tuple[str, ...]:
        """Rows that differ only in load, GPU or engine stay together."""
        return self.row["model"], self.row["tp"], self.row["pp"]

    @cached_property
    def engine(self) -> str:
        return self.job.engine.facts.label

    @property
    def unexplained(self) -> bool:
        cells = {"table": self.table, **self.row}.items()
        if _SMALL_CACHE.items() <= cells:
            return (self.traffic.load.concurrency or 0) * sum(self.traffic.longest) > _SMALL_CACHE_TOKENS
        return any(each.items() <= cells for each in _UNEXPLAINED)

    def measured(self, column: str) -> float | None:
        return float(self.row[column]) if self.row.get(column) else None

    def simulate(self, fit: ServingFit) -> runcast.Simulation | None:
        """As `runcast.simulate` does, but for its search for the highest rate. None if it cannot run."""
        try:
            replica = replica_of(replace(self.job, serving_fit=fit))
            served = run_load(replica, self.traffic)
        except runcast.RuncastError:
            return None
        return summarise(replica, self.traffic, served, Targets(), None)

    def predicted(self, fit: ServingFit) -> dict[str, float | None]:
        simulation = self.simulate(fit)
        return cells(simulation) if simulation else dict.fromkeys(FIELDS)


def read_runs(folder: Path, cache: Path) -> Iterator[MeasuredRun]:
    """Without the flagged rows."""
    for path in sorted([*folder.glob("*/e2e.csv"), *folder.glob("*/kv_cache.csv")]):
        predictor = Predictor(json.loads(path.with_name("model_configs.json").read_text()), path.parent, cache)
        with path.open(newline="") as file:
            for row in csv.DictReader(file):
                if not row.get("flag"):
                    profile = predictor.profile(row["model"], row["dtype"], row["quantize"])
                    (job,), traffic = parse_serving_jobs(profile, row["device"], settings(row) | predictor.load(row))
                    yield MeasuredRun(path.parent.name, row, job, traffic)
