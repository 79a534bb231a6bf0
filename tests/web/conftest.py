import shutil
import socket
import threading
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest
import uvicorn
from playwright.sync_api import sync_playwright

from runcast.cli.commands.serve import predict_preset
from runcast.results.benchmark_record import parse_record
from runcast.results.store import tokens
from runcast.results.store.database import Database
from runcast.results.store.writes import add_records
from runcast.sources.workloads.presets import PRESETS
from runcast.web.answer_queue import AnswerQueue
from runcast.web.app import create_app
from runcast.web.forecasts import Forecaster


@pytest.fixture
def result():
    def make(model="net", seconds=(1.0,), **values):
        usual = {"source": "runcast", "device": "cpu", "status": "ok"}
        return parse_record({**usual, "model": model, "samples_seconds": list(seconds), **values})

    return make


@pytest.fixture(scope="session")
def answers():
    """One worker for all the servers, since it takes a while to load torch."""
    with closing(AnswerQueue(personal=False)) as queue:
        yield queue


@pytest.fixture(scope="module")
def browser(need):
    need(program := shutil.which("chromium"), "Chromium")
    offline = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=offline)


@pytest.fixture
def page(browser, server):
    """Fails the test if a script fails, or if anything is asked of another server."""
    with browser.new_context(base_url=server.url) as context:
        page, problems = context.new_page(), []
        page.set_default_timeout(200_000)
        page.on("pageerror", problems.append)
        page.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
        page.on("request", lambda request: request.url.startswith(server.url) or problems.append(request.url))
        yield page
    assert problems == []


@pytest.fixture
def server(tmp_path, answers):
    """A real server on a free loopback port, with a store of its own and one token."""
    with Database(tmp_path / "pool.db") as database, socket.create_server(("127.0.0.1", 0)) as listener:
        app = create_app(database, Forecaster(tuple(PRESETS), predict_preset), answers)
        running = uvicorn.Server(uvicorn.Config(app, log_config=None))
        thread = threading.Thread(target=running.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx.Client(base_url=url, trust_env=False, timeout=300) as http:
                token = tokens.create_token(database, "first")
                yield SimpleNamespace(
                    url=url,
                    http=http,
                    token=token,
                    authorised={"Authorization": f"Bearer {token}"},
                    database=database,
                    file=tmp_path / "pool.db",
                    add=lambda *records: add_records(database, records),
                )
        finally:
            running.should_exit = True
            thread.join()
