"""What torch.compile keeps and fuses in a training step."""

import json
import shutil
from pathlib import Path
from runpy import run_path

import pytest
import torch
from torch import nn

import runcast

ROOT = Path(__file__).parents[2]
MEASURED = ROOT / "tests/measured/h100-sxm/scripts.jsonl"


@pytest.mark.parametrize("model", ["llama", "gemma2", "resnet18", "efficientnet_b0"])
def test_a_compiled_step_keeps_what_torchs_partitioner_keeps(model):
    benchmark = run_path(str(ROOT / "benchmarks/partitioner.py"))

    def make():
        return benchmark["build"](model)

    assert benchmark["kept_by_runcast"](make, "compiled") == pytest.approx(benchmark["kept_by_torch"](make), rel=0.08)


@pytest.mark.parametrize(
    "arguments",
    [
        "gpt --batch 16 --compile",
        "gpt --batch 16 --compile --muon",
        "gpt --batch 1 --seq 16384 --compile --window 1024",
    ],
)
def test_compiled_scripts_take_what_they_took_on_an_h100(arguments, tmp_path):
    rows = map(json.loads, MEASURED.read_text().splitlines())
    measured = next(row for row in rows if row["arguments"] == arguments)
    script = shutil.copy(ROOT / "benchmarks/gpu_suite/compiled_script.py", tmp_path)
    found = runcast.run(script, arguments.split(), on="h100-sxm")
    assert found.peak_memory_bytes == pytest.approx(measured["peak_bytes"], rel=0.04)
    assert found.seconds == pytest.approx(measured["seconds"], rel=0.12)


def quantized(tensor):
    scale = tensor.abs().amax().float() / 448
    return (tensor.float() / scale).to(torch.float8_e4m3fn), scale


class Fp8Projections(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.register_buffer("weight", torch.zeros(8192, 8192, dtype=torch.float8_e4m3fn))
        self.count = count

    def forward(self, x):
        inputs = (quantized(x) for _ in range(self.count))
        return [torch._scaled_mm(a, self.weight.T, scale, scale, out_dtype=torch.bfloat16) for a, scale in inputs]


def fp8_step(count):
    with torch.device("meta"):
        model, x = Fp8Projections(count), torch.zeros(16384, 8192, dtype=torch.bfloat16)
    return runcast.predict(model, args=(x,), on="h100-sxm", engine="compiled")


def test_a_cast_to_fp8_reads_its_input_twice_however_many_products_use_it():
    least = 16384 * 8192 * (2 + 2 + 1) / 3.35e12  # its largest value must be known before any is scaled
    assert least < fp8_step(1).bound_seconds["memory"] < 2 * least
    assert fp8_step(3).bound_seconds["memory"] == pytest.approx(fp8_step(1).bound_seconds["memory"])


def test_a_product_of_fp8_operands_is_not_narrowed_again():
    flops = 2 * 16384 * 8192 * 8192
    assert 0.7 < flops / 1979e12 / fp8_step(1).bound_seconds["compute"] < 1
