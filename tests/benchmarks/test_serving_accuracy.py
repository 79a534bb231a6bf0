import csv
import json
import sys
from importlib import import_module
from pathlib import Path

import pytest

from runcast.runtimes.serving_fit import shipped_fit

CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 2}
ROW = {"device": "h100-sxm", "gpus": 1, "tp": 1, "pp": 1, "ep": 1, "model": "a", "dtype": "bf16", "quantize": ""}
ROW |= {"kv_dtype": "", "engine": "vllm", "engine_version": "", "input_tokens": 500, "output_tokens": 20}
ROW |= {"concurrency": 4, "rate_per_s": "", "requests": "", "ttft_ms": 40, "tpot_ms": 2, "output_tokens_per_s": ""}


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return import_module


def write(folder, rows):
    (folder / "table").mkdir(exist_ok=True)
    (folder / "table" / "model_configs.json").write_text(json.dumps({"a": CONFIG}))
    with (folder / "table" / "e2e.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ROW)
        writer.writeheader()
        writer.writerows(ROW | row for row in rows)


def test_a_table_is_filled_with_what_the_benchmark_scores_whatever_was_measured(module, tmp_path, monkeypatch):
    write(tmp_path, [{}, {"tpot_ms": 99}, {"device": "no-such-gpu"}])
    files = (tmp_path / "table" / "e2e.csv", tmp_path / "table" / "model_configs.json", tmp_path / "out.csv")
    monkeypatch.setattr(sys, "argv", ["predict_table.py", *map(str, files)])
    module("predict_table").main()
    first, second, unknown = csv.DictReader(files[2].read_text().splitlines())
    run = next(module("serving_suite.runs").read_runs(tmp_path, tmp_path / "cache"))
    assert float(first["tpot_ms"]) == float(second["tpot_ms"]) == run.predicted(shipped_fit())["tpot_ms"]
    assert unknown["tpot_ms"] == unknown["ttft_ms"] == ""


def test_a_left_out_layout_has_no_say_in_its_own_prediction(module, tmp_path):
    def left_out(tpot_ms):
        write(tmp_path, [{"tpot_ms": tpot_ms}, {"gpus": 2, "tp": 2}])
        runs = list(module("serving_suite.runs").read_runs(tmp_path, tmp_path / "cache"))
        _, outcomes = module("serving_suite.left_out").fit_and_leave_out(runs, shipped_fit())
        return [each.predicted["tpot_ms"] for each in outcomes]

    (own, other), (own_after, other_after) = left_out(2), left_out(3)
    assert own_after == own
    assert other_after > other
