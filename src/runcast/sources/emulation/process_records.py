"""What the processes of one command leave in its scratch folder, for each other and for runcast."""

import json
import os
import signal
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

from runcast.sources.emulation.script_job import fields_in, save

_RECORD_FILE = "record.json"


class Journal:
    """Values by kind, such as "note" and "asked", which any process can add."""

    def __init__(self, scratch: Path) -> None:
        self._file = scratch / "journal.jsonl"

    def add(self, kind: str, value: Any) -> None:
        with self._file.open("a", encoding="utf-8") as file:
            file.write(json.dumps([kind, value]) + "\n")

    def values(self, kind: str) -> list[Any]:
        lines = self._file.read_text(encoding="utf-8").split("\n")[:-1] if self._file.exists() else []
        return list(dict.fromkeys(value for each, value in map(json.loads, lines) if each == kind))


@dataclass(slots=True)
class ProcessRecord:
    """A Python process that was given a GPU, or that failed. Its outcome and its trace lie beside the record.

    `state` is "running", or says how it ended: "final" if it trained or must end the command, "answered" if it only
    ran a model, "idle" if it did neither, or "failed".
    """

    name: str
    gpus: int
    node_gpus: int
    is_snippet: bool  # as of `python -c`, whose failure is often just the answer to a question
    state: str = "running"
    failure: str = ""  # of one that had no GPU, and so has no outcome
    is_cut_short: bool = False  # before the script's own end, or by skipping through its loops
    pid: int = field(default_factory=os.getpid)
    started_seconds: float = field(default_factory=monotonic)

    def folder(self, scratch: Path) -> Path:
        return scratch / "processes" / str(self.pid)

    def save(self, scratch: Path, state: str) -> None:
        self.state, folder = state, self.folder(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        save(self, folder / "next.json")
        os.replace(folder / "next.json", folder / _RECORD_FILE)
        if state == "failed":
            Journal(scratch).add("failed", self.pid)


def records_in(scratch: Path) -> list[ProcessRecord]:
    """In the order in which they started."""
    records = (ProcessRecord(**fields_in(path)) for path in scratch.glob(f"processes/*/{_RECORD_FILE}"))
    return sorted(records, key=lambda record: record.started_seconds)


def is_emulation_running(scratch: Path, *, since_seconds: float = 0.0) -> bool:
    later = (each for each in records_in(scratch) if each.started_seconds > since_seconds)
    return any(each.state == "running" and _exists(each.pid) for each in later)


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def end_command(scratch: Path) -> None:
    """Has all of it ended. Until then this process stays, so that no shell goes on to its next line."""
    (supervisor,) = Journal(scratch).values("supervisor")
    if os.getppid() != supervisor:
        os.kill(supervisor, signal.SIGUSR1)
        while True:
            signal.pause()
