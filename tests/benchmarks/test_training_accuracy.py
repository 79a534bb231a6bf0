import json
import sys
from importlib import import_module
from pathlib import Path

import pytest

from runcast.step.costs.datasheet.parameters import read_parameters

SIZES = {"num_hidden_layers": 3, "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
CONFIGS = {"small": {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **SIZES}}


@pytest.fixture(autouse=True)
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")


def test_the_benchmark_scores_each_origin_by_a_fit_that_never_saw_it(shared_data, tmp_path, monkeypatch, capsys):
    """No accuracy figure: this notices a change to the package that the benchmark has not followed."""
    data, fits = tmp_path / "data", tmp_path / "fits"
    data.mkdir()
    for origin in ("nanotron", "torchtune"):
        (data / origin).symlink_to(shared_data / "training" / origin)
    options = ["--cache", str(tmp_path / "cache"), "--fits", str(fits), "--sample", "2", "--jobs", "1", "--json"]
    monkeypatch.setattr(sys, "argv", ["", str(data), *options])
    assert import_module("training_accuracy").main() == 0
    scores = json.loads(capsys.readouterr().out)
    assert {origin: each["timed"] for origin, each in scores.items()} == {"nanotron": 2, "torchtune": 2}
    assert scores["torchtune"]["mean"] < 0.5
    # Only nanotron's runs were on Hopper.
    assert "training_architecture=hopper" in read_parameters(fits / "without-torchtune.json").factors
    assert "training runs" not in read_parameters(fits / "without-nanotron.json").evidence["h100-sxm"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"device": "AMD Instinct MI300X 192GB"}, {"on": "mi300x"}),
        ({"device": "DGX_H100"}, {"on": "h100-sxm"}),
        ({"framework": "Primus-Megatron 0.4"}, {"framework": "megatron"}),
        ({"framework": "LLaMA-Factory"}, {"framework": "transformers"}),
        ({"framework": "transformers-4.45.2"}, {"framework": "transformers-4"}),
        ({"framework": "never heard of"}, {"framework": "other"}),
        ({"gpus": "32", "tp": "2", "sharding": "HSDP"}, {"dp": 16, "shard": "fsdp", "shard_group": 4}),
        ({"dtype": "master-fp8", "precision": "MXFP8"}, {"dtype": "bf16", "quantize": "mxfp8", "master_weights": True}),
        ({"quantize": "nf4", "lora_rank": "8", "checkpointing": "TRUE"}, {"quantize": "int4", "recompute": "full"}),
    ],
)
def test_a_tables_own_spellings_become_options(cells, expected):
    options = import_module("tables.training_rows").options_of({"device": "b200", "remark": "anything"} | cells)
    assert {name: options[name] for name in expected} == expected


def test_a_row_with_only_a_device_a_model_and_a_length_gets_a_time_inside_its_interval(tmp_path):
    predictor = import_module("tables.training_rows").Predictor(CONFIGS, tmp_path, tmp_path)
    found = predictor({"device": "mi355x", "model": "small", "seq": "4096", "gpus": "8", "dp": "", "dtype": ""})
    assert found["step_low_ms"] < found["step_ms"] < found["step_high_ms"]
    assert found["tokens_per_s_per_gpu"] == pytest.approx(4096e3 / found["step_ms"])
