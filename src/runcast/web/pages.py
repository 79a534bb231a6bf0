"""The pages that show what was measured."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request, Response
from markupsafe import Markup

from runcast.results.benchmark_record import Record
from runcast.results.remote import API
from runcast.results.selection import STATUSES, Filter, name_key
from runcast.results.store import queries
from runcast.results.store.database import Database
from runcast.trace.workload_options import CHOICES
from runcast.views import record_text as text
from runcast.views.pages import html
from runcast.views.pages.html import Section
from runcast.views.terminal.record_views import PUBLISHED_NOTE
from runcast.web import record_charts
from runcast.web.dependencies import Store
from runcast.web.record_tables import links, records_table
from runcast.web.rendering import facts, link, respond
from runcast.web.web_forms import Field, form_in, whole

router = APIRouter()

_ROWS = 50
_CHARTED = 1000
_SUGGESTIONS = 200
_SERIES = 8
_LAYERS = 15
# What makes one sample the same piece of work.
_JOB = ("mode", "seq", "new_tokens")


def _fields(database: Database, *names: str) -> list[Field]:
    fields = (
        Field("model", "Model", choices=queries.known_names(database, "model", _SUGGESTIONS)),
        Field("device", "Device", choices=queries.known_names(database, "device", _SUGGESTIONS)),
        Field("source", "Source", "select", queries.known_names(database, "source", _SUGGESTIONS)),
        Field("mode", "Mode", "select", CHOICES["mode"]),
        Field("dtype", "Dtype", "select", (*CHOICES["dtype"], *CHOICES["quantize"])),
        Field("batch", "Batch", "number"),
        Field("status", "Status", "select", STATUSES),
    )
    return [field for field in fields if not names or field.name in names]


@router.get("/")
def table_page(request: Request, database: Store) -> Response:
    form = form_in(request, _fields(database), "Filter")
    values, before = form.values(), whole(request.query_params.get("before") or "0") or None
    entries = queries.page(database, Filter(**values), limit=_ROWS + 1, before=before)
    turns = [link("Newest", "/", **values)] if before else []
    turns += [link("Older", "/", **values, before=entries[_ROWS - 1].position)] if len(entries) > _ROWS else []
    table = records_table([entry.record for entry in entries[:_ROWS]]) + links(*turns)
    empty = "No result matches." if values else "The store is empty. Push, bench or import results to fill it."
    sections = [Section("Most recently added first", table)] if entries else []
    return respond(request, "Results", sections, form=form, notes=[] if entries else [empty])


@router.get("/results/{id}")
def record_page(request: Request, database: Store, id: str) -> Response:
    record = queries.find(database, id).record
    same = {"model": record.model, "mode": record.mode, "batch": record.batch}
    related = links(
        link("Across devices", "/devices", **same),
        link("History on this device", "/history", **same, device=record.device),
        link("Latency and throughput", "/pareto", model=record.model, mode=record.mode),
        link("JSON", f"{API}/results/{record.id}"),
    )
    timed = record.timed[:1].upper() + record.timed[1:] + "." if record.timed else "Nothing."
    sections = [Section("What was timed", Markup("{}{}").format(timed, related))]
    if len(record.samples_seconds) > 1:
        chart, stride = record_charts.samples_chart(record)
        caption = "In the order taken. Where a process took several, the colour changes with the process."
        sections.append(Section("Samples", chart, caption + f" One in {stride} is drawn." * (stride > 1)))
    sections += [Section(title, facts(rows), half_width=True) for title, rows in text.facts(record).items()]
    if layers := text.slowest_layers(record, _LAYERS):
        rows = [(name, direction, text.time_text(seconds)) for name, direction, seconds in layers]
        table = html.table(("Layer", "Direction", ">Time"), rows)
        sections.append(Section(f"Slowest of {len(record.layers)} layers", table, half_width=True))
    notes = [*[f"{record.status.capitalize()}: {record.error}"] * bool(record.error), *record.notes]
    subtitle = " · ".join(filter(None, [text.workload_text(record), record.device]))
    return respond(request, record.model, sections, subtitle=subtitle, figures=text.figures(record), notes=notes)


def _chart_page(
    request: Request,
    database: Database,
    title: str,
    about: str,
    draw: Callable[[list[Record], list[str]], list[Section]],
) -> Response:
    """The valid results that match the form. With no model chosen, that which is most common among the newest.

    `draw` adds to its second argument a note on each kind of result that it leaves off.
    """
    form = form_in(request, _fields(database, "model", "device", "source", "mode", "dtype", "batch"), "Show")
    values = form.values()

    def timings(wanted: Filter) -> tuple[list[Record], bool]:
        entries = queries.page(database, replace(wanted, status="ok"), limit=_CHARTED)
        return [entry.record for entry in entries if entry.record.median_seconds or _rate(entry.record)], len(
            entries
        ) == _CHARTED

    records, cut = timings(Filter(**values))
    if "model" not in values and records:
        values["model"] = form.typed["model"] = _groups(records, lambda record: name_key(record.model))[0][0].model
        records, cut = timings(Filter(**values))
    notes = [] if records else ["No valid result that matches has a time or a throughput."]
    sections = draw(records, notes) if records else []
    notes += [f"Only the newest {_CHARTED:,} matching results are used."] * cut
    return respond(request, title, sections, subtitle=about, form=form, notes=notes)


def _rate(record: Record) -> float:
    rate = record.samples_per_second or record.reported.get("tokens_per_second")
    return rate if type(rate) in (int, float) and rate > 0 else 0  # type: ignore[return-value, operator]


def _having(records: list[Record], has: Callable[[Record], object], what: str, notes: list[str]) -> list[Record]:
    kept = list(filter(has, records))
    if lacking := len(records) - len(kept):
        notes.append(f"Left off, for lack of {what}: {lacking} of {len(records)} matching results.")
    return kept


def _groups(records: Sequence[Record], key: Callable[[Record], Any]) -> list[list[Record]]:
    """The largest first."""
    groups = defaultdict(list)
    for record in records:
        groups[json.dumps(key(record), sort_keys=True)].append(record)
    return sorted(groups.values(), key=len, reverse=True)


def _left_off(groups: Sequence[object], what: str) -> str:
    return f" {len(groups) - _SERIES} more {what} are left off; narrow the filter." if len(groups) > _SERIES else ""


def _workload(record: Record) -> str:
    """Without how it was run: the dtype, the threads and the library."""
    options = {name: value for name, value in record.options.items() if name != "dtype"}
    scenario = {"scenario": record.choices.get("scenario")} if record.batch is None else {}
    return text.options_text(options, scenario)


@router.get("/devices")
def devices_page(request: Request, database: Store) -> Response:
    def figure(record: Record) -> str:
        """A published result may have only a throughput."""
        return "time" if record.median_seconds else "samples" if record.samples_per_second else "tokens"

    def pace(record: Record) -> float:
        return record.median_seconds or -_rate(record)

    def draw(records: list[Record], notes: list[str]) -> list[Section]:
        workloads = _groups(records, lambda record: (name_key(record.model), _workload(record), figure(record)))
        sections: list[Section] = []
        for group in workloads[:_SERIES]:
            best = sorted(
                (min(runs, key=pace) for runs in _groups(group, lambda r: (name_key(r.device), r.dtype))), key=pace
            )
            caption = "The fastest result of each device and dtype."
            caption += f" The first {_ROWS} are shown." * (len(best) > _ROWS)
            caption += f" {PUBLISHED_NOTE}" * any(text.latency_text(record).endswith("*") for record in best)
            caption += _left_off(workloads, "workloads") * (not sections)
            shown, unit = best[:_ROWS], figure(group[0])
            if unit == "time":
                chart = record_charts.devices_chart(shown)
            else:
                chart = record_charts.rates_chart(shown, [_rate(record) for record in shown], unit)
                caption += " These results have a throughput and no time."
            title = ", ".join(filter(None, [group[0].model, _workload(group[0])]))
            sections.append(Section(title, chart + _details(records_table(shown)), caption))
        return sections

    about = (
        "One workload on different hardware. Sources differ in software and in what they time: open a result to see."
    )
    return _chart_page(request, database, "Across devices", about, draw)


def _details(table: Markup) -> Markup:
    return Markup("<details><summary>The results</summary>{}</details>").format(table)


@router.get("/history")
def history_page(request: Request, database: Store) -> Response:
    def draw(records: list[Record], notes: list[str]) -> list[Section]:
        timed = _having(records, record_charts.median, "a time", notes)
        dated = _having(timed, lambda record: record.measured_at, "the date on which they were measured", notes)
        dated.sort(key=lambda record: record.measured_at or "")
        groups = _groups(dated, lambda r: (r.model, r.options, r.choices, r.device, r.host.get("hardware_id")))
        series: dict[str, list[Record]] = {}
        for runs in groups[:_SERIES]:
            name = ", ".join(filter(None, [runs[0].model, text.workload_text(runs[0]), runs[0].device]))
            series[f"{name} ({len(series) + 1})" if name in series else name] = runs
        caption = "One line for each workload and machine." + _left_off(groups, "lines")
        newest = Section("The newest", records_table(dated[::-1][:_ROWS]))
        return [Section("Median time by date", record_charts.history_chart(series), caption), newest] if series else []

    return _chart_page(request, database, "History", "How a workload's time has changed.", draw)


def pareto_front(records: Sequence[Record]) -> list[Record]:
    """Those that no other beats on both latency and throughput, from the lowest latency up."""
    front: list[Record] = []
    for record in sorted(records, key=lambda record: (record_charts.median(record), -(record.samples_per_second or 0))):
        if not front or (record.samples_per_second or 0) > (front[-1].samples_per_second or 0):
            front.append(record)
    return front


@router.get("/pareto")
def pareto_page(request: Request, database: Store) -> Response:
    def draw(records: list[Record], notes: list[str]) -> list[Section]:
        rated = _having(
            records, lambda r: r.median_seconds and r.samples_per_second, "a latency or a throughput", notes
        )
        jobs = _groups(rated, lambda r: (name_key(r.model), *map(r.options.get, _JOB)))
        sections = []
        for group in jobs[:_SERIES]:
            front = pareto_front(group)
            on_front = {record.id for record in front}
            chart = record_charts.pareto_chart(front, [record for record in group if record.id not in on_front])
            job = {name: value for name, value in group[0].options.items() if name in _JOB}
            caption = "Up and to the left is better. The table lists the front." + _left_off(jobs, "charts")
            title = ", ".join(filter(None, [group[0].model, text.options_text(job, {})]))
            sections.append(Section(title, chart + records_table(front[:_ROWS]), caption))
        return sections

    about = "What a larger batch, or another device, buys and costs. Only results with both figures appear."
    return _chart_page(request, database, "Latency and throughput", about, draw)
