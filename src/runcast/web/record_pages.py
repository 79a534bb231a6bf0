"""The table of records, and each record's own page."""

from fastapi import APIRouter, Request, Response

from runcast.results.remote import API
from runcast.results.selection import STATUSES, Filter
from runcast.results.store import queries
from runcast.results.store.database import Database
from runcast.trace.workload_options import CHOICES
from runcast.views.record_verdicts import opened_with, record_verdict
from runcast.views.report import Report
from runcast.views.reports.records import record_report
from runcast.web.dependencies import Store
from runcast.web.record_tables import records_table
from runcast.web.rendering import link, respond
from runcast.web.web_forms import Field, form_in, whole

router = APIRouter()

ROWS = 50

_SUGGESTIONS = 200
_MORE = "More filters"
_EMPTY = "The store is empty. `runcast bench`, `runcast results import` and `runcast results push` fill it."


def filter_fields(database: Database) -> list[Field]:
    return [
        Field("model", "Model", choices=queries.known_names(database, "model", _SUGGESTIONS)),
        Field("device", "Device", choices=queries.known_names(database, "device", _SUGGESTIONS)),
        Field("source", "Source", "select", queries.known_names(database, "source", _SUGGESTIONS), fold=_MORE),
        Field("mode", "Mode", "select", CHOICES["mode"], fold=_MORE),
        Field("dtype", "Dtype", "select", (*CHOICES["dtype"], *CHOICES["quantize"]), fold=_MORE),
        Field("batch", "Batch", "number", fold=_MORE),
        Field("status", "Status", "select", STATUSES, fold=_MORE),
    ]


@router.get("/results")
def table_page(request: Request, database: Store) -> Response:
    form = form_in(request, filter_fields(database), "Filter")
    values, before = form.values(), whole(request.query_params.get("before") or "0") or None
    entries = queries.page(database, Filter(**values), limit=ROWS + 1, before=before)
    if not entries:
        empty = "No result matches." if values else _EMPTY
        return respond(request, Report(title="Results", verdict=empty), form=form)
    links = []
    if before:
        links.append(link("Newest", "/results", **values))
    if len(entries) > ROWS:
        links.append(link("Older", "/results", **values, before=entries[ROWS - 1].position))
    table = records_table([entry.record for entry in entries[:ROWS]], title="Most recently added first", links=links)
    return respond(request, Report(title="Results", sections=[table]), form=form)


@router.get("/results/{id}")
def record_page(request: Request, database: Store, id: str) -> Response:
    record = queries.find(database, id).record
    same = {"model": record.model, "mode": record.mode, "batch": record.batch}
    links = [
        link("Across devices", "/devices", **same),
        link("History on this device", "/history", **same, device=record.device),
        link("Latency and throughput", "/pareto", model=record.model, mode=record.mode),
        link("JSON", f"{API}/results/{record.id}"),
    ]
    return respond(request, opened_with(record_verdict(record), record_report(record, links=links)))
