"""Putting the service together."""

import logging
from collections.abc import Awaitable, Callable
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from runcast.base.errors import RuncastError
from runcast.results.remote import API, is_loopback
from runcast.results.store.database import Database, StoreError
from runcast.results.store.pool import NotYours
from runcast.results.store.queries import UnknownRecord
from runcast.views.report import Report
from runcast.web import accuracy_page, api, chart_pages, front_page, question_pages, record_pages, rendering
from runcast.web.answer_queue import AnswerQueue, TooBusy
from runcast.web.relabelling import Labels

_STATUSES: dict[type, int] = {UnknownRecord: 404, NotYours: 403, StoreError: 503, TooBusy: 429}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' data:; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def create_app(
    database: Database, answers: AnswerQueue, *, personal: bool = False, own_devices: bool = True
) -> FastAPI:
    """A `personal` store is served to this machine only. `own_devices` offers those that the owner added too."""
    # FastAPI's own documentation pages load their scripts from the internet, so /api stands in for them.
    app = FastAPI(title="runcast", version=version("runcast"), docs_url=None, redoc_url=None)
    app.state.database, app.state.answers = database, answers
    app.state.personal, app.state.own_devices = personal, own_devices
    app.state.forecasts = accuracy_page.RecentForecasts()
    app.include_router(api.router, prefix=API)
    for pages in (front_page, record_pages, chart_pages, accuracy_page, rendering, question_pages):
        app.include_router(pages.router, include_in_schema=False)
    app.add_exception_handler(RuncastError, _refuse)
    app.add_exception_handler(HTTPException, _refuse)
    app.middleware("http")(_add_headers)
    return app


def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    else:
        status, message, headers = _STATUSES.get(type(error), 422), str(error), None
    if isinstance(error, StoreError):
        logging.getLogger("uvicorn.error").error("%s", error)
        message = "the server cannot use its store just now. Its log says why."
    message = message.encode(errors="backslashreplace").decode()
    if request.url.path.startswith(API):
        return JSONResponse({"detail": message}, status, headers)
    title = "Not found" if status == 404 else "That did not work"
    if form := getattr(request.state, "form", None):
        title, message = rendering.TITLES[request.url.path], Labels(form.fields).message(message) or message
    return rendering.respond(request, Report(title=title), form=form, problem=message, status=status)


async def _add_headers(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    # A proxy, or a web page that points its own name at 127.0.0.1, would bring others to a personal store.
    is_relayed = not is_loopback(request.url.hostname or "") or {"forwarded", "x-forwarded-for"} & set(request.headers)
    if request.app.state.personal and is_relayed:
        return JSONResponse({"detail": "a personal store is served to its own machine only. Serve a --store."}, 403)
    response = await call_next(request)
    response.headers.update(_HEADERS)
    return response
