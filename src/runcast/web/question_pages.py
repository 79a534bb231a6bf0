"""The pages that answer what `runcast predict`, `plan` and `simulate` do. A page's address holds its whole question."""

from dataclasses import replace
from urllib.parse import parse_qsl, urlencode

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from runcast.results.remote import API
from runcast.views.report import Code, Report, Span
from runcast.web.answer_queue import MAX_PER_MINUTE, MAX_SECONDS
from runcast.web.command_lines import command_line
from runcast.web.config_links import MAX_CONFIG_BYTES, pack_config
from runcast.web.dependencies import Devices, Queue, Store, Visitor, read_body
from runcast.web.question_fields import fields_for
from runcast.web.questions import Question, ask, button_of, question_form, read_question, with_measured
from runcast.web.rendering import WAIT_SECONDS, respond, respond_waiting
from runcast.web.web_forms import WebForm, form_in

router = APIRouter()

_ABOUT = {
    "predict": "A model's time, memory and cost on devices you do not have.",
    "plan": "The cheapest device, batch and layout within your limits.",
    "simulate": "A language model's latency and throughput under load.",
    "local": "Which models llama.cpp or MLX runs on your own machine, how fast, and with which settings.",
}


@router.post("/predict")
@router.post("/plan")
@router.post("/simulate")
@router.post("/local")
async def submit(request: Request) -> Response:
    """Turns the form into an address without its empty fields, and with any config packed."""
    command = request.url.path.strip("/")
    sent = dict(parse_qsl((await read_body(request, 4 * MAX_CONFIG_BYTES, "the form")).decode(errors="replace")))
    query = dict(form_in(request, fields_for(command, (), ()), button_of(command), sent, "post").typed)
    if "config" in query:
        query["config"] = pack_config(query["config"])
    return RedirectResponse(f"{request.url.path}?{urlencode(query, safe=',/')}", 303)


@router.get("/predict")
@router.get("/plan")
@router.get("/simulate")
@router.get("/local")
def question_page(request: Request, database: Store, devices: Devices, queue: Queue, visitor: Visitor) -> Response:
    command = request.url.path.strip("/")
    form, query = question_form(request, command, devices)
    if not query:
        limits = f"A question may take {MAX_SECONDS} seconds, and you may ask {MAX_PER_MINUTE} new ones a minute."
        return respond(request, Report(title=form.button, subtitle=f"{_ABOUT[command]} {limits}"), form=form)
    question = read_question(command, form, query, devices)
    ticket = ask(queue, question, visitor)
    if not ticket.wait(WAIT_SECONDS):
        return respond_waiting(request, Report(title=form.button, subtitle=_ABOUT[command]), form, ticket)
    report = with_measured(queue.collect(ticket), question, database)
    return respond(request, _for_the_page(report, question, form), form=form)


@router.get("/progress/{id}")
def progress(queue: Queue, id: str) -> dict[str, str | None]:
    return {"status": queue.status(id)}


def _for_the_page(report: Report, question: Question, form: WebForm) -> Report:
    """The report in the words of the form's labels, with the ways to get the same answer again."""
    subtitle = report.subtitle
    if question.command != "plan":
        subtitle += f", on {', '.join(device.name for device in question.devices)}"
    as_json = f"{API}/answers/{question.command}?{urlencode(question.query, safe=',/')}"
    again = Code(
        title="The same on your machine",
        caption="This page's address also reopens the answer.",
        text=command_line(question, form),
        links=[Span("This answer as JSON", as_json)],
    )
    return replace(
        report,
        subtitle=subtitle,
        verdict=form.relabelled(report.verdict),
        sections=[*report.sections, again],
        notes=[form.relabelled(note) for note in report.notes],
    )
