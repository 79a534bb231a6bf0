"""Timing a whole workload in several fresh processes, to give one record."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.options import positive
from runcast.base.timing.cores import thread_environment
from runcast.base.timing.noise import noise_warning
from runcast.base.timing.samples import Samples
from runcast.hardware.host import describe_host
from runcast.measure.bench.subject import Subject
from runcast.measure.campaign.outcomes import Outcome
from runcast.measure.campaign.worker import Worker, WorkerSpec
from runcast.results.benchmark_record import Record, parse_record
from runcast.results.comparison import is_settled
from runcast.results.matching import stated_options
from runcast.results.privacy import without_own_names
from runcast.trace.workload_options import Options

PROCESSES = 5

_STEPS = {
    "forward": "one forward pass without gradients",
    "train": "one training step: forward, loss, backward, {optimizer}clearing the gradients",
    "generate": "one call of generate(): the prompt and all new tokens",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Effort:
    processes: int | None  # None: `PROCESSES`, and up to as many again while the fastest ones disagree
    seconds: float  # of samples, in each process
    timeout_seconds: float  # for each process

    def __post_init__(self) -> None:
        if self.processes is not None:
            positive("processes", self.processes)
        if not 0 < self.seconds < self.timeout_seconds < math.inf:
            raise RuncastError("the time to sample must be more than zero, and less than the time limit (--timeout).")

    @property
    def most_processes(self) -> int:
        return self.processes or 2 * PROCESSES


@dataclass(frozen=True, slots=True)
class Case:
    subject: Subject
    options: Options
    threads: int
    device: str | None

    def __post_init__(self) -> None:
        if self.options.quantize not in (None, "none"):
            raise RuncastError(
                "runcast predicts quantized models, but does not run them. Benchmark one from a factory."
            )


def run_case(case: Case, effort: Effort, advance: Callable[[int], None], *, replay_of: str | None = None) -> Record:
    """One process after another, so that they do not slow each other. The first failure ends the case."""
    started = datetime.now(UTC).isoformat()
    task = {
        "model": case.subject.source,
        "options": case.options.to_dict(),
        "threads": case.threads,
        "device": case.device,
        "seconds": effort.seconds,
    }
    spec = WorkerSpec(
        f"{__package__}.bench_worker:time_workload", effort.timeout_seconds, thread_environment(case.threads)
    )
    outcomes: list[Outcome] = []
    least = effort.processes or PROCESSES
    while len(outcomes) < least or (len(outcomes) < effort.most_processes and _disturbed(outcomes)):
        with closing(Worker(spec)) as worker:
            outcomes.append(worker.run(("bench", task)))
        if outcomes[-1].failure:
            break
        if refusal := outcomes[-1].value.get("refused"):
            raise RuncastError(refusal)
        advance(1)
    advance(effort.most_processes - sum(not outcome.failure for outcome in outcomes))
    values = _describe(case, outcomes)
    if replay_of:
        values["details"]["replay_of"] = replay_of
    return parse_record({**values, "measured_at": started})


def _disturbed(outcomes: list[Outcome]) -> bool:
    return not is_settled([min(outcome.value["seconds"]) for outcome in outcomes])


def _describe(case: Case, outcomes: list[Outcome]) -> dict[str, Any]:
    last = outcomes[-1]
    runs: list[Mapping[str, Any]] = [] if last.failure else [outcome.value for outcome in outcomes]
    run = runs[0] if runs else {}
    options = Options.from_dict(run["options"]) if run else case.options
    host = dict(last.host or describe_host().to_dict())
    versions = {**host.pop("libraries"), **run.get("versions", {})}
    kind = run.get("device") or case.device
    return {
        "source": "runcast",
        "model": case.subject.name,
        "device": run.get("device_name") or _device_name(kind, host),
        "status": "failed" if last.failure else "ok",
        "error": without_own_names(f"{last.failure}: {last.detail}")[:2000] if last.failure else "",
        "timed": _timed(options) if runs else "",
        "options": stated_options(options),
        "choices": {"library": "PyTorch eager", "threads": case.threads, **({"device": kind} if kind else {})},
        "host": host,
        "versions": versions,
        "samples_seconds": [seconds for each in runs for seconds in each["seconds"]],
        "samples_per_process": [len(each["seconds"]) for each in runs],
        "details": {**case.subject.details, **({"params": run["params"]} if run else {})},
        "notes": [] if last.failure else _notes(outcomes),
    }


def _notes(outcomes: list[Outcome]) -> list[str]:
    runs = [outcome.value for outcome in outcomes]
    notes = [*runs[0].get("notes", ()), noise_warning(Samples(tuple(run["seconds"])) for run in runs)]
    if len(runs) == 1:
        notes.append("One process cannot show how much runs vary, so `compare` cannot test this record alone.")
    elif _disturbed(outcomes):
        notes.append("Even the fastest processes disagree, so `compare` may miss a change. Is the machine busy?")
    return [without_own_names(note) for note in notes if note]


def _device_name(kind: str | None, host: Mapping[str, Any]) -> str:
    if kind in (None, "cuda") and host["gpus"]:
        return str(host["gpus"][0]["name"])
    return str(host["cpu"]["name"]) + ("" if kind in (None, "cpu") else f" ({kind})")


def _timed(options: Options) -> str:
    step = _STEPS[options.mode].format(optimizer="" if options.optimizer == "none" else f"{options.optimizer}, ")
    return f"{step}; wall time until the device has finished, after warm-up, with the inputs already on the device"
