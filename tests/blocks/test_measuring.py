import csv
import json
import platform
from pathlib import Path

import pytest
from distributed import LocalCluster

from runcast.blocks import measuring
from runcast.blocks.formats.messages import read_binary_records
from runcast.measure.campaign.journal import Journal

pytestmark = pytest.mark.usefixtures("linux_x86")

MEASURE = "measure", "--patience", "0s"
GOOD = ["4801d8", "480fafc0", "488b00", "4829d1", "49f7d0"]


def records(path):
    return [record for _, record in read_binary_records(Path(path))]


def hexes(path):
    return [b"".join(one.machine_code for one in r.basic_block.machine_instructions).hex() for r in records(path)]


@pytest.fixture
def good(blocks):
    Path("good.txt").write_text("\n".join(GOOD))
    return "good.txt"


def test_measuring_writes_shards_a_vocabulary_and_the_failures(blocks):
    Path("in.csv").write_text("\n".join([*GOOD[:3], "0f05", "31c9f7f1", "4801", "ebfe"]))
    result = blocks(*MEASURE, "in.csv", "-o", "out.tfrecord", "--shards", 2, "--cpu", "mine", "--workers", 1, "--json")
    summary = json.loads(result.stdout)
    assert (summary["blocks"], summary["measured"]) == (7, 3)
    assert summary["failures"] == {"system call": 1, "arithmetic fault": 1, "undecodable": 1, "branch": 1}
    assert hexes("out-00000-of-00002.tfrecord") == ["4801d8", "488b00"]

    (record,) = records("out-00001-of-00002.tfrecord")
    assert record.basic_block.canonicalized_instructions[0].mnemonic == "IMUL"
    assert [(one.source, len(one.inverse_throughput_cycles)) for one in record.inverse_throughputs] == [
        ("runcast: mine", 1)
    ]
    named = {token for token in Path("out.vocab.txt").read_text().split() if not token.startswith("_")}
    assert named == {"ADD", "IMUL", "MOV", "RAX", "RBX", "EFLAGS"}
    assert list(csv.reader(Path("out.failures.csv").read_text().splitlines()))[1] == [
        "0f05",
        "system call",
        "in.csv, line 4",
        "",
    ]
    assert not list(Path().glob("*.partial*"))


def test_an_interrupted_run_resumes_where_it_stopped(blocks, good, monkeypatch):
    def add_then_interrupt(journal, *outcome, add=Journal.add):
        add(journal, *outcome)
        raise KeyboardInterrupt

    monkeypatch.setattr(measuring, "CHUNK_BLOCKS", 2)
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", add_then_interrupt)
        blocks(*MEASURE, good, "-o", "out.tfrecord", "--workers", 1, status=130)
    assert not Path("out.tfrecord").exists()
    assert "other inputs" in blocks(*MEASURE, good, "--limit", 3, "-o", "out.tfrecord", status=2).stderr
    assert json.loads(blocks(*MEASURE, good, "-o", "out.tfrecord", "--json").stdout)["resumed"] == 2
    assert hexes("out.tfrecord") == GOOD


def test_a_dask_cluster_measures_a_function_of_a_binary(blocks, binaries):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://", "processes": False}
    with LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        blocks(
            *MEASURE, binaries / "code.so", "-s", "total", "-o", "o.tfrecord", "--scheduler", cluster.scheduler_address
        )
    assert hexes("o.tfrecord") == ["31c0", "4803074883c70848ffce"]


def test_when_nothing_can_be_measured_the_reasons_are_still_kept(blocks):
    Path("in.txt").write_text("f4\n")
    assert "no block could be measured" in blocks(*MEASURE, "in.txt", "-o", "out.tfrecord", status=2).stderr
    assert "privileged instruction" in Path("out.failures.csv").read_text()
    assert not Path("out.tfrecord").exists()


def test_an_existing_side_file_is_not_replaced(blocks, good):
    Path("out.vocab.txt").write_text("mine")
    assert "--overwrite" in blocks(*MEASURE, good, "-o", "out.tfrecord", status=2).stderr
    assert Path("out.vocab.txt").read_text() == "mine"


def test_another_platform_cannot_measure_but_can_predict(blocks, good, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert "needs Linux on x86-64" in blocks(*MEASURE, good, "-o", "out.tfrecord", status=2).stderr
    assert len(json.loads(blocks("predict", good, "--cpu", "skl", "--json").stdout)) == len(GOOD)
