"""The reports of benchmark records: a list, one record, a comparison and a replay."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from runcast.results.benchmark_record import SHORT_ID, Record
from runcast.views import record_text as text
from runcast.views.report import Chart, Column, Excerpt, Figure, Later, Report, Section, Span, Table, Text, table
from runcast.views.wording import time_text

if TYPE_CHECKING:
    from runcast.results.comparison import Comparison

_LAYERS_SHOWN = 15
_LAYERS_PRINTED = 10
_LONGEST_VALUE = 120


def _numbers(*headers: str) -> list[Column]:
    return [Column(header, numeric=True, unbroken=True) for header in headers]


def records_report(records: Sequence[Record]) -> Report:
    def row(record: Record) -> list[str]:
        figures = [text.latency_text(record), text.rate_text(record)] if record.status == "ok" else [record.status, ""]
        return [f"{record.id[:SHORT_ID]}\n{record.source[:SHORT_ID]}", _workload(record), record.device, *figures]

    headers: list[str | Column] = [Column("Id", unbroken=True), "Workload", "Device", *_numbers("Median", "Rate")]
    sections: list[Section] = [table(headers, map(row, records))]
    if any(record.status == "ok" and record.is_percentile for record in records):
        sections.append(Text(lines=[text.PUBLISHED_NOTE]))
    return Report(sections=sections, document=lambda: [record.to_dict() for record in records])


def _workload(record: Record) -> str:
    return "\n".join(filter(None, [record.model, text.workload_text(record)]))


def record_report(record: Record, labels: Sequence[str] = (), links: Sequence[Span] = ()) -> Report:
    """`links` lead to the server's other pages about it."""
    timed = f"Timed: {record.timed}." if record.timed else "Nothing says what was timed."
    facts = text.facts(record)
    if labels:
        facts["Record"].append(("labels", ", ".join(labels)))
    return Report(
        title=record.model,
        subtitle=", ".join(filter(None, [text.workload_text(record), f"on {record.device}"])),
        verdict=f"{record.status.capitalize()}: {record.error}" if record.error else "",
        figures=[Figure(name, value) for name, value in text.figures(record)],
        sections=[
            Text(lines=[timed], links=links),
            Later(lambda: _samples_chart(record), page_only=True),
            *(Table(title=title, rows=rows, half_width=True) for title, rows in facts.items()),
            *_slowest_layers(record),
        ],
        notes=record.notes,
        document=record.to_dict,
    )


def _samples_chart(record: Record) -> Iterator[Chart]:
    from runcast.views.charts.records import samples_chart

    if len(record.samples_seconds) > 1:
        yield samples_chart(record)


def _slowest_layers(record: Record) -> Iterator[Table]:
    timed = [layer for layer in record.layers if type(layer.get("seconds")) in (int, float)]
    slowest = sorted(timed, key=lambda layer: layer["seconds"], reverse=True)[:_LAYERS_SHOWN]
    if slowest:
        yield table(
            ["Layer", "Direction", *_numbers("Time")],
            (
                [str(each.get("name", "")), str(each.get("direction", "")), time_text(each["seconds"])]
                for each in slowest
            ),
            title=f"Slowest of {len(record.layers)} layers",
            excerpt=Excerpt(list(range(len(slowest)))[:_LAYERS_PRINTED]),
            half_width=True,
        )


def comparisons_report(comparisons: Sequence["Comparison"]) -> Report:
    documents = [comparison.to_dict() for comparison in comparisons]
    rows = []
    for comparison, document in zip(comparisons, documents, strict=True):
        first = (comparison.new or comparison.baseline)[0]
        times = [time_text(document["baseline_seconds"]), time_text(document["new_seconds"])]
        rows.append([_workload(first), *times, _change(comparison), _interval(comparison), comparison.verdict])
    failures = [f"Failed: {each.new[0].error}" for each in comparisons if each.verdict == "failed"]
    sections: list[Section] = [
        table(["Workload", *_numbers("Baseline", "New", "Change", "95% interval", "Verdict")], rows),
        Text(lines=["Times are those of the fastest processes' fastest samples.", *failures]),
    ]
    if differences := {str(each): each for document in documents for each in document["differences"]}:
        sections.append(_differences(differences.values(), "Baseline", "New"))
    return Report(sections=sections, document=lambda: documents)


def _change(comparison: "Comparison") -> str:
    return "-" if comparison.change is None else f"{comparison.change.ratio - 1:+.1%}"


def _interval(comparison: "Comparison") -> str:
    change = comparison.change
    if change is None or change.low_ratio is None or change.high_ratio is None:
        return "-"
    return f"{change.low_ratio - 1:+.0%} to {change.high_ratio - 1:+.0%}"


def _differences(differences: Iterable[dict[str, Any]], before: str, after: str) -> Table:
    rows = [
        [each["name"], *(text.value_text(each["name"], each[side])[:_LONGEST_VALUE] for side in ("baseline", "new"))]
        for each in differences
    ]
    return table(["What differs", before, after], rows)


def replay_report(original: Record, rerun: Record, comparison: "Comparison") -> Report:
    described: dict[str, Callable[[Record], str]] = {
        "Id": lambda record: record.id[:SHORT_ID],
        "Workload": lambda record: f"{record.model}, {text.workload_text(record)}",
        "Timed": lambda record: record.timed or record.error or "-",
        "Median": text.latency_text,
        "Minimum": lambda record: time_text(record.min_seconds),
        "Throughput": text.rate_text,
    }
    rows = [[name, describe(original), describe(rerun)] for name, describe in described.items()]
    sections: list[Section] = [table(["", "Original", "This machine"], rows)]
    if comparison.change is not None:
        interval = _interval(comparison)
        verdict = f"{comparison.verdict}, 95% interval {interval}"
        if interval == "-":
            verdict = "untested: that needs two processes a side"
        sections.append(Text(lines=[f"Fastest times: {_change(comparison)} ({verdict})."]))
    compared = comparison.to_dict()
    sections += _replay_differences(compared["differences"], same_source=original.source == rerun.source)
    return Report(
        sections=sections,
        document=lambda: {"original": original.to_dict(), "replay": rerun.to_dict(), "comparison": compared},
    )


def _replay_differences(differences: list[dict[str, Any]], *, same_source: bool) -> Iterator[Section]:
    """Another source states other facts, so then only those that both state are listed."""
    stated = [each for each in differences if same_source or None not in (each["baseline"], each["new"])]
    if stated:
        yield _differences(stated, "Original", "This machine")
    else:
        yield Text(lines=["No fact that both records state differs."])
    if unstated := len(differences) - len(stated):
        yield Text(lines=[f"{unstated} more facts are stated by only one of the two; --json lists them."])
