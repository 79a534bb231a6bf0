import json
import socket
from urllib.parse import urlsplit

import pytest

import runcast
from runcast.results.export import envelope
from runcast.results.remote import MAX_UPLOAD_BYTES
from runcast.results.store import tokens, writes
from runcast.web import answer_queue

RESULTS = "/api/v1/results"


def test_a_missing_wrong_or_revoked_token_changes_nothing(server, result):
    kept = result("kept")
    server.http.post(RESULTS, json=envelope([kept]), headers=server.authorised).raise_for_status()
    tokens.revoke_token(server.database, "first")
    before = server.file.read_bytes()
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic eDp5"}, server.authorised):
        answers = [
            server.http.post(RESULTS, json=envelope([result()]), headers=headers),
            server.http.post("/api/v1/devices", json={}, headers=headers),
            server.http.delete(f"/api/v1/uploads/{kept.id}", headers=headers),
        ]
        assert [answer.status_code for answer in answers] == [401] * 3
    assert server.file.read_bytes() == before


def test_an_oversized_upload_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
        head = f"POST {RESULTS} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {server.token}\r\n"
        connection.sendall(f"{head}Content-Length: {10**12}\r\nConnection: close\r\n\r\n".encode())
        answer = connection.makefile().read()
    assert " 413 " in answer
    assert "limit of 16 MiB" in answer


def test_an_upload_of_unstated_length_is_cut_off_at_the_limit(server):
    parts = (b" " * 2**20 for _ in range(MAX_UPLOAD_BYTES // 2**20 + 1))
    answer = server.http.post(RESULTS, content=parts, headers=server.authorised)
    assert (answer.status_code, "limit of 16 MiB" in answer.text) == (413, True)


def test_a_faulty_upload_is_named_and_adds_nothing(server, result):
    good = envelope([result()])
    bodies = {
        b"[" * 1_000_000: "limit of 64 levels",
        b"[" * 65 + b"]" * 65: "limit of 64 levels",
        b"\xff\xfe{": "not valid JSON",
        b"[]": "not a runcast-results file",
        json.dumps(good | {"results": [*good["results"], {"\ud800": 1}]}).encode(): "result 2",
        json.dumps(good).replace("1.0", "2.0").encode(): "does not match its id",
    }
    for body, cause in bodies.items():
        answer = server.http.post(RESULTS, content=body, headers=server.authorised)
        assert (answer.status_code, cause in answer.json()["detail"]) == (422, True)
    assert server.http.get(RESULTS).json()["results"] == []


def test_listing_pages_through_a_filter_and_shows_nothing_local(server, result):
    records = [result("a", [n + 1]) for n in range(3)]
    writes.add_records(server.database, [*records, result("b")], label="private", local={"model": "private"})
    first = server.http.get(RESULTS, params={"model": "a", "limit": 2}).json()
    second = server.http.get(RESULTS, params={"model": "a", "limit": 2, "cursor": first["next"]}).json()
    assert [each["median_seconds"] for each in first["results"] + second["results"]] == [3, 2, 1]
    assert second["next"] is None
    for path in (RESULTS, f"{RESULTS}/{records[0].id}", f"/results/{records[0].id}"):
        assert "private" not in server.http.get(path).raise_for_status().text
    assert server.http.get(f"{RESULTS}/{'0' * 32}").status_code == 404


def test_the_server_predicts_only_presets_of_bounded_size(server, tmp_path):
    (tmp_path / "model.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    refusals = [
        ({"model": f"{tmp_path}/model.py:make"}, "only presets"),
        ({"model": "org/name"}, "only presets"),
        ({"model": "gpt2", "batch": 10**9}, "limit of 4,096"),
        ({"model": "gpt2", "batch": 4096, "seq": 1024}, "tokens in all"),
        ({"model": "gpt2", "on": "h10"}, "unknown device"),
    ]
    for query, cause in refusals:
        answer = server.http.get("/api/v1/predict", params={"on": "t4", **query})
        assert (answer.status_code, cause in answer.text) == (422, True)
    assert not (tmp_path / "ran").exists()


def test_the_api_gives_the_librarys_prediction(server):
    expected = runcast.predict("alexnet", batch=4, on="t4").to_dict()
    answer = server.http.get("/api/v1/predict", params={"model": "AlexNet", "on": "t4", "batch": 4}).json()
    times = ("seconds", "low_seconds", "high_seconds", "prefill_seconds", "decode_step_seconds")
    assert answer == {key: expected[key] for key in (*times, "peak_memory_bytes", "fits", "notes")}
    refused = server.http.get("/api/v1/predict", params={"model": "alexnet", "on": "t4", "dtype": "bf16"})
    assert (refused.status_code, "no bf16" in refused.json()["detail"]) == (422, True)


def test_the_api_and_the_accuracy_page_share_the_pages_rate_limit(server, result, monkeypatch):
    monkeypatch.setattr(answer_queue, "MAX_PER_MINUTE", 2)
    server.add(result("alexnet", device="Tesla T4", details={"kind": "preset"}, options={"batch": 7}))
    asked = {"model": "alexnet", "on": "t4", "dtype": "fp7"}
    paths = ("/api/v1/predict", "/api/v1/answers/predict", "/api/v1/predict", "/predict", "/accuracy")
    assert [server.http.get(path, params=asked).status_code for path in paths] == [422, 422, 429, 429, 429]


def test_a_stored_record_names_no_code_and_no_size_past_the_limit(server, visit, result, tmp_path):
    (tmp_path / "loss.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    run = {"device": "Tesla T4", "details": {"kind": "preset"}}
    server.add(result("alexnet", options={"mode": "train", "loss": f"{tmp_path}/loss.py:f"}, **run))
    server.add(result("alexnet", options={"batch": 5000}, **run))
    page = visit("/accuracy").text
    assert "1 left out: unknown workload option" in page
    assert "limit of 4,096" in page
    assert not (tmp_path / "ran").exists()


def test_openapi_marks_each_write_as_needing_a_token(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    secured = {(method, "security" in operation) for path in paths.values() for method, operation in path.items()}
    assert secured == {("get", False), ("post", True), ("delete", True)}


@pytest.mark.parametrize("odd", [[], {"a": [{}]}, "x" * 300, 10**30, 0, True])
def test_no_record_that_the_server_accepts_breaks_a_page(server, visit, result, odd):
    options = {"mode": "forward", "batch": 1, "seq": odd, "optimizer": odd, "task": odd, "image_size": odd}
    loose = {"choices": dict.fromkeys(["threads", "scenario", "library", "device"], odd), "layers": [{"seconds": odd}]}
    loose |= {"host": {"cpu": odd, "memory_bytes": odd}, "details": {"kind": "preset"}, "measured_at": "2020-01-01"}
    records = [result("alexnet", s, device="t4", options=options, **loose) for s in ([0, 0], [1e-320, 1e-320], [1e18])]
    server.http.post(RESULTS, json=envelope(records), headers=server.authorised).raise_for_status()
    for path in (
        "/results",
        "/devices",
        "/history",
        "/pareto",
        "/accuracy",
        RESULTS,
        *(f"/results/{r.id}" for r in records),
    ):
        assert visit(path).status_code == 200, path
