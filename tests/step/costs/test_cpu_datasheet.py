import pytest
import torch
from torch import nn

import runcast
from runcast.base.errors import RuncastError
from runcast.hardware.catalogue import find_device
from runcast.hardware.datasheet import from_datasheet
from runcast.hardware.shipped import personal_devices
from runcast.runtimes.kernels import Attention, Collective, Convolution, Matmul, MemoryBoundKernel, Recurrent, Scan
from runcast.step.costs.choosing import cost_model_for
from runcast.step.costs.cost_model import BOUNDS

LARGE = Matmul(1, 4096, 4096, 4096, "fp32")
ONE_ROW = Matmul(1, 1, 16384, 16384, "fp32")


def seconds(device, kernel):
    return cost_model_for(device).price([kernel]).seconds[0]


def cpu(cores, name="EPYC 9655", **figures):
    return from_datasheet({"name": "mine", "cpu": name, "cpu_cores": cores, "mem_gb": 64, **figures})


@pytest.fixture(scope="module")
def profile():
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.GELU(), nn.MaxPool2d(2), nn.Linear(31, 64))
    return runcast.profile(model, (torch.ones(2, 3, 64, 64),))


def test_no_cpu_beats_its_peak_or_its_bandwidth():
    for device in (each for each in personal_devices() if each.is_cpu):
        costs = cost_model_for(device).price([LARGE, ONE_ROW])
        assert costs.seconds[0] > 2 * 4096**3 / device.flops_per_second["fp32"], device.name
        assert costs.seconds[1] > 4 * 16384**2 / device.memory_bytes_per_second, device.name


def test_a_large_product_is_bound_by_arithmetic_and_one_row_by_the_memory():
    costs = cost_model_for(find_device("ryzen-9-7950x")).price([LARGE, ONE_ROW])
    assert [BOUNDS[bound] for bound in costs.bound] == ["compute", "memory"]


def test_more_cores_help_a_large_product_and_no_tiny_one():
    assert 4 < seconds(cpu(1), LARGE) / seconds(cpu(8), LARGE) < 8
    tiny = Matmul(1, 8, 8, 8, "fp32")
    assert seconds(cpu(8), tiny) == seconds(cpu(1), tiny)


def test_a_measured_read_rate_sets_the_pace_of_one_row():
    assert seconds(cpu(32, read_gb_s=50), ONE_ROW) == pytest.approx(4 * 16384**2 / 50e9, rel=0.01)


def test_bf16_is_faster_only_with_its_instructions_and_otherwise_that_is_said():
    narrow = Matmul(1, 4096, 4096, 4096, "bf16")
    new, old = find_device("ryzen-9-7950x"), find_device("ryzen-9-5950x")
    assert seconds(new, narrow) < seconds(new, LARGE)
    assert seconds(old, narrow) > 2 * seconds(old, LARGE)
    assert any("no fast bf16" in note for note in cost_model_for(old).price([narrow]).notes)


def test_every_kind_of_kernel_costs_time_and_one_without_a_formula_is_named():
    kernels = [
        Convolution(1, 8, 8, (9, 9), (9, 9), (3, 3), (1, 1), "fp32", groups=8, which="input_gradient"),
        Attention(((1, 1024, 1024),), 4, 4, 64, "fp16", causal=True, backward=True),
        Recurrent(2, 10, 16, 16, 4, "fp32"),
        MemoryBoundKernel("index", 1024, 1024, 256),
        Matmul(1, 8, 64, 64, "int8"),
        Scan("mamba2", 1, 16, 4, 1, 16, 16, "fp32"),
    ]
    costs = cost_model_for(find_device("raspberry-pi-5")).price(kernels)
    assert (costs.seconds > 0).all()
    assert "Priced only by their bytes and arithmetic on a CPU: scan." in costs.notes


@pytest.mark.parametrize(
    ("kernel", "message"), [(Collective("all_reduce", 1024, 2), "priced alone"), (Matmul(1, 8, 8, 8, "fp8"), "no fp8")]
)
def test_what_a_cpu_cannot_run_is_refused(kernel, message):
    with pytest.raises(RuncastError, match=message):
        seconds(cpu(4), kernel)


def test_a_model_is_predicted_with_a_wide_interval_that_is_wider_on_unchecked_kinds(profile):
    desktop, board, here = runcast.predict(profile, on="ryzen-9-7950x,raspberry-pi-5,local-cpu")
    assert (desktop.seconds < board.seconds, here.error) == (True, None)
    assert desktop.high_seconds / desktop.low_seconds == pytest.approx(4)
    assert board.high_seconds / board.low_seconds == pytest.approx(9)


def test_pytorch_on_a_macs_gpu_is_refused_with_the_ways_out(profile):
    with pytest.raises(RuncastError, match=r"--on m4-pro-48gb-cpu .* --engine llama\.cpp"):
        runcast.predict(profile, on="m4-pro-48gb")
    assert any("matrix unit" in note for note in runcast.predict(profile, on="m4-pro-48gb-cpu").notes)


def test_a_gpu_of_an_unmeasured_architecture_says_so(profile):
    assert "no GPU of this architecture was measured" in runcast.predict(profile, on="rx-6700-xt").basis
