"""Running tasks as a campaign, and turning their outcomes into a recording's rows."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from runcast.base.errors import RuncastError
from runcast.base.timing.cores import check_threads
from runcast.base.timing.noise import noise_warning
from runcast.base.timing.samples import Samples
from runcast.measure.campaign.journal import read_outcomes
from runcast.measure.campaign.outcomes import Outcome, Task
from runcast.measure.campaign.runner import run_campaign
from runcast.measure.device_clocks import find_torch_device
from runcast.measure.operators.distinct import describe_call
from runcast.measure.recordings import Measurement
from runcast.step.costs.calibrated.stored import decode_kernel
from runcast.trace.trace_file import call_from

Payload = Mapping[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class Where:
    """The device and the workers that run the measurements."""

    torch_device: str
    threads: int
    workers: int | None = None
    scheduler: str | None = None
    timeout_seconds: float = 120.0

    @property
    def cpu(self) -> bool:
        return self.torch_device == "cpu"


def choose_where(torch_device: str | None, threads: int | None, **others: Any) -> Where:
    """A cluster's machines may differ from this one, so what is asked of them is not checked here."""
    if others.get("scheduler") is not None:
        if threads is not None and threads < 1:
            raise RuncastError(f"threads must be at least 1, not {threads}.")
        return Where(torch_device=(torch_device or "cpu").strip().lower(), threads=threads or 1, **others)
    return Where(torch_device=str(find_torch_device(torch_device)), threads=check_threads(threads), **others)


def run_tasks(
    payloads: Iterable[Payload],
    journal: Path,
    where: Where,
    *,
    label: str,
    identity: object,
    total: int,
    weight: Callable[[Payload], int] = lambda payload: 1,
) -> int:
    """Each payload also holds the `seconds` to spend on it. Gives the weight that earlier runs had done."""
    settings = {"torch_device": where.torch_device, "threads": where.threads}

    def tasks() -> Iterator[Task]:
        for payload in payloads:
            # The key describes the row in full, so that a failed task still has one.
            yield json.dumps(_description(payload)), {**payload, **settings}

    return run_campaign(
        "runcast.measure.worker_tasks:measure",
        tasks(),
        journal,
        label=label,
        identity=_digest([identity, settings]),
        total=total,
        weight=weight,
        workers=where.workers,
        threads=where.threads,
        gpus=max(1, torch.cuda.device_count()) if where.torch_device == "cuda" else 0,
        scheduler=where.scheduler,
        timeout_seconds=where.timeout_seconds,
    )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _description(payload: Payload) -> dict[str, Any]:
    if "call" not in payload:
        described = {key: value for key, value in payload.items() if key not in ("seconds", "network", "model")}
        return {**described, "operator": Path(payload["operator"]).name, "task": _digest(payload["operator"])}
    described = describe_call(call_from(payload["call"]), payload["phase"], visit=payload.get("visit", 1))
    return {**described, "task": _digest([payload["call"], payload["tf32"]])}


def read_measurements(journal: Path, where: Where) -> list[Measurement]:
    return [row for outcome in read_outcomes(journal) for row in rows_from(outcome, where)]


def rows_from(outcome: Outcome, where: Where) -> list[Measurement]:
    """The task's own row, if it was timed or failed, and those of the operators timed inside it."""
    whole = {**json.loads(outcome.key), **(outcome.value or {})}
    own = [whole] if outcome.failure or "samples_seconds" in whole else []
    return [
        Measurement(
            **{name: row[name] for name in ("operator", "dtype", "parameters")},
            **{name: whole[name] for name in ("device", "memory_bytes", "fresh_byte_seconds") if name in whole},
            which=row["pass"],
            between=row.get("between", {}),
            samples_seconds=tuple(row.get("samples_seconds", ())),
            pace_seconds=tuple(row.get("pace_seconds", ())),
            failure=outcome.failure or "",
            detail=outcome.detail or row.get("detail", ""),
            kernels=tuple((decode_kernel(kernel), kernel["count"]) for kernel in row.get("kernels", ())),
            host=outcome.host or {},
            worker=outcome.worker,
            torch_device=where.torch_device.partition(":")[0],
            threads=where.threads,
        )
        for row in (*own, *whole.get("inside", ()))
    ]


def measurement_notes(measurements: Sequence[Measurement]) -> list[str]:
    """What the user should know before trusting the rows."""
    notes = []
    for failure, count in Counter(each.failure for each in measurements if each.failure).items():
        first = next(each for each in measurements if each.failure == failure)
        notes.append(f"{count} of {len(measurements)} failed ({failure}). The first, {first.operator}: {first.detail}")
    if untraced := [each for each in measurements if each.samples_seconds and not each.kernels]:
        notes.append(f"{len(untraced)} rows launch no kernel that runcast can see, so fits leave them out.")
    # The shortest calls jitter on any machine, and weigh little in any model.
    timings = [Samples(each.samples_seconds) for each in measurements if each.samples_seconds and each.seconds > 1e-4]
    return [*notes, *filter(None, [noise_warning(timings)])]
