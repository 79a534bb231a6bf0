from dataclasses import replace

import httpx
import pytest
from fastapi.testclient import TestClient

from runcast import RuncastError
from runcast.hardware.catalogue import find_device, save_device
from runcast.results.remote import Pool
from runcast.results.store.database import Database
from runcast.web.app import create_app
from runcast.web.forecasts import Forecaster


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


def test_a_public_server_keeps_its_owners_devices_to_itself():
    save_device(replace(find_device("t4"), name="prototype"))
    with Database() as database:
        seen = [
            {each.name for each in Forecaster((), None, own_devices=own).devices(database)} for own in (True, False)
        ]
    assert seen[0] - seen[1] == {"prototype"}
