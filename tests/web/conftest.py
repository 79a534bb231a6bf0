import html
import re
import shutil
import socket
import threading
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest
import uvicorn
from playwright.sync_api import sync_playwright

from runcast.results.benchmark_record import parse_record
from runcast.results.store import tokens
from runcast.results.store.database import Database
from runcast.results.store.writes import add_records
from runcast.web import answer_queue
from runcast.web.answer_queue import AnswerQueue
from runcast.web.app import create_app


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
def screen():
    """A desktop's. A module for another overrides this."""
    return {}


@pytest.fixture
def page(browser, server, screen):
    """Fails the test if a script fails, or if anything is asked of another server."""
    with browser.new_context(base_url=server.url, **screen) as context:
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
        app = create_app(database, answers)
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


@pytest.fixture(autouse=True)
def no_rate_limit(monkeypatch):
    monkeypatch.setattr(answer_queue, "MAX_PER_MINUTE", 1000)


@pytest.fixture
def visit(server):
    """Gets a page, and waits for its answer as a browser would."""

    def get(address):
        while (answer := server.http.get(address)).status_code == 202:
            pass
        return answer

    return get


@pytest.fixture
def ask(server, visit):
    """Sends a form, and gives the page of its answer."""

    def send(path, **fields):
        answer = server.http.post(path, data=fields)
        if answer.is_redirect:
            answer = visit(answer.headers["location"])
        found = re.search(r'role="alert">(.*?)</p>', answer.text, re.DOTALL)
        answer.problem = found and html.unescape(found[1])
        return answer

    return send
