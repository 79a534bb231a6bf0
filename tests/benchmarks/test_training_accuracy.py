import json
import sys
from importlib import import_module
from pathlib import Path


def test_the_benchmark_scores_every_run_of_a_small_table(shared_data, tmp_path, monkeypatch, capsys):
    """No accuracy figure: this notices a change to the package that the benchmark has not followed."""
    data = tmp_path / "data"
    data.mkdir()
    (data / "simumax").symlink_to(shared_data / "training/simumax")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr(sys, "argv", ["", str(data), "--cache", str(tmp_path / "cache"), "--jobs", "1", "--json"])
    assert import_module("training_accuracy").main() == 0
    scores = json.loads(capsys.readouterr().out)
    assert {table: each["timed"] for table, each in scores.items()} == {"simumax": 22}
    assert scores["simumax"]["mean"] < 0.15
