"""The measured runs, simulated under any fit."""

import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tables.serving_rows import FIELDS, Predictor, cells, settings

import runcast
from runcast.base.options import take
from runcast.hardware.catalogue import find_device
from runcast.jobs.serving.deployment import Deployment
from runcast.jobs.serving.engines import EngineFit, shipped_fit
from runcast.jobs.serving.fleet import run_load
from runcast.jobs.serving.replica import engine_of, replica_of
from runcast.jobs.serving.simulation import summarise
from runcast.jobs.serving.traffic import Load, Targets, Traffic
from runcast.jobs.simulate import served_trace
from runcast.trace.trace import Trace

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
    trace: Trace
    deployment: Deployment
    traffic: Traffic

    @property
    def layout(self) -> tuple[str, ...]:
        """Rows that differ only in load, GPU or engine stay together."""
        return self.row["model"], self.row["tp"], self.row["pp"]

    @cached_property
    def engine(self) -> str:
        return engine_of(self.deployment, find_device(self.row["device"]), shipped_fit()).label

    @property
    def unexplained(self) -> bool:
        cells = {"table": self.table, **self.row}.items()
        if _SMALL_CACHE.items() <= cells:
            return (self.traffic.load.concurrency or 0) * sum(self.traffic.longest) > _SMALL_CACHE_TOKENS
        return any(each.items() <= cells for each in _UNEXPLAINED)

    def measured(self, column: str) -> float | None:
        return float(self.row[column]) if self.row.get(column) else None

    def simulate(self, fit: EngineFit) -> runcast.Simulation | None:
        """As `runcast.simulate` does, but for its search for the highest rate. None if it cannot run."""
        try:
            replica = replica_of(self.trace, find_device(self.row["device"]), self.deployment, fit)
            served = run_load(replica, self.traffic)
        except runcast.RuncastError:
            return None
        return summarise(replica, self.traffic, served, Targets(), None, None)

    def predicted(self, fit: EngineFit) -> dict[str, float | None]:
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
                    trace, traffic = served_trace(profile, take(Load, predictor.load(row)), {})
                    yield MeasuredRun(path.parent.name, row, trace, take(Deployment, settings(row)), traffic)
