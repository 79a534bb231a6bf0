"""What the process that runs a script is asked. It crosses in a file, as JSON."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from runcast.base.errors import RuncastError

JOB_FILE, OUTCOME_FILE, TRACE_FILE = "job.json", "outcome.json", "trace.json"
GAVE_UP_ON_MEMORY = "It did not get over running out of memory."
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
FIRST_VARIABLE = "RUNCAST_FIRST_PROCESS"  # is set for a Python process that is the whole command


class GaveUpOnMemory(RuncastError):
    """The script was given an out-of-memory error, and took no step after it."""


class GpuCount(NamedTuple):
    gpus: int
    node_gpus: int

    @property
    def nodes(self) -> int:
        return -(-self.gpus // self.node_gpus)

    def __str__(self) -> str:
        gpus = "1 GPU" if self.gpus == 1 else f"{self.gpus:,} GPUs"
        return gpus if self.nodes == 1 else f"{gpus} on {self.nodes:,} nodes"


@dataclass(frozen=True, slots=True)
class ScriptJob:
    """A command, whose first word is `script`. Each Python process in it gets a copy with its own program and GPUs."""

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
    python: str | None = None  # another environment's
    # What the user's options said of the GPUs. The command may state the rest.
    given_gpus: bool = False
    given_nodes: int | None = None
    given_node_gpus: int | None = None
    most_gpus: int = 2**31
    runs_steps_in_full: bool = False  # those that only run a model, and whose files a later step needs

    @property
    def name(self) -> str:
        return self.script if self.is_module else Path(self.script).name

    @property
    def title(self) -> str:
        """The command, for a message."""
        return f"`{' '.join([self.script, *self.args[:2]])}{' ...' if self.args[2:] else ''}`"


def job_in(scratch: Path) -> ScriptJob:
    return ScriptJob(**fields_in(scratch / JOB_FILE))


def rank_variables(count: GpuCount) -> dict[str, str]:
    """What torchrun sets for rank 0."""
    values = {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"), 0),
        **dict.fromkeys(("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), 0),
        **{"WORLD_SIZE": count.gpus, "ROLE_WORLD_SIZE": count.gpus, "LOCAL_WORLD_SIZE": count.node_gpus},
        **{"GROUP_WORLD_SIZE": count.nodes, "ROLE_NAME": "default", "TORCHELASTIC_RUN_ID": "none"},
        **{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500},
    }
    return {name: str(value) for name, value in values.items()}


def save(value: Any, path: Path) -> None:
    path.write_text(json.dumps(asdict(value)), encoding="utf-8")


def fields_in(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text(encoding="utf-8")))
