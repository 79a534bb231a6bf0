"""`predict` and `run`, corrected by what a user measured."""

import json

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import runcast
from runcast import RuncastError

A100 = "a100-sxm-80gb"
SCRIPT = """
import torch
from torch import nn

model = nn.Sequential(nn.Linear(4096, 8192, bias=False), nn.Linear(8192, 1024, bias=False)).to("cuda", torch.bfloat16)
batch = torch.ones(4096, 4096, device="cuda", dtype=torch.bfloat16)
with torch.no_grad():
    for _ in range(10):
        model(batch).sum().item()
"""


def predict(rows=4096, **options):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4096, 8192, bias=False), nn.Linear(8192, 1024, bias=False)).bfloat16()
        batch = torch.ones(rows, 4096, dtype=torch.bfloat16)
    return runcast.predict(runcast.profile(model, (batch,)), **options)


@pytest.fixture
def trace(gpu_job, tmp_path):
    """The first product takes three times as long as an A100 should, and the second as long as it should."""

    def write(shapes=True, slower=1):
        job = gpu_job()
        for _ in job.steps(3):
            for length, *operands in ((3300, [4096, 4096], [4096, 8192]), (290, [4096, 8192], [8192, 1024])):
                job.operator("aten::mm", "ampere_bf16_s16816gemm_bf16", slower * length, *(operands if shapes else ()))
            job.sync()
            job.work(400)
        return job.save(tmp_path / "trace.json")

    return write


def test_each_operator_takes_its_own_measured_time_and_the_largest_difference_is_first(trace):
    own, h100 = predict(on=[A100, "h100-sxm"], measured=trace())
    assert own.seconds == pytest.approx(4000e-6, rel=0.01)
    assert [own.module_seconds[name] for name in "01"] == pytest.approx([3300e-6, 290e-6], rel=0.01)
    assert sum(own.bound_seconds.values()) == pytest.approx(own.seconds)
    first = own.differences[0]
    assert (first.operator, first.device) == ("matmul [4096, 4096] x [4096, 8192]", A100)
    assert (first.measured_seconds, first.predicted_seconds) == (pytest.approx(3300e-6), pytest.approx(1100e-6, 0.15))
    assert predict(on="h100-sxm").seconds + 400e-6 < h100.seconds < own.seconds / 2


def test_a_trace_of_another_batch_is_refused(trace):
    with pytest.raises(RuncastError, match=r"another job.*Check the model, the batch"):
        predict(rows=2048, on=A100, measured=trace())


def test_a_trace_without_shapes_corrects_by_kinds_of_kernel_unless_it_is_far_off(trace):
    own = predict(on=A100, measured=trace(shapes=False))
    assert (own.seconds, own.differences[0].operator) == (pytest.approx(4000e-6, rel=0.01), "matmuls")
    assert any("only assumed to be of this job" in note for note in own.notes)
    with pytest.raises(RuncastError, match="another job"):
        predict(on=A100, measured=trace(shapes=False, slower=10))


def test_a_cpus_trace_is_checked_and_does_not_correct_a_gpu(tmp_path):
    model, batch = nn.Linear(256, 512), torch.ones(64, 256)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        model(batch)
    profiler.export_chrome_trace(str(path := tmp_path / "cpu.json"))
    counted = runcast.profile(model, (batch,))
    corrected = runcast.predict(counted, on=A100, measured=path)
    assert corrected.seconds == runcast.predict(counted, on=A100).seconds
    assert any("is not used" in note for note in corrected.notes)
    with pytest.raises(RuncastError, match="another job"):
        runcast.predict(runcast.profile(model, (batch[:8],)), on=A100, measured=path)


def test_a_real_trace_of_2021_corrects_resnet_50(cli, shared_data):
    (path,) = (shared_data / "traces/kineto").glob("*.gz")
    asked = ("predict", "resnet-50", "--mode", "train", "--batch", 32, "--dtype", "fp32", "--measured", path)
    own, h100 = json.loads(cli(*asked, "--on", "v100-sxm-32gb,h100-sxm", "--json").stdout)
    kernels = next(each for each in own["differences"] if each["operator"] == "all kernels")
    assert kernels["measured_seconds"] == pytest.approx(594.868e-3 / 6, rel=0.01)
    assert own["seconds"] == pytest.approx(runcast.explain(path).step_seconds, rel=0.02)
    assert sum(h100["phase_seconds"].values()) == pytest.approx(h100["seconds"])
    assert h100["phase_seconds"]["backward"] > h100["seconds"] / 4
    assert "Where the trace differs from the prediction on v100" in cli(*asked, "--on", "l4", "-v").stdout


def test_a_script_is_corrected_by_its_trace_or_its_time(cli, trace, tmp_path):
    (script := tmp_path / "infer.py").write_text(SCRIPT)
    (by_trace,) = json.loads(cli("run", "--on", A100, "--measured", trace(), "--json", script).stdout)
    assert by_trace["seconds"] == pytest.approx(4000e-6, rel=0.01)
    assert by_trace["differences"][0]["operator"] == "matmul [4096, 4096] x [4096, 8192]"
    own, h100 = json.loads(cli("run", "--on", f"{A100},h100-sxm", "--measured", f"{A100}=5ms", "--json", script).stdout)
    assert own["seconds"] == pytest.approx(5e-3)
    assert 2 < own["seconds"] / h100["seconds"] < 989 / 312


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (["missing.json"], "cannot read missing.json"),
        (["5ms"], "is no file"),
        (["a.json", "l4=5ms"], "takes one trace"),
        (["l4=soon"], "soon"),
    ],
)
def test_a_bad_measurement_is_refused_before_the_script_starts(cli, tmp_path, given, cause):
    (script := tmp_path / "train.py").write_text("print('started')")
    refused = cli("run", *(word for each in given for word in ("--measured", each)), script)
    assert (refused.status, cause in refused.stderr) == (2, True)
    assert "started" not in refused.stdout + refused.stderr


def test_a_trace_is_a_source_whose_workload_cannot_change(trace):
    assert runcast.predict(trace(), on=A100).seconds == pytest.approx(4000e-6, rel=0.01)
    assert runcast.profile(trace()).macs == 4096 * 8192 * (4096 + 1024)
    for change in ({"batch": 8}, {"tp": 2}):
        with pytest.raises(RuncastError, match="is a profiler's trace"):
            runcast.predict(trace(), on=A100, **change)
