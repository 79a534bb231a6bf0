import json
import os

import pyarrow.parquet as pq
import pytest

from runcast.hardware.catalogue import find_device
from runcast.hardware.host import describe_host
from runcast.measure.operators import in_place
from runcast.step.costs.calibrated.stored import measured_on

QUICK = ("--time", "1ms", "--workers", "1", "--device", "cpu")
OWN = """
import os, torch

def squash(rows, fate="fine"):
    if fate == "crash":
        os._exit(3)
    if fate == "huge":
        torch.empty(2**60, dtype=torch.uint8)
    return (lambda x: torch.tanh(x) * 2), (torch.randn(rows, 8),)
"""
MODEL = """
import torch

def build():
    return torch.nn.Sequential(*(torch.nn.Linear(48, 48) for _ in range(3))), (torch.randn(5, 48),), {}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_sweep_file_with_a_users_operator_survives_its_failures_and_can_be_fitted(cli, folder):
    (folder / "own.py").write_text(OWN)
    (folder / "sweep.toml").write_text(
        '[[sweep]]\noperator = "linear"\nbatch = "2:4"\nin_features = 16\nout_features = 24\n'
        '[[sweep]]\noperator = "own.py:squash"\npass = "forward"\nrows = 3\nfate = ["fine", "crash"]\n'
        '[[sweep]]\noperator = "own.py:squash"\npass = "forward"\nrows = 3\nfate = "huge"\n'
    )
    done = cli("record", "sweep.toml", "-o", "data.parquet", "--json", *QUICK)
    assert (done.status, json.loads(done.stdout)["rows"], json.loads(done.stdout)["failed"]) == (0, 7, 2)
    assert not (folder / "data.parquet.partial").exists()

    rows = pq.read_table("data.parquet").to_pylist()
    assert [row["failure"] for row in rows] == [None] * 5 + ["crashed", "out of memory"]
    assert {row["hardware_id"] for row in rows} == {describe_host().hardware_id}
    assert str(folder) not in str(rows)
    forward, backward, own = [json.loads(rows[index]["kernels"]) for index in (0, 1, 4)]
    assert [(kernel["m"], kernel["n"], kernel["k"]) for kernel in forward] == [(2, 24, 16)]
    assert [kernel["type"] for kernel in backward].count("Matmul") == 2
    assert [kernel["name"] for kernel in own] == ["tanh", "mul"]

    assert json.loads(cli("fit", "data.parquet", "--json").stdout)["devices"][0]["name"] == "local"
    merged = cli("record", "--merge", "data.parquet", "data.parquet", "-o", "all.csv", "--json")
    assert json.loads(merged.stdout)["rows"] == 7


def test_a_models_repeated_layer_is_one_operator_and_then_prices_the_model(cli, folder):
    (folder / "model.py").write_text(MODEL)
    assert cli("record", "--model", "model.py:build", "--threads", "1", "-o", "own.parquet", *QUICK).status == 0
    rows = pq.read_table("own.parquet").to_pylist()
    assert [(row["operator"], row["visit"]) for row in rows] == [("addmm", 1), ("addmm", 2), ("addmm", 3)]
    assert all(row["timed_in_model"] for row in rows)
    assert cli("fit", "own.parquet").status == 0
    (prediction,) = json.loads(cli("predict", "model.py:build", "--on", "local", "--json").stdout)
    (kernel,) = measured_on(find_device("local")).items()
    assert (kernel[0].m, kernel[0].n, kernel[0].k) == (5, 48, 48)
    assert prediction["seconds"] == pytest.approx(3 * kernel[1])


def recorded(cli, model):
    done = cli("record", "--model", model, "--threads", "1", "-o", "own.parquet", "--json", *QUICK)
    rows = pq.read_table("own.parquet").to_pylist()
    kinds = {(row["operator"], row["failure"], row.get("timed_in_model")) for row in rows}
    return kinds, " ".join(json.loads(done.stdout)["notes"])


def test_a_model_too_large_to_run_has_its_operators_timed_by_themselves(cli, folder, monkeypatch):
    monkeypatch.setattr(in_place, "_MOST_MEMORY_SHARE", 0)
    (folder / "model.py").write_text(MODEL)
    kinds, notes = recorded(cli, "model.py:build")
    assert kinds == {("addmm", None, None)}
    assert "by itself, since it needs" in notes


def test_a_model_that_fails_in_the_worker_still_has_its_operators_timed(cli, folder):
    only_here = f"def build():\n    import os\n    assert os.getpid() == {os.getpid()}, 'no weights there'"
    (folder / "model.py").write_text(MODEL.replace("def build():", only_here))
    kinds, notes = recorded(cli, "model.py:build")
    assert kinds == {("model", "error", None), ("addmm", None, None)}
    assert "no weights there" in notes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["liner"], "unknown operator"),
        (["--batch", "8:1", "linear"], "is empty"),
        (["linear", "--batch=1", "--batch", "2"], "given twice"),
        (["linear", "--batch", "1", "2"], "without spaces"),
        (["linear", "--threads", "0"], "threads"),
        (["linear", "--workers", "0"], "workers"),
        (["absent.toml"], "cannot read"),
        (["--model", "gpt2", "--bach", "2"], "Did you mean batch"),
        ([], "takes one operator"),
    ],
)
def test_bad_input_is_refused_before_any_work(cli, folder, arguments, message):
    done = cli("record", *arguments, "-o", "data.parquet")
    assert (done.status, list(folder.iterdir())) == (2, [])
    assert message in done.stderr


@pytest.mark.parametrize(
    "command",
    [("record", "linear", "-o"), ("calibrate", "-o"), ("calibrate", "--data"), ("record", "--merge", "x", "-o")],
)
def test_an_existing_output_is_kept(cli, folder, command):
    (folder / "data.csv").write_text("precious")
    done = cli(*command, "data.csv")
    assert (done.status, (folder / "data.csv").read_text()) == (2, "precious")
    assert "--overwrite" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--time", "1s"], "at least 10 s"), (["--name", "t4"], "built-in"), (["--data", "a.txt"], "format")],
)
def test_a_bad_calibration_is_refused_before_any_work(cli, runcast_home, arguments, message):
    done = cli("calibrate", *arguments)
    assert (done.status, list(runcast_home.iterdir())) == (2, [])
    assert message in done.stderr
