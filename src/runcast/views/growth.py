"""A profile against an earlier one: which totals grew, and in which modules."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.files.documents import read_json
from runcast.base.files.writing import StrPath
from runcast.results.increase import Growth
from runcast.trace.summary import Summary
from runcast.trace.trace_file import trace_from
from runcast.views.profile_figures import profile_document

Document = Mapping[str, Any]

# Times are left out: telling a slowdown from noise takes samples, which `runcast results compare` has.
_FIGURES = ("macs", "flops", "params", "bytes_moved", "memory_bytes")


@dataclass(frozen=True, slots=True)
class GrowthCheck:
    max_increase: float
    totals: tuple[Growth, ...]
    grown: tuple[Growth, ...]  # modules' own figures, without their children; the largest part of its total first
    notes: tuple[str, ...]
    unchecked: tuple[str, ...]  # why the totals may hide growth

    @property
    def passed(self) -> bool:
        return not self.unchecked and not any(change.exceeds(self.max_increase) for change in self.totals)

    def to_dict(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "max_increase": self.max_increase,
            "totals": [change.to_dict() for change in self.totals],
            "grown": [change.to_dict() for change in self.grown],
            "notes": list(self.notes),
            "unchecked": list(self.unchecked),
        }


def read_baseline(path: StrPath) -> Document:
    """A saved profile, or what `runcast profile --json` printed."""
    document = read_json(path)
    modules = document.get("modules") if isinstance(document, dict) and "format" not in document else None
    if not isinstance(modules, dict):
        return profile_document(Summary(trace_from(document, path)))
    whole = all(
        isinstance(row, dict) and all(type(row.get(key)) is int for key in _FIGURES) for row in modules.values()
    )
    if not whole or "" not in modules or not isinstance(document.get("options"), dict):
        raise RuncastError(f"{path} lacks a profile's figures. Make it with `runcast profile MODEL -o {path}`.")
    return document


def compare(old: Document, new: Document, max_increase: float) -> GrowthCheck:
    """Compares two documents of the kind that `profile_document` returns."""
    totals = [Growth(figure, "", old["modules"][""][figure], new["modules"][""][figure]) for figure in _FIGURES]
    grown = [change for total in totals for change in _grown_modules(old, new, total, max_increase)]
    sizes = {total.figure: max(total.new, 1) for total in totals}
    grown.sort(key=lambda change: (change.old - change.new) / sizes[change.figure])
    unchecked = [
        f"{side} has operators without a formula: {', '.join(map(str, names))}"
        for side, document in (("the baseline", old), ("the model", new))
        if (names := document.get("uncounted"))
    ]
    if type(old.get("weights_bytes")) is int:
        totals.append(Growth("weights_bytes", "", old["weights_bytes"], new["weights_bytes"]))
    elif old["options"].get("quantize") not in (None, new["options"]["quantize"]):
        unchecked.append("the quantisation changed, and the baseline does not say what its weights took")
    return GrowthCheck(max_increase, tuple(totals), tuple(grown), tuple(_notes(old, new)), tuple(unchecked))


def _grown_modules(old: Document, new: Document, total: Growth, max_increase: float) -> list[Growth]:
    is_over = total.exceeds(max_increase)
    # The peak moves from layer to layer, so a module's part of it says little unless the peak itself grew.
    if total.figure == "memory_bytes" and not is_over:
        return []
    before, after = _own(old["modules"], total.figure), _own(new["modules"], total.figure)
    changes = [Growth(total.figure, path, before.get(path, 0), value) for path, value in after.items()]
    # A total that is over the limit may be made of many modules that are each under it.
    least = 0.0 if is_over else max_increase
    return [change for change in changes if change.exceeds(least)]


def _notes(old: Document, new: Document) -> list[str]:
    differing = [
        f"{name} was {old['options'].get(name)} and is {value}"
        for name, value in new["options"].items()
        if old["options"].get(name) != value
    ]
    notes = [f"The workloads differ: {'; '.join(differing)}."] if differing else []
    if new["measured_seconds"] is not None:
        notes.append("Times are not compared here. Use `runcast bench` and `runcast results compare`.")
    return notes


def _own(modules: Document, figure: str) -> dict[str, int]:
    own = {path: row[figure] for path, row in modules.items()}
    for path, row in modules.items():
        if path and (parent := path.rpartition(".")[0]) in own:
            own[parent] -= row[figure]
    return own
