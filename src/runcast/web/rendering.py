"""The frame round every page, and the files that pages load."""

from functools import cache
from typing import Any
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse
from jinja2 import ChoiceLoader, Environment, PackageLoader
from plotly.offline import get_plotlyjs

from runcast.views import html
from runcast.views.report import Column, Report, Span, table
from runcast.web.answer_queue import Ticket
from runcast.web.question_forms import FORMS
from runcast.web.relabelling import Labels
from runcast.web.web_forms import WebForm

router = APIRouter()

WAIT_SECONDS = 1.5  # for an answer, before a page of progress is sent instead
_NAVIGATION = {
    "/run": "Run",
    "/fine-tune": "Fine-tune",
    "/pre-train": "Pre-train",
    "/serve": "Serve",
    "/local": "My machine",
    "/results": "Results",
}
# These share a second row of navigation.
_RESULT_PAGES = {
    "/results": "Results",
    "/devices": "Across devices",
    "/history": "History",
    "/pareto": "Latency and throughput",
    "/accuracy": "Predicted and measured",
    "/api": "API",
}
TITLES = _RESULT_PAGES | {path: form.title for path, form in FORMS.items()}


@cache
def _environment() -> Environment:
    loaders = [PackageLoader("runcast.web"), PackageLoader("runcast.views")]
    return html.environment().overlay(loader=ChoiceLoader(loaders))


def respond(
    request: Request,
    report: Report,
    *,
    form: WebForm | None = None,
    problem: str = "",
    progress: dict[str, str] | None = None,
    status: int = 200,
    template: str = "page.html",
    **values: Any,
) -> HTMLResponse:
    """The report as one of the server's pages, with the navigation and any form. `values` are the template's own."""
    path = request.url.path
    is_of_results = path in _RESULT_PAGES or path.startswith("/results/")
    page = (
        _environment()
        .get_template(template)
        .render(
            report=report,
            outline=html.outline_of(report),
            navigation=_NAVIGATION,
            result_pages=_RESULT_PAGES if is_of_results else {},
            path=path,
            question=FORMS.get(path),
            form=form,
            labels=Labels(form.fields if form else ()),
            problem=problem,
            progress=progress,
            **values,
        )
    )
    return HTMLResponse(page, status)


def respond_waiting(request: Request, report: Report, form: WebForm, ticket: Ticket) -> HTMLResponse:
    """A page that follows the question's progress, and fetches the answer into its place."""
    progress = {"status": request.app.state.answers.status(ticket.id) or "", "address": f"/progress/{ticket.id}"}
    return respond(request, report, form=form, progress=progress, status=202)


def link(text: str, path: str, **query: Any) -> Span:
    query = {name: value for name, value in query.items() if value}
    return Span(text, f"{path}?{urlencode(query)}" if query else path)


@cache
def _plotly() -> bytes:
    return str(get_plotlyjs()).encode()


@router.get("/static/plotly.js")
def plotly_script() -> Response:
    return Response(_plotly(), media_type="text/javascript", headers={"Cache-Control": "max-age=86400"})


@router.get("/api")
def api_page(request: Request) -> Response:
    rows = [
        (
            Span(f"{method.upper()} {path}", style="code"),
            operation.get("description", "").replace("`", ""),
            ", ".join(each["name"] for each in operation.get("parameters", ()) if each["in"] == "query"),
            "token" if "security" in operation else "",
        )
        for path, operations in request.app.openapi()["paths"].items()
        for method, operation in operations.items()
    ]
    routes = table(
        [Column("Route", unbroken=True), "What it does", "Query", "Needs"],
        rows,
        title="Routes",
        notes=['Send a token as "Authorization: Bearer TOKEN".'],
        links=[link("The full schema", "/openapi.json")],
    )
    return respond(request, Report(title="API", sections=[routes]))
