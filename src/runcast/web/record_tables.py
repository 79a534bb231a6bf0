"""Records as rows of a page, each with a link to its own."""

from collections.abc import Sequence
from typing import Any

from runcast.results.benchmark_record import Record
from runcast.results.sameness import machine_of
from runcast.views import record_text as text
from runcast.views.report import Cells, Column, Span, Table, table_of


def record_link(record: Record) -> Span:
    return Span(record.model or "(no name)", f"/results/{record.id}")


def records_table(records: Sequence[Record], **card: Any) -> Table:
    """`card` takes the other fields of a `Table`, such as its title."""
    machines = text.machine_names(records)
    cells: Cells[Record] = {
        "Model": record_link,
        "Workload": text.workload_text,
        "Device": lambda record: machines[machine_of(record)],
        Column("Source", unbroken=True): lambda record: record.source[:24],
        ">Median": _median_or_status,
        ">Throughput": lambda record: text.rate_text(record) if record.status == "ok" else "",
        ">Measured": lambda record: text.date_text(record)[:10],
    }
    notes = [text.PUBLISHED_NOTE] if any(record.is_percentile for record in records) else []
    return table_of(records, cells, notes=notes, **card)


def _median_or_status(record: Record) -> str | Span:
    if record.status == "ok":
        return text.latency_text(record)
    return record.status if record.status == "description" else Span(record.status, style="badge")
