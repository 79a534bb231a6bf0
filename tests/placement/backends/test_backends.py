"""The built-in backends against eager."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from runcast.placement.backends import onnx_operators
from runcast.placement.placing import place


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU6(), nn.LocalResponseNorm(3, 0.5))
        self.lstm, self.linear = nn.LSTM(8, 12, batch_first=True), nn.Linear(12, 24)

    def forward(self, x, mask):
        sequence, (hidden, _) = self.lstm(self.features(x).view(2, 8, -1).transpose(1, 2))
        query, key = self.linear(sequence)[:, None].chunk(2, -1)
        return functional.scaled_dot_product_attention(query, key, key, mask), hidden, query.sum()


def inputs():
    return torch.randn(2, 3, 4, 4), torch.ones(4, 4, dtype=bool).tril(-1)  # the first query attends to nothing


@pytest.mark.parametrize("name", ["channels-last", "onnxruntime", "openvino"])
def test_a_model_runs_whole_and_earlier_outputs_survive(need_backend, name):
    need_backend(name)
    model, calls = Mixture().eval(), [inputs(), inputs()]
    fast = place(model, inputs(), backends=name, pin={"*": name})
    assert {layer.backend for layer in fast.report.layers} == {name}
    assert_close([fast(*call) for call in calls], [model(*call) for call in calls])
    assert not any("fell back" in note for note in fast.report.notes)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_takes_and_returns_cpu_tensors():
    model, call = Mixture().eval(), inputs()
    fast = place(model, inputs(), backends="cuda", pin={"*": "cuda"})
    assert {layer.backend for layer in fast.report.layers} == {"cuda"}
    assert_close(fast(*call), model(*call), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
def test_operators_without_an_onnx_form_stay_on_eager(need_backend, name):
    class Lacking(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.first, self.second = nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, ids):
            return self.second(torch.special.bessel_j0(self.first(self.embedding(ids))))

    need_backend(name)
    model, ids = Lacking(), torch.tensor([0, 4, 2])
    fast = place(model, ids, backends=name, pin={"*": name})
    assert [layer.backend for layer in fast.report.layers] == ["eager", name, "eager", name]
    assert "special_bessel_j0: it has no ONNX form" in fast.report.layers[2].obstacles[name]
    assert_close(fast(ids), model(ids))
    with pytest.raises(IndexError):
        fast(torch.tensor([0, -1, 2]))


def test_openvino_does_not_take_doubles(need_backend):
    need_backend("openvino")
    fast = place(nn.Linear(4, 4).double(), torch.randn(2, 4).double(), backends="openvino", pin={"*": "openvino"})
    assert "fp64 in fp32" in fast.report.layers[0].obstacles["openvino"]


def test_openvino_does_not_cut_integers_to_32_bits(need_backend):
    class Hashed(nn.Module):
        def forward(self, ids):
            return (ids % 7).abs()

    need_backend("openvino")
    pinned, wide = {"backends": "openvino", "pin": {"*": "openvino"}}, torch.tensor([2**40, 9])
    whole, by_layer = (place(Hashed(), torch.tensor([3, 9]), bypass=bypass, **pinned) for bypass in ((), "abs"))
    assert whole(wide).tolist() == [2**40 % 7, 2]
    with pytest.warns(UserWarning, match="64 bits"):
        assert by_layer(wide).tolist() == [2**40 % 7, 2]


def test_a_damaged_translation_on_disk_is_made_anew(need_backend, runcast_home, monkeypatch):
    need_backend("onnxruntime")
    model, x = nn.Linear(3, 7), torch.randn(2, 3)
    for _ in range(2):
        monkeypatch.setattr(onnx_operators, "_pieces", {})
        fast = place(model, x, backends="onnx", pin={"*": "onnx"}, replan=True)
        assert fast.report.layers[0].backend == "onnxruntime"
        (piece,) = (runcast_home / "cache" / "onnx").iterdir()
        piece.write_bytes(piece.read_bytes()[:40])


FRESH_PROCESS = """
import sys
from runcast.placement.backends.discovery import open_backends
print(open_backends(None, opencl=True).absent["opencl"], "pyopencl" in sys.modules)
import openvino.tools.ovc.telemetry_utils as utils, os
print(utils.tm.__name__, os.environ["OPENVINO_TELEMETRY_OPTOUT"], os.environ["ORT_DISABLE_TELEMETRY"])
del os.environ["RUNCAST_NO_OPENCL"]
print(open_backends(None, opencl=False).absent["opencl"], "pyopencl" in sys.modules)
roster = open_backends(None, opencl=True)
print(roster.absent["opencl"], *roster.present)
"""


def test_a_fresh_process_has_no_telemetry_and_opencl_is_optional(need_backend, tmp_path):
    for name in ("onnxruntime", "openvino", "opencl"):
        need_backend(name)
    (home := tmp_path / "home").mkdir()
    (no_drivers := tmp_path / "vendors").mkdir()
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name and "OCL_" not in name}
    environment |= {"HOME": str(home), "RUNCAST_NO_OPENCL": "1", "OCL_ICD_VENDORS": f"{no_drivers}/"}
    run = subprocess.run([sys.executable, "-c", FRESH_PROCESS], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    by_variable, telemetry, by_flag, without_driver = run.stdout.splitlines()
    assert by_variable == "it is turned off by RUNCAST_NO_OPENCL. False"
    assert by_flag == "it is turned off by --no-opencl (opencl=False). False"
    assert telemetry == "openvino.tools.ovc.telemetry_stub 1 1"
    assert without_driver.startswith("no OpenCL driver")
    assert without_driver.endswith("onnxruntime openvino")
    assert not (home / "intel").exists()


class Checked(nn.Module):
    def __init__(self, operator):
        super().__init__()
        self.linear, self.operator = nn.Linear(4, 4), operator

    def forward(self, x, index):
        return self.operator(self.linear(x.relu()), index)


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
@pytest.mark.parametrize(
    ("operator", "bad"),
    [
        (lambda x, index: x[index], 4),
        (lambda x, index: x.gather(1, index[:, None]), -1),
        (lambda x, index: x.scatter(1, index[:, None], 1.0), 4),
        (lambda x, index: x + functional.one_hot(index, 4), 4),
        (lambda x, index: functional.cross_entropy(x, index), 4),
        (lambda x, index: x + index // index, 0),
    ],
)
def test_what_torch_refuses_is_refused_and_a_nan_stays_one(need_backend, name, operator, bad):
    need_backend(name)
    model, x, index = Checked(operator).eval(), torch.randn(4, 4), torch.tensor([1, 2, 3, 1])
    fast = place(model, (x, index), backends=name, pin={"*": name})
    assert name in {layer.backend for layer in fast.report.layers}
    with pytest.raises((IndexError, RuntimeError), match=r"out of bounds|smaller than|ZeroDivision"):
        fast(x, torch.tensor([1, 2, 3, bad]))
    x[1, 1] = torch.nan
    assert_close(fast(x, index), model(x, index), equal_nan=True)
