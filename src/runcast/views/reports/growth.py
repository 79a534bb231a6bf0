"""A profile's report, with its comparison to an earlier profile."""

from collections.abc import Iterator
from dataclasses import replace

from runcast.base.units import format_bytes, format_count
from runcast.results.increase import Growth
from runcast.views.growth import GrowthCheck
from runcast.views.report import Later, Report, Section, Span, Text, table

_NAMES = {
    "macs": "MACs",
    "flops": "FLOPs",
    "params": "Parameters",
    "bytes_moved": "Bytes moved",
    "memory_bytes": "Peak memory",
    "weights_bytes": "Stored weights",
}
_MODULES_SHOWN = 20


def with_growth(report: Report, check: GrowthCheck, baseline: str, top: int | None) -> Report:
    """The comparison ends the terminal's output, where a log is read first, and begins a page."""
    return replace(
        report,
        sections=[Later(lambda: _sections(check, baseline, top or _MODULES_SHOWN)), *report.sections],
        document=lambda: report.document() | {"against": check.to_dict()},
    )


def _sections(check: GrowthCheck, baseline: str, top: int) -> Iterator[Section]:
    totals = [_cells(change, check) for change in check.totals]
    yield table(["Total", ">Before", ">After", ">Change"], totals, title=f"Against {baseline}")
    largest: dict[str, Growth] = {}
    for change in check.grown:
        largest.setdefault(change.module, change)
    if largest:
        rows = [[name or "(the model itself)", *_cells(change, check)] for name, change in largest.items()]
        yield table(["Module that grew", "Most in", ">Before", ">After", ">Change"], rows[:top])
    remarks = [f"Note: {note}" for note in check.notes]
    if len(largest) > top:
        remarks.insert(0, f"{len(largest) - top} more modules grew; --top shows them.")
    yield Text(lines=[*remarks, _verdict(check)])


def _cells(change: Growth, check: GrowthCheck) -> list[str | Span]:
    show = format_bytes if "bytes" in change.figure else format_count
    return [_NAMES[change.figure], show(change.old), show(change.new), change_cell(change, check.max_increase)]


def change_cell(change: Growth, max_increase: float) -> str | Span:
    growth = _growth_text(change)
    return Span(growth, style="bad") if change.exceeds(max_increase) else growth


def _growth_text(change: Growth) -> str:
    if change.old:
        return f"{change.new / change.old - 1:+.1%}"
    return "new" if change.new else "-"


def _verdict(check: GrowthCheck) -> Span:
    limit = f"more than {check.max_increase * 100:g}%"
    if check.passed:
        return Span(f"Passed: no total grew by {limit}.", style="good")
    failures = list(check.unchecked)
    if over := [_NAMES[change.figure] for change in check.totals if change.exceeds(check.max_increase)]:
        failures.insert(0, f"{', '.join(over)} grew by {limit}")
    return Span(f"Failed: {'; '.join(failures)}.", style="bad")
