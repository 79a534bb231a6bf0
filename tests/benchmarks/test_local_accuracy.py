import csv
import json
import sys
from importlib import import_module
from pathlib import Path

import pytest

import runcast

CONFIG = {"model_type": "llama", "hidden_size": 2048, "num_attention_heads": 16, "num_hidden_layers": 4}
BLANK = "quant file_gib host memory_gib engine engine_version backend threads gpu_layers cpu_moe_layers flash_attention"
ROW = dict.fromkeys([*BLANK.split(), "kv_type", "ubatch", "flag", "prompt_tokens_per_s", "output_low_tokens_per_s"], "")
ROW |= {"source": "one", "model": "a", "device": "Apple M4 Pro", "devices": 1, "depth": 0, "parallel": 1}
ROW |= {"prompt_tokens": 0, "new_tokens": 128, "output_tokens_per_s": 300}
FIGURES = "mem_bw_gb_s measured_read_gb_s cpu_cores gpu_cores clock_mhz fp32_tflops fp16_tflops approx_tflops note"


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return import_module


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def write_table(folder, rows):
    write(folder / "e2e.csv", [ROW | {"source": folder.name} | row for row in rows])
    (folder / "model_configs.json").write_text(json.dumps({"a": CONFIG}))


def test_a_table_is_filled_as_predict_answers_also_for_a_machine_that_only_it_describes(module, tmp_path, monkeypatch):
    slices = [
        dict.fromkeys(FIGURES.split(), "") | {"device": name, "cpu_cores": 16, "measured_read_gb_s": rate}
        for name, rate in (("AMD EPYC 9R14 (small)", 20), ("AMD EPYC 9R14 (large)", 40))
    ]
    write(tmp_path / "devices.csv", slices)
    rows = [{"depth": 1000}, {"prompt_tokens": 300}, {"device": "no-such"}, *({"device": s["device"]} for s in slices)]
    write_table(tmp_path, rows)
    files = (tmp_path / "e2e.csv", tmp_path / "model_configs.json", tmp_path / "out.csv")
    monkeypatch.setattr(sys, "argv", ["predict_table.py", *map(str, files)])
    module("predict_table").main()
    deep, prompt, unknown, small, large = csv.DictReader(files[2].read_text().splitlines())

    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    asked = {"on": "m4-pro", "engine": "llama.cpp", "new_tokens": 129}
    expected = runcast.predict(tmp_path / "config.json", seq=1000, **asked)
    assert float(deep["output_tokens_per_s"]) == pytest.approx(expected.output_tokens_per_second)
    assert float(deep["output_low_tokens_per_s"]) == pytest.approx(expected.low_output_tokens_per_second)
    expected = runcast.predict(tmp_path / "config.json", seq=300, **asked)
    assert float(prompt["prompt_tokens_per_s"]) == pytest.approx(expected.prompt_tokens_per_second)
    assert prompt["output_tokens_per_s"] == unknown["output_tokens_per_s"] == ""
    assert 1.5 < float(large["output_tokens_per_s"]) / float(small["output_tokens_per_s"]) < 2


def test_neither_a_rows_origin_nor_its_machine_has_a_say_in_its_prediction(module, tmp_path):
    def left_out(own_rate, same_machine_rate, other_rate):
        write_table(tmp_path / "one", [{"output_tokens_per_s": own_rate}])
        write_table(tmp_path / "two", [{"memory_gib": 48, "output_tokens_per_s": same_machine_rate}])
        write_table(tmp_path / "three", [{"device": "Apple M2", "output_tokens_per_s": other_rate}])
        runs, _ = module("local_suite.runs").read_runs(tmp_path, tmp_path / "cache")
        return {each.run.timed.origin: each.predicted for each in module("local_suite.left_out").predict_left_out(runs)}

    usual = left_out(300, 300, 120)["one"]
    assert left_out(200, 200, 120)["one"] == usual
    assert left_out(300, 300, 90)["one"] < usual
