"""Stored results against what runcast predicts for them."""

import statistics
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from cachetools import TTLCache
from fastapi import APIRouter, Request, Response

from runcast.base.errors import RuncastError
from runcast.base.units import format_seconds
from runcast.hardware.device import Device
from runcast.results.benchmark_record import Record, content_id
from runcast.results.matching import ran_on
from runcast.results.selection import Filter
from runcast.results.store import queries
from runcast.views import record_text as text
from runcast.views.charts.records import Predicted, accuracy_plot, median
from runcast.views.report import Cells, Chart, Figure, Report, Section, table_of
from runcast.web.answer_queue import RunTask
from runcast.web.dependencies import Devices, Queue, Store, Visitor
from runcast.web.forecasts import PRESET_NAMES, Forecast, forecast, forecast_question
from runcast.web.record_tables import record_link
from runcast.web.rendering import WAIT_SECONDS, respond, respond_waiting
from runcast.web.web_forms import Field, form_in

router = APIRouter()

_EXAMINED = 300
_PREDICTING_SECONDS = 15  # after which no more are begun, so that the queue moves on
_NO_TIME = "there was no time to predict them. Reload the page to go on."
_TITLE = "Predicted and measured"
_ABOUT = "Results of runcast bench against runcast's estimates, which never use them."

Questions = Mapping[str, Mapping[str, Any]]  # by their ids
Outcomes = dict[str, Forecast | str]  # by the ids of questions: the forecast, or why there is none


class RecentForecasts:
    """What has been predicted lately, so that each visit goes on where the last one ran out of time."""

    def __init__(self) -> None:
        self._outcomes: TTLCache[str, Forecast | str] = TTLCache(4096, ttl=3600)
        self._lock = threading.Lock()

    def known(self, questions: Questions) -> Outcomes:
        with self._lock:
            return {id: outcome for id in questions if (outcome := self._outcomes.get(id))}

    def predict_more(self, questions: Questions, run_task: RunTask) -> Outcomes:
        """Each is a task of its own, so one that passes a limit costs the others nothing."""
        outcomes, deadline = self.known(questions), time.monotonic() + _PREDICTING_SECONDS
        for id in [id for id in questions if id not in outcomes]:
            try:
                outcomes[id] = forecast(questions[id], run_task)
            except RuncastError as error:
                outcomes[id] = str(error)
            with self._lock:
                self._outcomes[id] = outcomes[id]
            if time.monotonic() > deadline:
                break
        return outcomes


@router.get("/accuracy")
def accuracy_page(request: Request, database: Store, devices: Devices, queue: Queue, visitor: Visitor) -> Response:
    form = form_in(request, [Field("model", "Model", choices=PRESET_NAMES), Field("device", "Device")], "Show")
    entries = queries.page(database, Filter(**form.values(), source="runcast", status="ok"), limit=_EXAMINED)
    left_out: Counter[str] = Counter()
    asked: list[tuple[Record, str]] = []
    questions = {}
    for record in (entry.record for entry in entries if entry.record.median_seconds):
        try:
            question = _question(record, devices)
        except RuncastError as error:
            left_out[str(error)] += 1
            continue
        id = content_id(question)
        questions[id] = question
        asked.append((record, id))

    recent: RecentForecasts = request.app.state.forecasts
    outcomes = recent.known(questions)
    if len(outcomes) < len(questions):
        ticket = queue.ask(list(questions), partial(recent.predict_more, questions), visitor)
        if not ticket.wait(WAIT_SECONDS):
            return respond_waiting(request, Report(title=_TITLE, subtitle=_ABOUT), form, ticket)
        outcomes = queue.collect(ticket)
        queue.forget(ticket)  # so that a reload goes on
    return respond(request, _report(asked, outcomes, left_out, num_examined=len(entries)), form=form)


def _question(record: Record, devices: Sequence[Device]) -> dict[str, Any]:
    """Raises RuncastError with the reason if the server cannot predict the record."""
    if record.details.get("kind") != "preset":
        raise RuncastError("the server predicts only presets.")
    device = next((device for device in devices if ran_on(record, device)), None)
    if device is None:
        raise RuncastError("their machine, at their number of threads, has not been calibrated and shared here.")
    return forecast_question(record.model, record.options, device, "eager")


def _report(
    asked: Sequence[tuple[Record, str]], outcomes: Outcomes, left_out: Counter[str], num_examined: int
) -> Report:
    predicted = []
    for record, id in asked:
        outcome = outcomes.get(id, _NO_TIME)
        if isinstance(outcome, str):
            left_out[outcome] += 1
        else:
            predicted.append(Predicted(record, outcome.seconds, outcome.low_seconds, outcome.high_seconds))
    notes = [f"{count} left out: {reason}" for reason, count in left_out.items()]
    if num_examined == _EXAMINED:
        notes.append(f"Only the newest {_EXAMINED} results are examined.")
    if not num_examined:
        notes.append("No result of `runcast bench` matches.")
    if not predicted:
        return Report(title=_TITLE, subtitle=_ABOUT, notes=notes)
    return Report(
        title=_TITLE, subtitle=_ABOUT, figures=_figures(predicted), sections=_sections(predicted), notes=notes
    )


def _error(predicted: Predicted) -> float:
    return predicted.seconds / median(predicted.record) - 1


def _figures(predicted: Sequence[Predicted]) -> list[Figure]:
    inside = [each for each in predicted if each.low_seconds <= median(each.record) <= each.high_seconds]
    return [
        Figure("Results", str(len(predicted))),
        Figure("Mean error", f"{statistics.fmean(abs(_error(each)) for each in predicted):.1%}"),
        Figure("Inside the 80% interval", f"{len(inside)} of {len(predicted)}"),
    ]


def _sections(predicted: Sequence[Predicted]) -> list[Section]:
    cells: Cells[Predicted] = {
        "Model": lambda each: record_link(each.record),
        "Workload": lambda each: text.workload_text(each.record),
        "Device": lambda each: each.record.device,
        ">Measured": lambda each: text.latency_text(each.record),
        ">Predicted": lambda each: format_seconds(each.seconds),
        ">Error": lambda each: f"{_error(each):+.0%}",
    }
    caption = "Points above the line were predicted too slow."
    return [
        Chart(title="Time of one step", caption=caption, plot=accuracy_plot(predicted)),
        table_of(predicted, cells, title="The results", is_detail=True),
    ]
