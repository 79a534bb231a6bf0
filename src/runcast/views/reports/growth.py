"""A profile's report, with its comparison to an earlier profile."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from runcast.base.units import format_apart, format_bytes, format_count
from runcast.results.increase import Growth
from runcast.views.growth import GrowthCheck
from runcast.views.report import Later, Report, Span, Table, Text, table

_NAMES = {
    "macs": "MACs",
    "flops": "FLOPs",
    "params": "Parameters",
    "bytes_moved": "Bytes moved",
    "memory_bytes": "Peak memory",
    "weights_bytes": "Stored weights",
}
_MODULES_SHOWN = 20
_MODULES_NAMED = 5  # without --verbose


def with_growth(report: Report, check: GrowthCheck, baseline: str, top: int | None) -> Report:
    """The comparison is then the answer, and the profile's own tables are details."""
    details = [
        section if isinstance(section, Later) else replace(section, is_detail=True) for section in report.sections
    ]
    return replace(
        report,
        verdict=_verdict(check, baseline),
        sections=[*_tables(check, baseline, top or _MODULES_SHOWN), *details],
        notes=[*check.notes, *report.notes],
        document=lambda: report.document() | {"against": check.to_dict()},
    )


def _tables(check: GrowthCheck, baseline: str, top: int) -> Iterator[Table | Text]:
    totals = [_cells(change, check) for change in check.totals]
    yield table(["Total", ">Before", ">After", ">Change"], totals, title=f"Against {baseline}")
    largest: dict[str, Growth] = {}
    for change in check.grown:
        largest.setdefault(change.module, change)
    if not largest:
        return
    rows = [[name or "(the model itself)", *_cells(change, check)] for name, change in largest.items()][:top]
    in_words = [
        f"{module}: {figure} went from {old} to {new}." for module, figure, old, new, _ in rows[:_MODULES_NAMED]
    ]
    if len(largest) > len(in_words):
        in_words.append(f"In all, {len(largest)} modules grew.")
    headers = ["Module that grew", "Most in", ">Before", ">After", ">Change"]
    yield table(headers, rows, title="Where it grew", in_words=in_words)
    if len(largest) > top:
        yield Text(lines=[f"{len(largest) - top} more modules grew; --top shows them."], is_detail=True)


def _cells(change: Growth, check: GrowthCheck) -> list[str | Span]:
    show = format_bytes if "bytes" in change.figure else format_count
    return [
        _NAMES[change.figure],
        *before_and_after(show, change, check.max_increase),
        change_cell(change, check.max_increase),
    ]


def before_and_after(show: Callable[..., str], change: Growth, max_increase: float) -> tuple[str, str]:
    """Figures that fail a check never read the same."""
    if change.exceeds(max_increase):
        return format_apart(show, change.old, change.new)
    return show(change.old), show(change.new)


def change_cell(change: Growth, max_increase: float) -> str | Span:
    if not change.old:
        growth = "new" if change.new else "-"
    elif change.exceeds(max_increase):
        growth, _ = format_apart(_percentage, change.new / change.old - 1, max_increase)
    else:
        growth = _percentage(change.new / change.old - 1)
    return Span(growth, style="bad") if change.exceeds(max_increase) else growth


def _percentage(share: float, digits: int = 3) -> str:
    return f"{share:+.{digits - 2}%}"


def _verdict(check: GrowthCheck, baseline: str) -> str:
    limit = f"more than {check.max_increase * 100:g}%"
    if check.passed:
        return f"Passed: no total grew by {limit} since {baseline}."
    failures = list(check.unchecked)
    if over := [_NAMES[change.figure] for change in check.totals if change.exceeds(check.max_increase)]:
        failures.insert(0, f"{', '.join(over)} grew by {limit} since {baseline}")
    return f"Failed: {'; '.join(failures)}."
