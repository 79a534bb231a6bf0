"""What the process that runs a script is asked. It crosses in a file, as JSON."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from runcast.base.errors import RuncastError

JOB_FILE, OUTCOME_FILE, TRACE_FILE = "job.json", "outcome.json", "trace.json"
GAVE_UP_ON_MEMORY = "It did not get over running out of memory."
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class GaveUpOnMemory(RuncastError):
    """The script was given an out-of-memory error, and took no step after it."""


@dataclass(frozen=True, slots=True)
class ScriptJob:
    script: str
    is_module: bool
    args: list[str]
    gpus: int
    node_gpus: int
    gpu: dict[str, Any]  # the facts that the script can ask about its device
    steps: int | None  # to record after the first
    timeout_seconds: float
    allow_network: bool = False
    allow_weak_isolation: bool = False
    memory_limit_bytes: int | None = None  # past it, code that is ready for an out-of-memory error gets one

    @property
    def name(self) -> str:
        return self.script if self.is_module else Path(self.script).name


def save(value: Any, path: Path) -> None:
    path.write_text(json.dumps(asdict(value)), encoding="utf-8")


def fields_in(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text(encoding="utf-8")))
