import json
import shutil

import pytest

import runcast
from runcast.base.errors import RuncastError, describe
from runcast.hardware.host import describe_host
from runcast.measure.bench import processes
from runcast.measure.bench.bench_worker import time_workload
from runcast.measure.campaign.outcomes import Outcome
from runcast.results.benchmark_record import content, parse_record
from runcast.results.store.database import Database
from runcast.results.store.writes import add_records

QUICK = {"processes": 2, "seconds": 0.001, "threads": 1, "device": "cpu"}
FLAGS = ("--processes", 1, "--time", "1ms", "--threads", 1, "--device", "cpu")
FACTORY = """
import os, torch

class Net(torch.nn.Linear):
    def forward(self, x):
        if len(x) == 13:
            raise ValueError(f"unlucky in {__file__}")
        if len(x) == 14:
            os._exit(9)
        return super().forward(x)

def make():
    return Net(4, 3), (torch.ones(2, 4),), {}
"""


@pytest.fixture
def factory(tmp_path):
    (tmp_path / "net.py").write_text(FACTORY)
    return f"{tmp_path}/net.py:make"


@pytest.fixture
def in_process(monkeypatch):
    """Spares the tests an import of torch for each worker. Gives the tasks that ran."""
    tasks = []

    def run(worker, task):
        tasks.append(task[1])
        try:
            return Outcome(task[0], json.loads(json.dumps(time_workload(task[1]))))
        except Exception as error:
            return Outcome(task[0], failure="error", detail=describe(error))

    monkeypatch.setattr(processes.Worker, "run", run)
    return tasks


def elsewhere(record, tmp_path, **changes):
    """A store that has the record as a pull would give it."""
    record = parse_record(content(record) | changes)
    with Database(tmp_path / "other.db") as database:
        add_records(database, [record])
    return {"id": record.id, "store": tmp_path / "other.db"}


def test_each_combination_gets_a_whole_record_without_paths(in_process, factory, tmp_path, cli):
    records = runcast.bench(factory, mode="train", batch=[1, 5], dtype=["fp32", "bf16"], **QUICK)
    assert [(r.batch, r.dtype) for r in records] == [(1, "fp32"), (1, "bf16"), (5, "fp32"), (5, "bf16")]
    assert len(in_process) == 8
    record = records[0]
    assert (record.model, record.details["params"], len(record.samples_per_process)) == ("net.py:make", 4 * 3 + 3, 2)
    assert record.host["hardware_id"] == describe_host().hardware_id
    assert {"governor", "os", "cpu", "gpus"} <= record.host.keys()
    assert ("torch" in record.versions, "backward, adamw" in record.timed) == (True, True)
    listed = cli("results", "list", "--json").stdout
    assert [each["id"] for each in json.loads(listed)] == [record.id for record in records[::-1]]
    assert tmp_path.name not in listed


def test_a_failure_is_stored_with_its_reason_and_the_rest_go_on(in_process, factory, cli):
    done = cli("bench", factory, "--batch", "13,2", *FLAGS, "--json")
    failed, timed = json.loads(done.stdout)
    assert (done.status, failed["status"], failed["median_seconds"], timed["status"]) == (0, "failed", None, "ok")
    assert failed["error"] == "error: ValueError: unlucky in .../net.py"


@pytest.mark.parametrize(
    ("times", "count"), [([1, 2, 1, 1, 3], 5), ([1, 2, 3, 1, 2, 2, 1], 7), ([2**n for n in range(10)], 10)]
)
def test_processes_are_added_while_the_fastest_disagree(monkeypatch, times, count):
    remaining = iter(times)
    value = {"options": {}, "params": 1, "device": "cpu"}
    monkeypatch.setattr(processes.Worker, "run", lambda *_: Outcome("", value | {"seconds": [next(remaining)]}))
    (record,) = runcast.bench("alexnet")
    assert record.samples_seconds == tuple(times)
    assert any("disagree" in note for note in record.notes) == (count == 10)


