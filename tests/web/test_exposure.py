import subprocess
import sys
from dataclasses import replace

import httpx
import pytest
from fastapi.testclient import TestClient

from runcast import RuncastError
from runcast.hardware.catalogue import find_device, save_device
from runcast.results.remote import Pool
from runcast.results.store.database import Database
from runcast.web.app import create_app
from runcast.web.known_devices import known_devices


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_the_personal_store_is_not_served_to_other_machines(cli, runcast_home, monkeypatch, host):
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("it began to listen"))
    for store in ((), ("--store", runcast_home / "results.db")):
        refused = cli("serve", "--host", host, *store)
        assert (refused.status, "your own records" in refused.stderr) == (2, True)


def test_the_personal_store_is_not_served_through_a_proxy_or_another_name():
    with Database() as database, TestClient(create_app(database, None, personal=True), "http://127.0.0.1") as client:
        headers = ({}, {"Host": "pool.example"}, {"X-Forwarded-For": "192.0.2.1"})
        assert [client.get("/api/v1/results", headers=each).status_code for each in headers] == [200, 403, 403]


@pytest.mark.parametrize("host", ["pool.example", "192.0.2.1:8000", "localhost.example", "127.0.0.1.example"])
def test_a_token_never_goes_to_another_host_over_plain_http(monkeypatch, host):
    monkeypatch.setattr(httpx.Client, "send", lambda *_, **__: pytest.fail("it sent a request"))
    with pytest.raises(RuncastError, match="plain HTTP"):
        Pool(f"http://{host}", "secret").push([])
    assert Pool(f"https://{host}/", "secret").url == f"https://{host}"


def test_the_servers_own_process_never_loads_torch(tmp_path):
    code = f"""
import sys
from contextlib import closing
from fastapi.testclient import TestClient
from runcast.cli.commands import serve
from runcast.results.benchmark_record import parse_record
from runcast.results.store.database import Database
from runcast.results.store.writes import add_records
from runcast.web.answer_queue import AnswerQueue
from runcast.web.app import create_app

run = dict(source="runcast", status="ok", model="alexnet", device="Tesla T4", details=dict(kind="preset"))
with Database({str(tmp_path / "pool.db")!r}) as database, closing(AnswerQueue(personal=False)) as queue:
    add_records(database, [parse_record(dict(run, samples_seconds=[1.0], options=dict(batch=2)))])
    client = TestClient(create_app(database, queue))
    for path in ("/api/v1/predict", "/api/v1/answers/predict", "/predict", "/accuracy"):
        while (answer := client.get(path, params=dict(model="alexnet", on="t4"))).status_code == 202:
            pass
        assert answer.status_code == 200, answer.text
assert "Mean error" in answer.text
print([name for name in ("torch", "transformers", "timm") if name in sys.modules])
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ended.stdout == "[]\n", ended.stderr


def test_a_public_server_keeps_its_owners_devices_to_itself():
    save_device(replace(find_device("t4"), name="prototype"))
    with Database() as database:
        seen = [{each.name for each in known_devices(database, own_devices=own)} for own in (True, False)]
    assert seen[0] - seen[1] == {"prototype"}
