import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from runcast.hardware.catalogue import save_device
from runcast.hardware.device import Device
from runcast.runtimes.kernels import Matmul
from runcast.step.costs.calibrated.stored import Calibration, kernel_table

ROOT = Path(__file__).parents[2]
# The change is a hundredfold, so that no noise can hide it.
MODEL = """
import time, torch

class Net(torch.nn.Module):
    def forward(self, x):
        time.sleep({seconds})
        return x

def make():
    return Net(), (torch.ones(1),), {{}}
"""
LINEAR = """
import torch

def make():
    return torch.nn.Linear(500, 500, bias=False), (torch.ones(500, 500),), {}
"""


@pytest.fixture
def run(tmp_path):
    def in_folder(*command):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        return subprocess.run(command, cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True)

    return in_folder


def test_fail_on_slowdown(run, tmp_path):
    (tmp_path / "model.py").write_text(MODEL.format(seconds=0.001))
    run("git", "init")
    run("git", "add", "model.py")
    base = run("git", "write-tree").stdout.strip()
    (tmp_path / "model.py").write_text(MODEL.format(seconds=0.1))
    quickly = ("--processes", "2", "--time", "50ms")
    result = run("sh", ROOT / "examples" / "fail_on_slowdown.sh", base, "model.py:make", *quickly)
    assert result.returncode == 1, result.stderr
    assert "slower" in result.stdout
    assert "code_sha256" in result.stdout


def test_share_a_machine(run, cli, tmp_path):
    # An invented machine stands in for minutes of calibration.
    timings = {Matmul(1, size, size, size, "fp32"): 1e-5 + size**3 / 5e10 for size in range(32, 1024, 32)}
    calibration = Calibration(host={"hardware_id": "abcd"}, torch_device="cpu", threads=1, **kernel_table(timings))
    stored = calibration.model_dump(mode="json")
    save_device(Device(name="local", memory_bytes=2**34, architecture="cpu", calibration=stored))
    (tmp_path / "model.py").write_text(LINEAR)
    model = f"{tmp_path}/model.py:make"
    (here,) = json.loads(cli("predict", model, "--on", "local", "--json").stdout)
    result = run("sh", ROOT / "examples" / "share_a_machine.sh", model, "--json")
    assert result.returncode == 0, result.stderr
    (elsewhere,) = json.loads(result.stdout[result.stdout.index("[") :])
    assert (elsewhere["device"], elsewhere["seconds"]) == ("lab-machine", here["seconds"])
    assert elsewhere["seconds"] == pytest.approx(500**3 / 5e10, rel=0.25)
