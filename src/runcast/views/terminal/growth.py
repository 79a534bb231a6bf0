"""A profile against an earlier one: which totals grew, and in which modules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from runcast.base.errors import RuncastError
from runcast.base.files.documents import read_json
from runcast.base.files.writing import StrPath
from runcast.base.units import format_bytes, format_count
from runcast.trace.summary import Summary
from runcast.trace.trace_file import trace_from
from runcast.views.profile_figures import profile_document
from runcast.views.terminal.console import plain, table

Document = Mapping[str, Any]

# Times are left out: telling a slowdown from noise takes samples, which `runcast results compare` has.
_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "macs": ("MACs", format_count),
    "flops": ("FLOPs", format_count),
    "params": ("Parameters", format_count),
    "bytes_moved": ("Bytes moved", format_bytes),
    "memory_bytes": ("Peak memory", format_bytes),
}
_TOTALS = _FIGURES | {"weights_bytes": ("Stored weights", format_bytes)}


@dataclass(frozen=True, slots=True)
class Growth:
    figure: str
    module: str
    old: int
    new: int

    def exceeds(self, share: float) -> bool:
        return self.new - self.old > self.old * Fraction(f"{share:.12g}")

    def to_dict(self) -> dict[str, Any]:
        increase = self.new / self.old - 1 if self.old else None
        return {"figure": self.figure, "module": self.module, "old": self.old, "new": self.new, "increase": increase}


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
    """Both are what `profile_document` returns."""
    totals, grown = [], []
    for figure in _FIGURES:
        totals.append(Growth(figure, "", old["modules"][""][figure], new["modules"][""][figure]))
        before, after = _own(old["modules"], figure), _own(new["modules"], figure)
        changes = [Growth(figure, path, before.get(path, 0), value) for path, value in after.items()]
        # A total that is over the limit may be made of many modules that are each under it.
        least = 0.0 if totals[-1].exceeds(max_increase) else max_increase
        # The peak moves from layer to layer, so a module's part of it says little unless the peak itself grew.
        if figure != "memory_bytes" or totals[-1].exceeds(max_increase):
            grown += [change for change in changes if change.exceeds(least)]
    sizes = {change.figure: max(change.new, 1) for change in totals}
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
    differing = [
        f"{name} was {old['options'].get(name)} and is {value}"
        for name, value in new["options"].items()
        if old["options"].get(name) != value
    ]
    notes = [f"The workloads differ: {'; '.join(differing)}."] if differing else []
    if new["measured_seconds"] is not None:
        notes.append("Times are not compared here. Use `runcast bench` and `runcast results compare`.")
    return GrowthCheck(max_increase, tuple(totals), tuple(grown), tuple(notes), tuple(unchecked))


def _own(modules: Document, figure: str) -> dict[str, int]:
    own = {path: row[figure] for path, row in modules.items()}
    for path, row in modules.items():
        if path and (parent := path.rpartition(".")[0]) in own:
            own[parent] -= row[figure]
    return own


def comparison_view(comparison: GrowthCheck, baseline: StrPath, top: int) -> list[RenderableType]:
    def cells(change: Growth) -> list[RenderableType]:
        name, show = _TOTALS[change.figure]
        growth = f"{change.new / change.old - 1:+.1%}" if change.old else "new" if change.new else "-"
        style = "red" if change.exceeds(comparison.max_increase) else ""
        return [name, show(change.old), show(change.new), Text(growth, style)]

    totals = table("Total", ">Before", ">After", ">Change")
    for change in comparison.totals:
        totals.add_row(*cells(change))
    view: list[RenderableType] = [Text(plain(f"Against {baseline}"), "bold"), "", totals]
    largest = {change.module: change for change in reversed(comparison.grown)}
    names = list(dict.fromkeys(change.module for change in comparison.grown))
    if names:
        modules = table("Module that grew", "Most in", ">Before", ">After", ">Change")
        for name in names[:top]:
            modules.add_row(Text(plain(name or "(the model itself)")), *cells(largest[name]))
        view += ["", modules]
        if len(names) > top:
            view.append(f"and {len(names) - top} more; --top shows them")
    over = [_TOTALS[change.figure][0] for change in comparison.totals if change.exceeds(comparison.max_increase)]
    limit = f"more than {comparison.max_increase * 100:g}%"
    failures = [f"{', '.join(over)} grew by {limit}"] * bool(over) + list(comparison.unchecked)
    verdict = Text(plain(f"Failed: {'; '.join(failures)}."), "bold red")
    passed = Text(f"Passed: no total grew by {limit}.", "bold green")
    return [*view, "", *(f"Note: {note}" for note in comparison.notes), verdict if failures else passed]
