import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from runcast.results import remote
from runcast.results.export import envelope
from runcast.results.store import tokens
from runcast.results.store.database import Database
from runcast.results.store.writes import add_records


@pytest.fixture
def as_user(cli, monkeypatch, tmp_path):
    def run(user, *arguments, records=()):
        monkeypatch.setenv("RUNCAST_HOME", str(tmp_path / user))
        with Database() as database:
            add_records(database, records, label="private", local={"model": "/srv/private.py:f"})
        return cli(*arguments)

    return run


def served(server):
    return [each["model"] for each in server.http.get("/api/v1/results").json()["results"]]


def test_push_shows_what_leaves_and_sends_nothing_unasked(as_user, server, result):
    record = result(host={"os": "Some OS"})
    asked = as_user("a", "results", "push", server.url, "--token", server.token, records=[record])
    assert asked.status == 2
    assert all(text in asked.stderr for text in (record.id[:12], "Some OS", "--yes"))
    dry = as_user("a", "results", "push", server.url, "--dry-run")
    assert json.loads(dry.stdout) == json.loads(json.dumps(envelope([record])))
    assert "private" not in dry.stdout
    assert "needs a token" in as_user("a", "results", "push", server.url, "--yes").stderr
    assert "wrong or revoked" in as_user("a", "results", "push", server.url, "--yes", "--token", "x").stderr
    assert served(server) == []


def test_push_holds_back_a_record_with_a_path(as_user, server, result):
    push = ("results", "push", server.url, "--token", server.token, "--yes")
    refused = as_user("a", *push, records=[result(notes=["see /home/someone/log"])])
    assert (refused.status, '"notes"' in refused.stderr, served(server)) == (2, True, [])
    assert (as_user("a", *push, "--allow-personal").status, served(server)) == (0, ["net"])


def test_records_travel_and_a_retraction_follows_them(as_user, server, result, monkeypatch):
    monkeypatch.setattr(remote, "_CHUNK_BYTES", 20_000)
    records = [result(f"m{n}") for n in range(520)]
    pushed = as_user("a", "results", "push", server.url, "--token", server.token, "--yes", "--json", records=records)
    assert json.loads(pushed.stdout) == {"added": 520, "known": 0, "retracted": 0}
    assert json.loads(as_user("b", "results", "pull", server.url, "--json").stdout)["added"] == 520

    other = ("--token", tokens.create_token(server.database, "second"))
    assert "nothing to push" in as_user("b", "results", "push", server.url, "--yes", *other).stderr
    assert (
        "only the token that uploaded" in as_user("b", "results", "retract", server.url, records[-1].id, *other).stderr
    )
    assert as_user("a", "results", "retract", server.url, records[-1].id[:12], "--token", server.token).status == 0
    assert served(server)[0] == "m518"
    removed = [json.loads(as_user(user, "results", "pull", server.url, "--json").stdout)["removed"] for user in "ab"]
    assert removed == [0, 1]


def test_a_shared_device_never_replaces_one_of_the_users_unasked(as_user, server, tmp_path):
    for user, memory in (("a", 24), ("b", 48)):
        (tmp_path / "card.toml").write_text(f'name = "card"\nmem_gb = {memory}\nmem_bw_gb_s = 900\nfp32_tflops = 30')
        assert as_user(user, "devices", "add", tmp_path / "card.toml").status == 0
    push = ("results", "push", server.url, "--token", server.token, "--yes", "--calibrated", "card")
    assert [as_user("a", *push, *name).status for name in (["--name", "local"], ["--name", "T4"], [])] == [2, 2, 0]
    assert as_user("a", "results", "pull", server.url).status == 0
    own = tmp_path / "b" / "devices" / "card.json"
    assert "--overwrite" in as_user("b", "results", "pull", server.url).stderr
    assert json.loads(own.read_text())["memory_bytes"] == 48 * 2**30
    as_user("b", "results", "pull", server.url, "--overwrite")
    assert json.loads(own.read_text())["memory_bytes"] == 24 * 2**30


def test_a_server_is_not_trusted(cli, result, runcast_home):
    good = envelope([result("good")])["results"][0]
    page = {
        "ids": [],
        "results": [good, good | {"model": "forged"}],
        "devices": [{"device": {"name": "../x"}}],
        "next": 1,
    }
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_response(302 if self.path.startswith("/moved") else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(page).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as fake:
        threading.Thread(target=fake.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{fake.server_port}"
        pulled, moved = cli("results", "pull", url, "--json"), cli("results", "pull", f"{url}/moved")
        fake.shutdown()
    assert (pulled.status, json.loads(pulled.stdout)["added"], "does not match its id" in pulled.stderr) == (2, 1, True)
    assert not (runcast_home / "devices").exists()
    assert ("has moved" in moved.stderr, "/elsewhere" in paths) == (True, False)
    assert "must look like" in cli("results", "pull", "pool.example.org").stderr
