"""The pages that answer what `runcast predict`, `plan` and `simulate` do. A page's address holds its whole question."""

from dataclasses import replace
from urllib.parse import parse_qsl, urlencode

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from runcast.results.remote import API
from runcast.views.report import Code, Report, Span
from runcast.web.command_lines import command_line
from runcast.web.config_links import MAX_CONFIG_BYTES, pack_config
from runcast.web.dependencies import Devices, Queue, Store, Visitor, read_body
from runcast.web.question_forms import FORMS, QuestionForm
from runcast.web.questions import Question, ask, filled_in, read_question, with_measured
from runcast.web.relabelling import Labels
from runcast.web.rendering import WAIT_SECONDS, respond, respond_waiting
from runcast.web.web_forms import WebForm, form_in

router = APIRouter()


async def submit(request: Request) -> Response:
    """Turns the form into an address without its empty fields, and with any config packed."""
    blank = FORMS[request.url.path]
    sent = dict(parse_qsl((await read_body(request, 4 * MAX_CONFIG_BYTES, "the form")).decode(errors="replace")))
    query = dict(form_in(request, blank.fields(), blank.button, sent, "post").typed)
    if "config" in query:
        query["config"] = pack_config(query["config"])
    if not query and blank.command != "local":
        query = {"model": ""}  # so that the page says what is missing
    return RedirectResponse(f"{request.url.path}?{urlencode(query, safe=',/')}", 303)


def question_page(request: Request, database: Store, devices: Devices, queue: Queue, visitor: Visitor) -> Response:
    blank = FORMS[request.url.path]
    form, query = filled_in(request, blank, devices)
    heading = Report(title=blank.title, subtitle=blank.brings)
    if not any(field.name in request.query_params for field in form.fields):
        return respond(request, heading, form=form)
    question = read_question(blank, form, query, devices)
    ticket = ask(queue, question, visitor)
    if not ticket.wait(WAIT_SECONDS):
        return respond_waiting(request, heading, form, ticket)
    report = with_measured(queue.collect(ticket), question, database)
    if question.command != "plan":
        report = replace(report, subtitle=f"{report.subtitle}, on {', '.join(each.name for each in question.devices)}")
    return respond(request, Labels(form.fields).report(report), form=form, again=_again(question, blank, form))


for path in FORMS:
    router.add_api_route(path, submit, methods=["POST"])
    router.add_api_route(path, question_page, methods=["GET"])


@router.get("/progress/{id}")
def progress(queue: Queue, id: str) -> dict[str, str | None]:
    return {"status": queue.status(id)}


def _again(question: Question, blank: QuestionForm, form: WebForm) -> Code:
    """The other ways to get the same answer."""
    query = urlencode({**blank.implied, **question.query}, safe=",/")
    links = [Span("This answer as JSON", f"{API}/answers/{question.command}?{query}")]
    if blank.path != f"/{question.command}":
        links.append(Span("Open it with every option", f"/{question.command}?{query}"))
    return Code(title="The same on your machine", text=command_line(question, form, blank.implied), links=links)
