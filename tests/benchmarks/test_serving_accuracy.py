import csv
import json
import sys
from importlib import import_module
from pathlib import Path

import pytest

from runcast.runtimes.serving_fit import default_serving_fit

CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 2}
ROW = {"device": "h100-sxm", "gpus": 1, "tp": 1, "pp": 1, "ep": 1, "model": "a", "dtype": "bf16", "quantize": ""}
ROW |= {"kv_dtype": "", "engine": "vllm", "engine_version": "", "input_tokens": 500, "output_tokens": 20}
ROW |= {"concurrency": 4, "rate_per_s": "", "requests": "", "ttft_ms": 40, "tpot_ms": 2, "output_tokens_per_s": ""}
ROW |= {"tpot_low_ms": "", "tpot_high_ms": ""}


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return import_module


def write(folder, rows, table="table"):
    (folder / table).mkdir(exist_ok=True)
    (folder / table / "model_configs.json").write_text(json.dumps({"a": CONFIG}))
    with (folder / table / "e2e.csv").open("w", newline="") as file:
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
    assert float(first["tpot_ms"]) == float(second["tpot_ms"]) == run.predicted(default_serving_fit())["tpot_ms"]
    assert float(first["tpot_low_ms"]) < float(first["tpot_ms"]) < float(first["tpot_high_ms"])
    assert unknown["tpot_ms"] == unknown["ttft_ms"] == ""


def test_an_origin_has_no_say_in_its_own_prediction_through_any_of_its_tables(module, tmp_path):
    def left_out(tpot_ms):
        write(tmp_path, [{}], "inferencex")
        write(tmp_path, [{"tpot_ms": tpot_ms}], "inferencex-2026")
        write(tmp_path, [{"gpus": 2, "tp": 2}], "other")
        runs = list(module("serving_suite.runs").read_runs(tmp_path, tmp_path / "cache"))
        fits = module("serving_suite.left_out").fit_and_leave_out(runs, default_serving_fit())
        return [each.predicted["tpot_ms"] for each in fits.outcomes]

    (*own, other), (*own_after, other_after) = left_out(2), left_out(3)
    assert own_after == own
    assert other_after > other
