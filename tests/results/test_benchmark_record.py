import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runcast.base.errors import RuncastError
from runcast.results.benchmark_record import parse_record, process_minima
from runcast.results.privacy import clean, personal_field, without_own_names


def test_id_is_the_hash_of_the_sorted_content_without_defaults(result):
    content = b'{"device":"cpu","model":"net","samples_seconds":[1.0],"source":"runcast","status":"ok"}'
    assert result(error="", options={}).id == hashlib.sha256(content).hexdigest()[:32]
    assert result(samples_seconds=[1.5]).id != result().id


def test_id_survives_a_tool_that_rewrites_whole_floats(result):
    floats = result(samples_seconds=[2.0], details={"config": {"theta": 10000.0}}, reported={"rounds": 3.0})
    assert floats.id == result(samples_seconds=[2], details={"config": {"theta": 10000}}, reported={"rounds": 3}).id


def test_printed_record_reads_back_and_an_edit_is_noticed(result):
    record = result(options={"batch": 4}, measured_at="2026-01-01T01:00:00+01:00", layers=[{"name": "a"}])
    printed = json.loads(json.dumps(record.to_dict()))
    assert parse_record(printed) == record
    assert printed["measured_at"] == "2026-01-01T00:00:00+00:00"
    with pytest.raises(RuncastError, match="does not match its id"):
        parse_record(printed | {"samples_seconds": [0.5]})


def test_figures_come_from_the_samples_unless_the_source_states_them(result):
    record = result(samples_seconds=[1, 2, 9, 4, 6], samples_per_process=[3, 2], options={"batch": 8})
    assert (record.median_seconds, record.min_seconds, record.samples_per_second) == (4, 1, 2)
    assert process_minima(record) == [1, 4]
    throughput_only = result(samples_seconds=[], reported={"samples_per_second": 7})
    assert (throughput_only.median_seconds, throughput_only.samples_per_second) == (None, 7)


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"samples_seconds": [float("nan")]}, "samples_seconds"),
        ({"samples_seconds": [-1]}, "samples_seconds"),
        ({"samples_seconds": ["1"]}, "samples_seconds"),
        ({"samples_per_process": [2]}, "samples_per_process"),
        ({"options": {"batch": "many"}}, "batch"),
        ({"options": {"mode": ["train"]}}, "mode"),
        ({"details": {"x": float("inf")}}, "range"),
        ({"details": {"x": "\ud800"}}, "surrogate"),
        ({"model": "a\0b"}, "model"),
        ({"measured_at": "yesterday"}, "measured_at"),
        ({"user": "someone"}, "user"),
    ],
)
def test_faulty_record_is_refused_with_its_cause(result, values, named):
    with pytest.raises(RuncastError, match=named):
        result(**values)


@pytest.mark.parametrize(
    ("text", "cleaned"),
    [
        ("cannot open '/srv/team/data/x.bin'", "cannot open '.../x.bin'"),
        ("test_read[/home/someone/x.bin]", "test_read[.../x.bin]"),
        ("cd /home/someone", "cd ~"),
        (r"C:\Users\someone\x.py", ".../x.py"),
        ("BM_read//home/someone/x", "BM_read/~/x"),
        ("ask someone@example.org at 192.168.1.20", "ask <email> at <address>"),
        ("https://me:secret@example.org/a", "https://example.org/a"),
        ("HiKey960\0 board", "HiKey960 board"),
    ],
)
def test_paths_and_addresses_are_removed(text, cleaned):
    assert clean(text) == cleaned


@pytest.mark.parametrize(
    "name", ["BM_copy<int>/8/threads:2", "org/model-7b", "E5-2650 v3 @ 2.30GHz", "Samples/s", "a / b"]
)
def test_ordinary_names_are_kept(name):
    assert clean(name) == name


@given(st.lists(st.sampled_from(["/", "\\", "home", "a", "~", " ", "@", ".", "b.org", "C:", "[", "://"])).map("".join))
def test_cleaned_text_passes_the_check_before_a_push(text):
    assert personal_field({"device": clean(text)}) is None


def test_own_user_and_host_names_are_removed(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "box7.lab.example")
    monkeypatch.setattr("getpass.getuser", lambda: "someone")
    assert without_own_names("someone_net.py failed on BOX7") == "user_net.py failed on host"
    assert personal_field({"device": "box7", "notes": ["by someone"]}) == "notes"


@pytest.mark.parametrize(("scenario", "p90"), [("SingleStream", 0.5), ("MultiStream", None)])
def test_a_published_percentile_is_no_minimum_or_mean(result, scenario, p90):
    record = result(samples_seconds=[0.5], reported={"published_seconds": 0.5}, choices={"scenario": scenario})
    assert (record.min_seconds, record.mean_seconds, record.p90_seconds) == (None, None, p90)
