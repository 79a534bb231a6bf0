import json
import runpy
import sys
from collections import Counter
from pathlib import Path

import pytest

import runcast
from runcast.trace.summary import trace_of
from runcast.trace.trace import RecordedLayout

WIDTH, WORDS = 512, 4096
BLOCK_WEIGHTS = (3 + 4 + 4) * WIDTH**2


def forward_macs(batch, seq):
    return batch * seq * (2 * (BLOCK_WEIGHTS + 2 * seq * WIDTH) + WIDTH * WORDS)


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("evaluate", {}),
        ("ddp amp accumulate", {"dp": 8, "accumulate": 4, "dtype": "amp-bf16"}),
        ("compile amp", {"engine": "compiled", "dtype": "amp-bf16"}),
    ],
)
def test_a_script_agrees_with_predict_on_the_same_job(project, words, options):
    ran = runcast.run(
        "train.py", words.split(), on="a100-sxm-80gb", gpus=options.get("dp"), prices={"a100-sxm-80gb": 2}
    )
    told = runcast.predict("model.py:make", on="a100-sxm-80gb", mode="train", **options)
    assert ran.profile.macs == 3 * forward_macs(64, 512) * told.accumulate
    assert ran.profile.params == WORDS * WIDTH + 2 * (BLOCK_WEIGHTS + WIDTH)
    assert (ran.layout, ran.engine) == (told.layout, told.engine)
    for figure in ("seconds", "peak_memory_bytes", "tokens_per_second", "high_seconds", "mfu"):
        assert getattr(ran, figure) == pytest.approx(getattr(told, figure), rel=0.03), figure
    assert ran.total_steps == 5000
    assert ran.job_cost == pytest.approx(5000 * ran.seconds / 3600 * 2 * told.dp)
    ran.profile.save(project / "run.json")
    saved = runcast.predict("run.json", on="a100-sxm-80gb", prices={"a100-sxm-80gb": 2})
    for figure in ("layout", "seconds", "high_seconds", "tokens_per_second", "mfu", "job_cost"):
        assert getattr(saved, figure) == getattr(ran, figure), figure
    if told.dp > 1:
        with pytest.raises(runcast.RuncastError, match="divided already"):
            runcast.predict("run.json", on="a100-sxm-80gb", dp=2)
        assert runcast.plan("run.json", on="a100-sxm-80gb").best.layout == ran.layout


