import json

import pytest
import torch

from runcast.placement.placing import load_placed

FACTORY = """
from collections import OrderedDict
import torch
from torch import nn

def build():
    layers = OrderedDict(stem=nn.Conv2d(3, 4, 3), pool=nn.MaxPool2d(2), flat=nn.Flatten())
    layers["[bold]head"] = nn.Linear(16, 2)
    return nn.Sequential(layers), (torch.randn(1, 3, 6, 6),), {}
"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model.py").write_text(FACTORY)
    return f"{tmp_path / 'model.py'}:build"


def test_json_has_each_layers_backend_times_and_reason(cli, model):
    arguments = (
        "--backends",
        "channels_last,OpenCL",
        "--no-opencl",
        "--pin",
        "stem=channels-last",
        "--bypass",
        "linear",
    )
    report = json.loads(cli("place", model, *arguments, "--json").stdout)
    stem, *_, head = report["layers"]
    assert (stem["name"], stem["backend"], stem["reason"]) == ("stem", "channels-last", "pinned")
    assert (head["backend"], head["reason"], list(head["alternatives_seconds"])) == (
        "eager",
        "bypassed",
        ["channels-last"],
    )
    assert min(stem["compute_seconds"], stem["transfer_seconds"]) > 0
    assert "--no-opencl" in next(each["reason"] for each in report["backends"] if each["name"] == "opencl")
    assert json.loads(cli("place", model, *arguments, "--json").stdout)["reused"]


def test_the_report_fits_80_columns_and_keeps_names_as_text(cli, model):
    result = cli("place", model, "--backends", "channels-last", "--verbose")
    assert result.status == 0
    assert max(map(len, result.stdout.splitlines())) <= 80
    assert "[bold]head" in result.stdout
    assert "pool: max_pool2d" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--pin", "stem"], "layer1=onnxruntime"),
        (["--dtype", "amp-bf16"], "fp32, fp16"),
        (["--threads", "0"], "threads"),
    ],
)
def test_bad_input_exits_with_2(cli, model, arguments, message):
    result = cli("place", model, *arguments)
    assert result.status == 2
    assert message in result.stderr


def test_a_range_is_planned_and_saved(cli, model, need_backend, tmp_path):
    need_backend("onnxruntime")
    output = tmp_path / "model.placed"
    shown = cli("place", model, "--backends", "onnxruntime", "--batches", "1-3", "-o", output, "-v").stdout
    assert "As one graph, for batch 1 to 3" in shown
    assert load_placed(output)(torch.ones(3, 3, 6, 6)).shape == (3, 2)
