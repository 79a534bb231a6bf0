"""Records as rows of a page."""

from collections.abc import Sequence

from markupsafe import Markup

from runcast.results.benchmark_record import Record
from runcast.views import record_text as text
from runcast.views.pages import html
from runcast.views.terminal.record_views import PUBLISHED_NOTE
from runcast.web.rendering import link

_HEADERS = ("Model", "Workload", "Device", "Source", ">Median", ">Throughput", ">Measured")


def record_link(record: Record) -> Markup:
    return link(record.model or "(no name)", f"/results/{record.id}")


def records_table(records: Sequence[Record]) -> Markup:
    def row(record: Record) -> list[object]:
        badge = Markup('<span class="status {0}">{0}</span>').format(record.status)
        figures = [text.latency_text(record), text.rate_text(record)] if record.status == "ok" else [badge, ""]
        source = Markup('<span class="unbroken">{}</span>').format(record.source[:24])
        names = [record_link(record), text.workload_text(record), record.device, source]
        return [*names, *figures, text.date_text(record)[:10]]

    starred = any(text.latency_text(record).endswith("*") for record in records)
    footnote = Markup('<p class="muted links">{}</p>').format(PUBLISHED_NOTE) if starred else ""
    return html.table(_HEADERS, [row(record) for record in records]) + footnote


def links(*items: Markup) -> Markup:
    return Markup('<p class="links">{}</p>').format(Markup("").join(items))
