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
from runcast.web.web_forms import WebForm

router = APIRouter()

WAIT_SECONDS = 1.5  # for an answer, before a page of progress is sent instead
NAVIGATION = {
    "/predict": "Predict",
    "/plan": "Plan",
    "/simulate": "Simulate",
    "/local": "My machine",
    "/": "Results",
    "/devices": "Across devices",
    "/history": "History",
    "/pareto": "Latency and throughput",
    "/accuracy": "Predicted and measured",
    "/api": "API",
}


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
) -> HTMLResponse:
    """The report as one of the server's pages, under the navigation and any form."""
    template = _environment().get_template("page.html")
    frame = {"navigation": NAVIGATION, "path": request.url.path, "form": form, "problem": problem, "progress": progress}
    return HTMLResponse(template.render(report=report, sections=report.all_sections(), **frame), status)


def respond_waiting(request: Request, report: Report, form: WebForm, ticket: Ticket) -> HTMLResponse:
    """A page that follows the question's progress, and loads itself again once there is an answer."""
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
