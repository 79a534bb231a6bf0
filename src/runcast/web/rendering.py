"""The frame round every page, and the files that pages load."""

from collections.abc import Sequence
from functools import cache
from typing import Any
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse
from jinja2 import ChoiceLoader, Environment, PackageLoader
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from runcast.views.pages import html
from runcast.web.web_forms import WebForm

router = APIRouter()

NAVIGATION = {
    "/predict": "Predict",
    "/plan": "Plan",
    "/simulate": "Simulate",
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


def _render(template: str, **values: Any) -> Markup:
    return Markup(_environment().get_template(template).render(**values))


def respond(
    request: Request,
    title: str,
    sections: Sequence[html.Section] = (),
    *,
    subtitle: str = "",
    form: WebForm | None = None,
    figures: Sequence[tuple[str, str]] = (),
    notes: Sequence[str] = (),
    problem: str = "",
    waiting: Markup | None = None,
    status: int = 200,
) -> HTMLResponse:
    page = _render(
        "page.html",
        **{"title": title, "subtitle": subtitle, "form": form, "figures": figures, "notes": notes},
        **{"problem": problem, "waiting": waiting},
        sections=sections,
        has_charts=any('class="chart"' in section.body for section in sections),
        navigation=NAVIGATION,
        path=request.url.path,
    )
    return HTMLResponse(page, status)


def progress_note(status: str, address: str) -> Markup:
    """It asks `address` for the status, and loads the page again when there is none."""
    return _render("progress.html", status=status, address=address)


def facts(rows: Sequence[tuple[str, object]]) -> Markup:
    return _render("facts.html", rows=rows)


def link(text: str, path: str, **query: Any) -> Markup:
    query = {name: value for name, value in query.items() if value}
    return Markup('<a href="{}">{}</a>').format(f"{path}?{urlencode(query)}" if query else path, text)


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
            Markup("<code>{} {}</code>").format(method.upper(), path),
            operation.get("description", "").replace("`", ""),
            ", ".join(each["name"] for each in operation.get("parameters", ()) if each["in"] == "query"),
            "token" if "security" in operation else "",
        )
        for path, operations in request.app.openapi()["paths"].items()
        for method, operation in operations.items()
    ]
    body = html.table(("Route", "What it does", "Query", "Needs"), rows)
    schema = Markup("<p>Send a token as <code>Authorization: Bearer TOKEN</code>. The full schema is {}.</p>")
    return respond(
        request, "API", [html.Section("Routes", body + schema.format(link("openapi.json", "/openapi.json")))]
    )