def test_a_crash_ends_only_the_fresh_process(factory, cli):
    done = cli("bench", factory, "--batch", 14, *FLAGS)
    assert (done.status, "crashed: exit status 9" in done.stderr) == (2, True)
    assert [each["status"] for each in json.loads(cli("results", "list", "--json").stdout)] == ["failed"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("absent.py:make",), "cannot read absent.py"),
        (("alexnet", "--batch", "1,x"), "cannot read --batch"),
        (("alexnet", "--dtype", "fp32,fp7"), "unknown dtype"),
        (("alexnet", "--threads", "1,9999"), "cannot time on 9999 threads"),
        (("alexnet", "--processes", "0"), "processes must be"),
        (("alexnet", "--time", "0"), "more than zero"),
        (("alexnet", "--device", "abacus"), "no torch device"),
    ],
)
def test_bad_input_stores_nothing(in_process, cli, arguments, cause):
    done = cli("bench", *arguments)
    assert (done.status, cause in done.stderr) == (2, True)
    assert cli("results", "list", "--json").stdout == "[]\n"


def test_replay_shows_that_the_code_has_changed(in_process, factory, tmp_path, cli):
    (record,) = runcast.bench(factory, batch=3, **QUICK)
    (tmp_path / "net.py").write_text(FACTORY + "# changed")
    replayed = json.loads(cli("results", "replay", record.id[:8], "--time", "1ms", "--json").stdout)
    assert (replayed["replay"]["options"], replayed["replay"]["choices"]) == (record.options, record.choices)
    assert replayed["replay"]["details"]["replay_of"] == record.id
    assert [each["name"] for each in replayed["comparison"]["differences"]] == ["code_sha256"]


def test_someone_elses_record_cannot_name_code_to_run(in_process, factory, tmp_path, monkeypatch):
    (record,) = runcast.bench(factory, **QUICK)
    monkeypatch.chdir(tmp_path)
    for kind in ("factory", "hub", "timm", "preset", "config"):
        with pytest.raises(RuncastError, match="--model"):
            runcast.replay(**elsewhere(record, tmp_path, details={"kind": kind}), **QUICK)
    assert len(in_process) == 2
    trusting = elsewhere(record, tmp_path, options=record.options | {"trust_remote_code": True})
    assert runcast.replay(**trusting, model=factory, **QUICK).status == "ok"
    assert in_process[-1]["options"]["trust_remote_code"] is False


def test_a_config_travels_with_its_record(in_process, tmp_path):
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_layer": 1, "n_embd": 8, "n_head": 2}
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny" / "config.json").write_text(json.dumps(config | {"_name_or_path": "private"}))
    (record,) = runcast.bench(tmp_path / "tiny", mode="generate", seq=4, new_tokens=2, **QUICK)
    assert (record.model, record.status, record.details["config"]) == ("tiny/config.json", "ok", config)
    shutil.rmtree(tmp_path / "tiny")
    rerun = runcast.replay(**elsewhere(record, tmp_path), **QUICK)
    assert (rerun.status, rerun.options, rerun.details["params"]) == ("ok", record.options, record.details["params"])


def test_the_caffe2_record_reruns_as_pytorch_beside_the_original(cli, shared_data):
    cli("results", "import", shared_data / "results" / "ck-crowd")
    (original,) = json.loads(cli("results", "list", "--json").stdout)
    shown = cli("results", "replay", original["id"], "--processes", 1, "--time", "1ms", "--threads", 1, "-v")
    rerun = json.loads(cli("results", "list", "--source", "runcast", "--json").stdout)[0]
    assert rerun["options"].items() >= {"mode": "train", "optimizer": "none", "batch": 5}.items()
    assert (rerun["status"], rerun["choices"]["device"], rerun["details"]["params"]) == ("ok", "cpu", 61_100_840)
    assert all(text in shown.stdout for text in ("1.21 s", "Caffe2", "PyTorch", rerun["id"][:12], "E5-2650"))
