"""A visitor's question for predict, plan or simulate: from its address to the worker, and back as a report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from fastapi import Request

from runcast.base.errors import RuncastError
from runcast.base.files.documents import parse_json
from runcast.hardware.catalogue import device_document
from runcast.hardware.device import Device
from runcast.results.benchmark_record import Record
from runcast.results.matching import brief_of, ran_on, same_workload
from runcast.results.selection import Filter, name_key
from runcast.results.store import queries
from runcast.results.store.database import Database
from runcast.trace.workload_options import Options
from runcast.views.report import Report
from runcast.web.answer_queue import AnswerQueue, RunTask, Ticket
from runcast.web.config_links import unpack_config
from runcast.web.known_devices import device_named
from runcast.web.question_fields import DEFAULT_DEVICE, DEFAULT_MACHINE, SETTINGS
from runcast.web.question_forms import QuestionForm
from runcast.web.record_tables import records_table
from runcast.web.size_limits import check_sizes
from runcast.web.web_forms import WebForm, form_in

Command = Literal["predict", "plan", "simulate", "local"]

MAX_DEVICES = 12

_EXAMINED = 300
_MEASURED_ROWS = 10


@dataclass(frozen=True, kw_only=True)
class Question:
    command: str
    model: str | None  # a preset or a Hugging Face id
    config: Any  # if one was pasted in place of that
    devices: Sequence[Device]  # none in a plan that is for all with a price
    host: Device | None = None
    options: Mapping[str, Any]  # under their Python names. The worker alone makes jobs of them.
    query: Mapping[str, str]  # of the page's address


@dataclass(frozen=True)
class Answer:
    report: Report
    workload: Mapping[str, Any] | None  # of a prediction that a stored record could match


def filled_in(request: Request, blank: QuestionForm, devices: Sequence[Device]) -> tuple[WebForm, dict[str, str]]:
    """The form as the address fills it in, and the address's own fields, in which a config is still packed."""
    fields = blank.fields(sorted(device.name for device in devices))
    form = form_in(request, fields, blank.button, request.query_params, "post")
    query = dict(form.typed)
    if "config" in query:
        form.typed["config"] = unpack_config(form.typed.pop("config"))  # a damaged one is not shown again
    return form, query


def read_question(blank: QuestionForm, form: WebForm, query: Mapping[str, str], known: Sequence[Device]) -> Question:
    command, options = blank.command, {**blank.implied, **form.values()}
    model, config = options.pop("model", None), options.pop("config", None)
    if model and config:
        raise RuncastError("name a model or paste a config, but not both.")
    if not model and not config and command != "local":
        raise RuncastError("name a model or paste a config.")
    if blank.needs_one_of and options.keys().isdisjoint(blank.needs_one_of):
        titles = [field.title for field in form.fields if field.name in blank.needs_one_of]
        raise RuncastError(f"fill in {' or '.join(titles)}.")
    devices = _devices(command, options.pop("on", ""), known)
    host = device_named(options.pop("host"), known) if "host" in options else None
    if prices := options.pop("price", None):
        options["prices"] = prices
    if settings := {keyword: options.pop(name) for name, keyword in SETTINGS.items() if name in options}:
        options["kwargs"] = settings
    check_sizes(options)
    config = parse_json(config, "the config") if config else None
    return Question(
        command=command, model=model, config=config, devices=devices, host=host, options=options, query=query
    )


def _devices(command: str, typed: str, known: Sequence[Device]) -> list[Device]:
    names = [name for name in map(str.strip, typed.split(",")) if name]
    if not names and command != "plan":
        names = [DEFAULT_MACHINE if command == "local" else DEFAULT_DEVICE]
    if len(names) > MAX_DEVICES:
        raise RuncastError(f"that is over this server's limit of {MAX_DEVICES} devices in one question.")
    devices = [device_named(name, known) for name in names]
    return list({device.name: device for device in devices}.values())


def ask(queue: AnswerQueue, question: Question, visitor: str) -> Ticket:
    """The ticket's answer is an `Answer`."""
    naming = {"model": question.model, "config": question.config}
    values = naming | {
        "command": question.command,
        "on": [device_document(device) for device in question.devices],
        "host": question.host and device_document(question.host),
        "options": question.options,
        "query": question.query,
    }

    def work(run_task: RunTask) -> Answer:
        config = run_task("fetch", naming) if question.model or question.config is not None else None
        answered = run_task("answer", values | {"config": config})
        return Answer(Report.from_dict(answered["report"]), answered["workload"])

    return queue.ask(values, work, visitor)


def with_measured(answer: Answer, question: Question, database: Database) -> Report:
    """The report, with the results of the same workload that the store has now. The worker cannot read the store."""
    report = answer.report
    records = _measured(database, report.title, answer.workload, question.devices) if answer.workload else []
    if not records:
        return report
    caption = "This workload on these devices. The prediction does not use them; their software may differ."
    by_device = {
        device.name: [brief_of(record) for record in records if record.median_seconds and ran_on(record, device)]
        for device in question.devices
    }
    return replace(
        report,
        sections=[*report.sections, records_table(records, title="Measured results", caption=caption)],
        document=lambda: [each | {"measured": by_device[each["device"]]} for each in report.document()],
    )


def _measured(database: Database, model: str, workload: Mapping[str, Any], devices: Sequence[Device]) -> list[Record]:
    options = Options.from_dict(workload["options"])
    wanted = Filter(model=model, mode=options.mode, batch=options.batch, status="ok")
    entries = queries.page(database, wanted, limit=_EXAMINED)
    records = (entry.record for entry in entries if name_key(entry.record.model) == name_key(model))
    same = (record for record in records if same_workload(record, options, workload["params"]))
    return [record for record in same if any(ran_on(record, device) for device in devices)][:_MEASURED_ROWS]
