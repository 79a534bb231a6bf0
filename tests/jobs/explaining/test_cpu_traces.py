"""Traces that the installed torch takes of real runs on this CPU."""

import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function, schedule
from torch.utils.data import DataLoader, Dataset

import runcast


class SlowSamples(Dataset):
    def __len__(self):
        return 8 * 6

    def __getitem__(self, index):
        time.sleep(0.005)
        return torch.ones(256)


def train(path, **options):
    model = nn.Sequential(nn.Linear(256, 512), nn.LayerNorm(512), nn.Linear(512, 16))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True, **options) as profiler:
        for batch in DataLoader(SlowSamples(), batch_size=8):
            with record_function('the "model"'):
                model(batch).sum().backward()
            optimizer.step()
            profiler.step()
    profiler.export_chrome_trace(str(path))
    return runcast.explain(path)


@pytest.mark.parametrize(
    ("options", "mark"),
    [
        ({"schedule": schedule(wait=1, warmup=1, active=3, repeat=1)}, "ProfilerStep ranges"),
        ({}, "the optimizer's steps"),
    ],
)
def test_a_training_loop_is_cut_into_its_steps_and_its_slow_loader_is_found(tmp_path, options, mark):
    explanation = train(tmp_path / "trace.json.gz", with_stack=True, profile_memory=True, **options)
    assert (explanation.device, explanation.steps_found_by, explanation.peak_memory_bytes) == ("cpu", mark, None)
    assert sum(explanation.breakdown_seconds.values()) == pytest.approx(explanation.step_seconds)
    assert explanation.breakdown_seconds["loading"] >= 8 * 0.005
    assert explanation.findings[0].kind == "loader"
    assert sum(each.seconds for each in explanation.operators) == pytest.approx(explanation.kernel_seconds)
    (first,) = [each for each in explanation.operators if each.shapes == ((512,), (8, 256), (256, 512))]
    assert (first.name, first.calls, first.dtype) == ("aten::addmm", 1, "fp32")
    assert first.flops == pytest.approx(2 * 8 * 256 * 512, rel=0.01)
    assert "test_cpu_traces.py(" in first.source
    # One gradient for the first layer's weight, and two for the second layer.
    assert sum(each.calls for each in explanation.operators if each.name == "aten::mm") == 3


def test_the_manuals_lines_take_a_trace_that_lacks_nothing(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[3] / "docs" / "explain.md").read_text(encoding="utf-8")
    lines = manual.split("## Taking a trace")[1].split("```")[1].removeprefix("python")
    monkeypatch.chdir(tmp_path)
    exec(lines, {"loader": [torch.ones(8, 256)] * 12, "train_step": nn.Linear(256, 512)})
    explanation = runcast.explain("traces", on="l4")
    # These steps take microseconds, so any pause of this machine can make the first one a warm-up.
    warm_ups = sum("left out as a warm-up" in note for note in explanation.notes)
    assert explanation.steps + warm_ups == 3
    assert ((512,), (8, 256), (256, 512)) in [each.shapes for each in explanation.operators]
    assert not any("ecord" in note for note in explanation.notes)


TWO_RANKS = """
import sys, time, torch, torch.distributed as dist
rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
with torch.profiler.profile(
    schedule=torch.profiler.schedule(wait=1, warmup=2, active=3, repeat=1),
    on_trace_ready=torch.profiler.tensorboard_trace_handler(folder, use_gzip=True),
    record_shapes=True,
) as profiler:
    for _ in range(6):
        time.sleep(0.2 * rank)
        model(torch.ones(8, 64)).sum().backward()
        profiler.step()
dist.barrier()
"""


def test_of_two_real_ranks_the_one_that_sleeps_is_awaited(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    ranks = [subprocess.Popen([sys.executable, "-c", TWO_RANKS, str(rank), str(tmp_path)]) for rank in range(2)]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    explanation = runcast.explain(tmp_path)
    assert (explanation.awaited_rank, explanation.world_size) == (1, 2)
    assert explanation.ranks[0].breakdown_seconds["communication"] > 0.1
    assert "on its host" in explanation.findings[0].title


def test_a_trace_is_not_carried_to_apples_gpu_as_if_that_were_any_other(tmp_path):
    train(tmp_path / "trace.json")
    mac, card = runcast.explain(tmp_path / "trace.json", on="m4-pro,l4").predictions
    assert "Apple's GPUs" in mac.error
    assert card.seconds > 0