def test_the_operators_are_those_of_a_real_run_on_the_cpu(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    monkeypatch.setattr(sys, "argv", ["train.py", "small", "cpu"])
    with runcast.profiling() as real:
        runpy.run_path("train.py")
    del sys.modules["model"]

    def operators(segment):
        ops = (op for op in segment.ops if op.module or op.phase != "forward")
        return Counter((op.call.name, op.module, op.phase, tuple(each.shape for each in op.call.outputs)) for op in ops)

    (emulated,) = trace_of(runcast.run("train.py", ["small"], on="t4").profile).segments
    assert operators(emulated) == operators(trace_of(real.profile).segments[1])


def test_varying_batches_give_the_mean_step_and_the_worst_memory(project, cli):
    result = cli("run", "--on", "t4", "--json", "-o", "step.json", "--html", "step.html", "train.py", "vary", "--json")
    (ran,) = json.loads(result.stdout)
    longest = runcast.predict("model.py:make", on="t4", mode="train")
    assert ran["macs"] == 3 * sum(forward_macs(64, seq) for seq in (128, 256, 384, 512)) // 4
    assert ran["peak_memory_bytes"] == pytest.approx(longest.peak_memory_bytes, rel=0.01)
    assert ran["tokens_per_second"] == pytest.approx(64 * 320 / ran["seconds"])
    assert runcast.predict("step.json", on="t4").seconds == ran["seconds"]
    assert "train.py" in (project / "step.html").read_text()


def test_the_readmes_script_is_given_torchruns_variables_when_it_needs_them(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    shown = cli("run", "--on", "t4,l4", str(Path(__file__).parents[3] / "examples/train_gpt.py")).stdout
    assert "train_gpt.py: train, batch 8, seq 1024, amp-bf16" in shown
    assert "bf16" in shown.partition("- Left out: t4")[2]
    assert "Memory runs out at train_gpt.py:" in shown


def test_an_update_by_hand_ends_a_step_and_memory_runs_out_at_a_line(project):
    lines = [
        "import torch",
        "weight = torch.randn(4096, 4096, device='cuda', requires_grad=True)",
        "for step in range(10**6):",
        "    hidden = torch.ones(2**17, 4096, device='cuda') @ weight",
        "    wide = hidden.repeat(1, 8)",
        "    wide.sum().backward()",
        "    with torch.no_grad():",
        "        weight -= 0.1 * weight.grad",
        "    weight.grad = hidden = wide = None",
    ]
    (project / "manual.py").write_text("\n".join(lines))
    small, large = runcast.run("manual.py", on="t4,h100-sxm")
    assert small.profile.macs == 2 * 2**17 * 4096**2
    assert (small.fits, small.out_of_memory_at) == (False, "manual.py:5")
    assert (large.fits, large.out_of_memory_at, large.total_steps) == (True, None, 10**6)


def test_fsdp_2_over_tensor_parallelism_is_recorded_as_it_happens(project):
    ran = runcast.run("sharded.py", ["2"], on="h100-sxm", gpus=16)
    assert ran.layout.words() == ["tp 2", "dp 8", "fsdp"]
    assert trace_of(ran.profile).loop.layout == RecordedLayout(dp=8, tp=2, shard="fsdp")
    assert ran.profile.params == 2 * WORDS * WIDTH + 2 * (BLOCK_WEIGHTS + WIDTH)
    assert ran.profile.operators["attention"].calls == 2  # kept, and not run again
    assert ran.profile.macs - ran.profile.recomputed_macs == 3 * (forward_macs(64, 512) - 64 * 512 * 2 * 4 * WIDTH**2)
    assert ran.memory.optimizer_bytes == 8 * (ran.profile.params - 2 * 4 * WIDTH**2) // 8
    assert ran.tokens_per_second == pytest.approx(8 * 64 * 512 / ran.seconds)
    calls = [op.call for op in trace_of(ran.profile).segments[0].ops if op.call.name == "collective"]
    groups = Counter((call.args["kind"], call.args["ranks"], call.args["stride"]) for call in calls)
    assert groups == {("all_gather", 8, 2): 5, ("reduce_scatter", 8, 2): 3, ("all_reduce", 2, 1): 4}


def test_fsdp_1_keeps_the_whole_models_parameters_and_a_share_of_its_state(project):
    ran = runcast.run("sharded.py", ["1"], on="a100-sxm-80gb", gpus=8)
    told = runcast.predict("model.py:make", on="a100-sxm-80gb", mode="train", dp=8, shard="fsdp")
    assert ran.profile.params == WORDS * WIDTH + 2 * (BLOCK_WEIGHTS + WIDTH)
    assert ran.memory.optimizer_bytes == ran.profile.params
    assert trace_of(ran.profile).loop.layout == RecordedLayout(dp=8, shard="fsdp")
    assert ran.seconds == pytest.approx(told.seconds, rel=0.03)
    assert ran.peak_memory_bytes == pytest.approx(told.peak_memory_bytes, rel=0.03)


def test_a_script_that_never_trains_reports_its_generation(project):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16", **sizes}
    (project / "llama").mkdir()
    (project / "llama/config.json").write_text(json.dumps(config))
    ran = runcast.run("pretrained.py", on="l4")
    told = runcast.profile("llama", mode="generate", batch=2, seq=24, new_tokens=40)
    assert (ran.profile.macs, ran.profile.params) == (told.macs, told.params)
    assert ran.seconds == pytest.approx(runcast.predict(told, on="l4").seconds, rel=0.03)


def test_an_endless_loop_of_hand_written_generation_is_stopped_and_counted_in_new_tokens(project):
    lines = [
        "import torch",
        "model = torch.nn.Sequential(torch.nn.Embedding(100, 64), torch.nn.Linear(64, 100)).cuda()",
        "while True:",
        "    text = torch.tensor([[1, 2]] * 3, device='cuda')",
        "    for _ in range(5):",
        "        text = torch.cat([text, model(text)[:, -1:].argmax(2)], 1)",
    ]
    (project / "sample.py").write_text("\n".join(lines))
    ran = runcast.run("sample.py", on="t4")
    assert ran.profile.macs == 3 * (2 + 3 + 4 + 5 + 6) * 64 * 100
    assert ran.tokens_per_second == pytest.approx(3 * 5 / ran.seconds)


def test_a_loss_on_the_confident_rows_is_counted_for_all_and_says_so(project):
    (project / "confident.py").write_text("""
import torch
body, head = torch.nn.Linear(64, 64).cuda(), torch.nn.Linear(64, 999).cuda()
optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()])
for step in range(50):
    hidden = body(torch.randn(32, 64).cuda())
    head(hidden[hidden[:, 0] > 0.95]).sum().backward()
    optimizer.step()
""")
    found = runcast.run("confident.py", on="t4")
    assert found.profile.macs == 32 * 64 * (2 * 64 + 3 * 999)
    assert any("passing a threshold" in note for note in found.notes)
