"""Advice is priced on one recording. Really making the change in the script must give the same."""

import json

import pytest

import runcast


def line_of(project, text):
    lines = (project / "small_gpt.py").read_text().splitlines()
    return f"small_gpt.py:{next(number for number, line in enumerate(lines, 1) if text in line)}"


def by_title(prediction):
    return {change.title: change for change in prediction.advice.changes}


def really(*words, **options):
    return runcast.run("small_gpt.py", words, advice=False, **options)


def assert_agrees(change, real, memory_error=0.05, time_error=0.05):
    assert change.prediction.seconds == pytest.approx(real.seconds, rel=time_error), change.title
    assert change.prediction.peak_memory_bytes == pytest.approx(real.peak_memory_bytes, rel=memory_error), change.title


def test_speedups_agree_with_the_changed_script(project):
    found = runcast.run("small_gpt.py", on="a100-sxm-80gb")
    changes = by_title(found)
    words = {"Autocast": ["autocast"], "Autocast, fused attention": ["autocast", "fused"]}
    for title, own in words.items():
        real = really(*own, on="a100-sxm-80gb")
        assert_agrees(changes[title], real)
        assert changes[title].saved_seconds == pytest.approx(found.seconds - real.seconds, rel=0.02)
    assert changes["TF32"].speedup > 2
    assert changes["Fused attention"].lines == (line_of(project, "softmax"),)
    largest = found.advice.largest_batch
    assert [really(f"batch={size}", on="a100-sxm-80gb").fits for size in (largest, largest + 1)] == [True, False]


def test_a_job_that_does_not_fit_shows_its_largest_tensors_and_ways_that_really_fit(project):
    found = runcast.run("small_gpt.py", ["batch=32"], on="a10g")
    scores = found.largest_tensors[0]
    assert (scores.count, scores.shape, scores.line) == (6, (32, 12, 1024, 1024), line_of(project, "softmax"))
    assert scores.size_bytes == 6 * 32 * 12 * 1024 * 1024 * 4
    changes = by_title(found)
    assert "a batch of 16, and accumulate 2" in changes["A smaller batch"].edits[0].how
    words = {"Checkpointing": ["batch=32", "checkpoint"], "A smaller batch": ["batch=16", "accumulate=2"]}
    for title, own in words.items():
        assert_agrees(changes[title], real := really(*own, on="a10g"))
        assert real.fits
    assert {option for change in changes.values() for option in change.options} == {"on"}


def test_sharding_a_replicated_model_agrees_with_fsdp(project):
    large = ["width=4096", "batch=1", "fused"]
    change = by_title(runcast.run("small_gpt.py", [*large, "ddp"], on="a10g", gpus=4))["Sharding"]
    assert change.flags == "--gpus 4"
    # The link is the limit, and a recorded step's blocking scatter does not queue behind those that are still running.
    assert_agrees(change, really(*large, "fsdp", on="a10g", gpus=4), memory_error=0.15, time_error=0.08)


WAITING = """
from head import *
layers = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(20))).cuda().bfloat16()
optimizer = torch.optim.SGD(layers.parameters())
for step in range(100):
    x = torch.ones(2048, 2048, device="cuda", dtype=torch.bfloat16)
    for layer in layers:
        x = layer(x)
        x.max(){read}
    x.mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.empty_cache()
"""


def test_syncs_and_empty_cache_are_named_by_line_in_each_interface(project, cli):
    (project / "job.py").write_text(WAITING.format(read=".item()"))
    (found,) = json.loads(cli("run", "--json", "--html", "job.html", "job.py").stdout)
    changes = {change["title"]: change for change in found["advice"]["changes"]}
    assert (changes["No syncs"]["lines"], changes["No empty_cache()"]["lines"]) == (["job.py:9"], ["job.py:13"])
    assert "waits for the GPU 20 times a step" in (project / "job.html").read_text()
    (project / "job.py").write_text(WAITING.format(read=""))
    real = runcast.run("job.py", on="h100-sxm")
    assert changes["No syncs"]["saved_seconds"] == pytest.approx(found["seconds"] - real.seconds, rel=0.2)
    assert not by_title(real).keys() & {"No syncs", "Autocast", "TF32", "Fused attention"}


def test_kept_tensors_are_named_as_the_cause(run_loop):
    found = run_loop("""
        kept = []
        for step in range(1000):
            kept.append(train())
        """)
    assert (found.largest_tensors[0].what, found.largest_tensors[0].line) == (
        "kept from earlier iterations",
        "head.py:10",
    )
    freed = by_title(found)["Freeing what is kept"]
    assert (freed.lines, freed.prediction.fits) == (("head.py:10",), True)
    assert freed.prediction.peak_memory_bytes < 2 * 2**30


def test_under_deepspeed_the_state_is_listed_as_it_is_divided(run_loop):
    lines = """
        import deepspeed
        wide = torch.nn.Sequential(*(torch.nn.Linear(16384, 16384) for _ in range(16)))
        config = {
            "train_micro_batch_size_per_gpu": 8, "bf16": {"enabled": True}, "zero_optimization": {"stage": 1},
            "optimizer": {"type": "AdamW"},
        }
        engine, *_ = deepspeed.initialize(model=wide, model_parameters=wide.parameters(), config=config)
        for step in range(100):
            engine.backward(engine(torch.ones(8, 16384, device="cuda", dtype=torch.bfloat16)).mean())
            engine.step()
    """
    found = run_loop(lines, gpus=4)
    largest = found.largest_tensors[0]
    assert (largest.what, largest.size_bytes) == ("optimizer state", pytest.approx(16 * 16384**2 * 12 / 4, rel=0.01))
    assert "ZeRO 3" in by_title(found)


def test_sharding_at_half_the_batch_says_to_accumulate_twice(project):
    (project / "job.py").write_text("""
import torch
from torch import nn
torch.distributed.init_process_group("nccl")
blocks = [nn.Sequential(nn.Linear(4096, 16384), nn.GELU(), nn.Linear(16384, 4096)) for _ in range(8)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*blocks).cuda())
optimizer = torch.optim.AdamW(model.parameters())
for step in range(100):
    model(torch.randn(32, 512, 4096, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
""")
    changes = runcast.run("job.py", on="l4", gpus=2).advice.changes
    (sharded,) = [change for change in changes if change.title == "Sharding, a smaller batch"]
    assert (sharded.prediction.batch, sharded.prediction.accumulate) == (16, 2)
    assert "a batch of 16, and accumulate 2 micro-batches" in sharded.edits[-1].how
