"""What the process that ran a script answers, beside its trace."""

from dataclasses import dataclass, field
from pathlib import Path

from runcast.sources.emulation.script_job import fields_in
from runcast.trace.trace import MemoryOutlook


@dataclass(slots=True)
class ScriptOutcome:
    error: str | None = None
    needs_torchrun: bool = False
    gave_up_on_memory: bool = False
    asked: list[str] = field(default_factory=list)  # the facts that it read. A device that shares them runs the same
    # Each new high in the bytes on the device before the first step, with the line that reached it.
    setup_highs: list[tuple[int, str]] = field(default_factory=list)
    total_steps_source: str = ""  # or why there is none
    uploaded_bytes: float = 0.0  # of data in one step, whose copies do not block
    steps_seen: int = 0
    saw_last_step: bool = False
    memory_outlook: MemoryOutlook = field(default_factory=MemoryOutlook)
    guarded_bytes: int = 0  # the most memory, if the script would catch an out-of-memory error at that moment


def outcome_in(path: Path) -> ScriptOutcome:
    fields = fields_in(path)
    fields["memory_outlook"] = MemoryOutlook(**fields["memory_outlook"])
    return ScriptOutcome(**fields)
