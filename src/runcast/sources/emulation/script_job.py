"""What the process that runs a script is asked, and what it answers. Both cross in files, as JSON."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from runcast.base.errors import RuncastError
from runcast.trace.trace import MemoryOutlook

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


@dataclass(slots=True)
class ScriptOutcome:
    error: str | None = None
    needs_torchrun: bool = False
    gave_up_on_memory: bool = False
    asked: list[str] = field(default_factory=list)  # the facts that it read. A device that shares them runs the same
    # Each new high in the bytes on the device before the first step, with the line that reached it.
    setup_highs: list[tuple[int, str]] = field(default_factory=list)
    total_steps_source: str = ""  # or why there is none
    uploaded_bytes: float = 0.0  # of data, in one step
    steps_seen: int = 0
    saw_last_step: bool = False
    memory_outlook: MemoryOutlook = field(default_factory=MemoryOutlook)
    guarded_bytes: int = 0  # the most memory, if the script would catch an out-of-memory error at that moment


def save(value: ScriptJob | ScriptOutcome, path: Path) -> None:
    path.write_text(json.dumps(asdict(value)), encoding="utf-8")


def fields_in(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text(encoding="utf-8")))


def outcome_in(path: Path) -> ScriptOutcome:
    fields = fields_in(path)
    fields["memory_outlook"] = MemoryOutlook(**fields["memory_outlook"])
    return ScriptOutcome(**fields)
