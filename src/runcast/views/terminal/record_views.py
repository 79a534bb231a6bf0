"""Terminal views of records, comparisons and replays."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich.table import Table

from runcast.results.benchmark_record import SHORT_ID, Record
from runcast.views import record_text as text
from runcast.views.terminal.console import plain, show, table

if TYPE_CHECKING:
    from runcast.results.comparison import Comparison

PUBLISHED_NOTE = "* The source gives only its published percentile, not the median."

_LAYERS_SHOWN = 10


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> Table:
    result = table(*headers, title=title)
    for column in result.columns:
        column.no_wrap = column.justify == "right" or column.header == "Id"
    for row in rows:
        result.add_row(*map(plain, row))
    return result


def show_records(records: Sequence[Record]) -> None:
    def row(record: Record) -> list[str]:
        timed = record.status == "ok"
        workload = "\n".join(filter(None, [record.model, text.workload_text(record)]))
        figures = [text.latency_text(record), text.rate_text(record)] if timed else [record.status, ""]
        return [f"{record.id[:SHORT_ID]}\n{record.source[:SHORT_ID]}", workload, record.device, *figures]

    rows = [row(record) for record in records]
    show(_table(("Id", "Workload", "Device", ">Median", ">Rate"), rows))
    if any(cells[3].endswith("*") for cells in rows):
        show(PUBLISHED_NOTE)


def show_record(record: Record, labels: Sequence[str] = ()) -> None:
    show(f"{record.model} on {record.device}")
    lines = [
        record.error and f"{record.status.capitalize()}: {record.error}",
        record.timed and f"Timed: {record.timed}.",
    ]
    show(*filter(None, lines), *(f"Note: {note}" for note in record.notes))
    groups = {"Time": text.figures(record), **text.facts(record)}
    groups["Record"] += [("labels", ", ".join(labels))] if labels else []
    for title, rows in groups.items():
        if rows:
            view = _table((title, ""), rows)
            view.columns[0].min_width = 26
            show("", view)
    if layers := text.slowest_layers(record, _LAYERS_SHOWN):
        rows_shown = [(name, direction, text.time_text(seconds)) for name, direction, seconds in layers]
        show("", _table((f"Slowest of {len(record.layers)} layers", "Direction", ">Time"), rows_shown))


def _change_text(comparison: "Comparison") -> tuple[str, str]:
    if (change := comparison.change) is None:
        return "-", "-"
    if change.low_ratio is None or change.high_ratio is None:
        return f"{change.ratio - 1:+.1%}", "-"
    return f"{change.ratio - 1:+.1%}", f"{change.low_ratio - 1:+.0%} to {change.high_ratio - 1:+.0%}"


def show_comparisons(comparisons: Sequence["Comparison"]) -> None:
    rows = []
    differences: dict[str, dict[str, Any]] = {}
    for comparison in comparisons:
        first, values = (comparison.new or comparison.baseline)[0], comparison.to_dict()
        times = [text.time_text(values[f"{side}_seconds"]) for side in ("baseline", "new")]
        name = "\n".join(filter(None, [first.model, text.workload_text(first)]))
        rows.append([name, *times, *_change_text(comparison), comparison.verdict])
        differences |= {str(difference): difference for difference in values["differences"]}
    show(_table(("Workload", ">Baseline", ">New", ">Change", ">95% interval", ">Verdict"), rows))
    show("Times are those of the fastest processes' fastest samples.")
    show(*(f"Failed: {each.new[0].error}" for each in comparisons if each.verdict == "failed"))
    if differences:
        show("", _differences(differences.values(), "Baseline", "New"))


def _differences(differences: Iterable[dict[str, Any]], before: str, after: str) -> Table:
    rows = [
        (each["name"], *(text.value_text(each["name"], each[side])[:120] for side in ("baseline", "new")))
        for each in differences
    ]
    return _table(("What differs", before, after), rows)


def show_replay(original: Record, rerun: Record, comparison: "Comparison") -> None:
    rows = [
        (name, describe(original), describe(rerun))
        for name, describe in (
            ("Id", lambda record: record.id[:SHORT_ID]),
            ("Workload", lambda record: f"{record.model}, {text.workload_text(record)}"),
            ("Timed", lambda record: record.timed or record.error),
            ("Median", text.latency_text),
            ("Minimum", lambda record: text.time_text(record.min_seconds)),
            ("Throughput", text.rate_text),
        )
    ]
    show(_table(("", "Original", "This machine"), rows))
    if comparison.change is not None:
        change, interval = _change_text(comparison)
        verdict = f"{comparison.verdict}, 95% interval {interval}"
        show(
            "",
            f"Fastest times: {change} ({'untested: that needs two processes a side' if interval == '-' else verdict}).",
        )
    differences = comparison.to_dict()["differences"]
    stated = [each for each in differences if None not in (each["baseline"], each["new"])]
    stated = differences if original.source == rerun.source else stated
    show("", _differences(stated, "Original", "This machine") if stated else "No fact that both records state differs.")
    if unstated := len(differences) - len(stated):
        show(f"{unstated} more facts are stated by only one of the two; --json lists them.")
