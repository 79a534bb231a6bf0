"""The unflagged rows of data/local, each with its job and the launches of its timed phase."""

import csv
import json
from dataclasses import dataclass, replace
from pathlib import Path

from tables.local_rows import Predictor, Row, is_prompt

import runcast
from runcast.fit.local import LocalRun, launches_of, prior_local_parameters
from runcast.jobs.local.parsing import parse_local_jobs
from runcast.jobs.local.prediction import situation_of
from runcast.step.job import Job
from runcast.step.local import start_local


@dataclass(frozen=True, eq=False)
class Run:
    row: Row
    job: Job
    timed: LocalRun
    phase: str
    rate: float  # measured, in tokens a second
    situation: str
    has_experts: bool


def read_runs(data: Path, cache: Path) -> tuple[list[Run], list[str]]:
    """Also why any row was refused."""
    runs, refusals, prior = [], [], prior_local_parameters()
    for table in sorted(data.glob("*/e2e.csv")):
        configs = json.loads(table.with_name("model_configs.json").read_text(encoding="utf-8"))
        predictor = Predictor(configs, table.parent, cache)
        with table.open(newline="", encoding="utf-8") as file:
            rows = [row for row in csv.DictReader(file) if not row["flag"]]
        for row in rows:
            try:
                jobs = parse_local_jobs(predictor.profile(row["model"]), predictor.device(row), predictor.options(row))
                runs.append(_run(row, replace(jobs[0], local_parameters=prior)))
            except runcast.RuncastError as error:
                refusals.append(f"{row['source']}, {row['model']} on {row['device']}: {error}")
    return runs, refusals


def _run(row: Row, job: Job) -> Run:
    start, phase = start_local(job), "prefill" if is_prompt(row) else "decode"
    generation = start.generation
    tokens = generation.sequences * (generation.prompt_tokens if is_prompt(row) else generation.decode_steps)
    rate = float(row["prompt_tokens_per_s" if is_prompt(row) else "output_tokens_per_s"])
    test = (phase, row["model"], row["backend"])
    timed = LocalRun(launches_of(job, phase), tokens / rate, row["source"], job.device.name, test)
    return Run(row, job, timed, phase, rate, situation_of(start), bool(start.model.experts_per_token))
