"""Stored results against what runcast predicts for them."""

import statistics
import time

from fastapi import APIRouter, Request, Response

from runcast.base.errors import RuncastError
from runcast.base.units import format_seconds
from runcast.results.benchmark_record import Record
from runcast.results.matching import ran_on
from runcast.results.selection import Filter
from runcast.results.store import queries
from runcast.views import record_text as text
from runcast.views.pages import html
from runcast.views.pages.html import Section
from runcast.web import record_charts
from runcast.web.dependencies import Predicting, Store
from runcast.web.forecasts import Forecast
from runcast.web.record_tables import record_link
from runcast.web.rendering import respond
from runcast.web.web_forms import Field, form_in

router = APIRouter()

_EXAMINED = 300
_PREDICTING_SECONDS = 15


@router.get("/accuracy")
def accuracy_page(request: Request, database: Store, predictor: Predicting) -> Response:
    fields = [Field("model", "Model", choices=predictor.presets), Field("device", "Device")]
    form = form_in(request, fields, "Show")
    values = form.values()
    entries = queries.page(database, Filter(**values, source="runcast", status="ok"), limit=_EXAMINED)
    devices = predictor.devices(database)
    pairs: list[tuple[Record, Forecast]] = []
    skipped: dict[str, int] = {}
    deadline = time.monotonic() + _PREDICTING_SECONDS
    for record in (entry.record for entry in entries if entry.record.median_seconds):
        if record.details.get("kind") != "preset":
            reason = "the server predicts only presets."
        elif (device := next((device for device in devices if ran_on(record, device)), None)) is None:
            reason = "their machine, at their number of threads, has not been calibrated and shared here."
        elif time.monotonic() > deadline:
            reason = "there was no time to predict them. Reload the page to go on."
        else:
            try:
                pairs.append((record, predictor.estimate(record.model, record.options, device, "eager")))
                continue
            except RuncastError as error:
                reason = str(error)
        skipped[reason] = skipped.get(reason, 0) + 1
    notes = [f"{count} left out: {reason}" for reason, count in skipped.items()]
    notes += [f"Only the newest {_EXAMINED} results are examined."] * (len(entries) == _EXAMINED)
    notes += ["No result of `runcast bench` matches."] * (not entries)
    return respond(
        request,
        "Predicted and measured",
        _accuracy_sections(pairs) if pairs else [],
        subtitle="Results of runcast bench against runcast's estimates, which never use them.",
        form=form,
        figures=_accuracy_figures(pairs) if pairs else [],
        notes=notes,
    )


def _error(record: Record, estimate: Forecast) -> float:
    return estimate.seconds / record_charts.median(record) - 1


def _accuracy_figures(pairs: list[tuple[Record, Forecast]]) -> list[tuple[str, str]]:
    inside = sum(
        estimate.low_seconds <= record_charts.median(record) <= estimate.high_seconds for record, estimate in pairs
    )
    return [
        ("Results", str(len(pairs))),
        ("Mean error", f"{statistics.fmean(abs(_error(*pair)) for pair in pairs):.1%}"),
        ("Inside the 80% interval", f"{inside} of {len(pairs)}"),
    ]


def _accuracy_sections(pairs: list[tuple[Record, Forecast]]) -> list[Section]:
    rows = [
        [
            *(record_link(record), text.workload_text(record), record.device),
            *(text.latency_text(record), format_seconds(estimate.seconds), f"{_error(record, estimate):+.0%}"),
        ]
        for record, estimate in pairs
    ]
    return [
        Section(
            "Time of one step", record_charts.accuracy_chart(pairs), "Points above the line were predicted too slow."
        ),
        Section("The results", html.table(("Model", "Workload", "Device", ">Measured", ">Predicted", ">Error"), rows)),
    ]
