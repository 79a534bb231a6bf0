"""Predictions against what `benchmarks/gpu_check.py` measured on one H100. None of it is in any fit."""

import json
from pathlib import Path
from statistics import median

import pytest
import torch

import runcast
from runcast.trace.summary import trace_of

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "benchmarks/gpu_suite/compiled_script.py"


def rows(name):
    return [json.loads(line) for line in (ROOT / "tests/measured/h100-sxm" / name).read_text().splitlines()]


def bound_by_the_gpu(row):
    """T5 ran under a transformers whose attention was another. The next test covers that."""
    is_long = median(row["samples_seconds"]) > 0.14
    return is_long and row["options"].get("mode") != "generate" and not row["model"].startswith(("t5", "timm"))


@pytest.mark.parametrize("row", [*filter(bound_by_the_gpu, rows("models.jsonl"))], ids=lambda row: row["model"])
def test_a_models_time_is_within_a_fifth_and_its_memory_within_3_percent(row):
    predicted = runcast.predict(row["model"], on=row["device"], **row["options"])
    assert predicted.seconds == pytest.approx(median(row["samples_seconds"]), rel=0.2)
    assert predicted.peak_memory_bytes == pytest.approx(row["peak_bytes"], rel=0.03)


@pytest.mark.parametrize(("permuted", "fused"), [(True, False), (False, True)])
def test_attention_with_a_permuted_bias_is_not_fused(permuted, fused):
    """As `torch._fused_sdp_choice` answered on the H100, where it made T5 2.7 times slower."""

    class Attention(torch.nn.Module):
        def forward(self, x):
            bias = x.new_zeros(32, 32, 4).permute(2, 0, 1)[None]
            return torch.nn.functional.scaled_dot_product_attention(x, x, x, bias if permuted else bias.contiguous())

    profile = runcast.profile(Attention(), (torch.ones(2, 4, 32, 64, device="meta"),))
    assert any(op.call.name == "attention" for op in trace_of(profile).segments[0].ops) == fused
    assert profile.macs == 2 * 2 * 4 * 32 * 32 * 64


@pytest.mark.parametrize(
    ("arguments", "memory_error"),
    [
        ("gpt --batch 16", 0.05),
        ("resnet50 --batch 256 --compile", 0.05),
        # Its attention took 2.5 times as long as in eager mode, probably with a mask that the script does not show.
        ("llama --batch 2 --seq 2048 --width 2048 --layers 8 --compile", 0.08),
    ],
)
def test_a_scripts_time_is_within_a_fifth_and_its_memory_close(arguments, memory_error):
    row = next(row for row in rows("scripts.jsonl") if row["arguments"] == arguments)
    predicted = runcast.run(SCRIPT, arguments.split(), on=row["device"])
    assert predicted.seconds == pytest.approx(row["seconds"], rel=0.2)
    assert predicted.peak_memory_bytes == pytest.approx(row["peak_bytes"], rel=memory_error)
