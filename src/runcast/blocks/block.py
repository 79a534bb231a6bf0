"""A basic block as it comes from any file, and the count of those that were left out or guessed at."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from runcast.base.errors import RuncastError

Message = Any  # a protobuf message, whose class is built at run time

# Sources of these methods read "method: CPU".
BHIVE, MEASURED, PREDICTED = "bhive", "runcast", "runcast prediction"
UNNAMED_CPU = "unnamed"
CONTENDED = "runcast_contended"  # annotates a block that never had a core to itself


@dataclass(slots=True)
class Block:
    code: bytes  # empty where a record holds only canonical instructions
    origin: str  # names the line or record in errors
    cycles: dict[str, float] = field(default_factory=dict)  # per iteration, by source
    record: Message | None = None  # as read from a Gematria file
    annotated: Message | None = None  # the same, from a file of execution annotations
    symbol: str = ""
    address: int | None = None  # in the binary that it is from
    loops: bool = False  # its closing branch led back to its own start

    @property
    def contended(self) -> bool:
        first = self.record.basic_block.canonicalized_instructions[:1] if self.record else ()
        return any(note.name == CONTENDED for each in first for note in each.instruction_annotations)


def cpu_of(source: str) -> str:
    method, _, details = source.partition(":")
    return details.strip() if method in (BHIVE, MEASURED, PREDICTED) and details.strip() else source


def sources_for(block: Block, cpu: str | None) -> list[str]:
    """The block's sources that are about this CPU, or else mention it."""
    if cpu is None:
        return list(block.cycles)
    exact = [source for source in block.cycles if cpu.casefold() in (source.casefold(), cpu_of(source).casefold())]
    return exact or [source for source in block.cycles if cpu.casefold() in source.casefold()]


@dataclass(slots=True)
class Tally:
    """What a command has to own up to."""

    lenient: bool = False
    counts: Counter[str] = field(default_factory=Counter)  # blocks left out, by reason
    reencoded: int = 0
    per_100: set[str] = field(default_factory=set)  # the sources whose timings were found to be per 100 iterations
    extrapolated: int = 0

    def invalid(self, origin: str, error: RuncastError) -> None:
        if not self.lenient:
            raise RuncastError(f"{origin}: {error} Pass --skip-invalid to leave out such blocks.") from None
        self.counts["invalid"] += 1

    def summary(self) -> str:
        """A remark in brackets with a leading space, or nothing."""
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.counts.most_common())
        return f" (left out: {reasons})" if reasons else ""
