"""Few of a step's micro-batches run, and the answer is that of all."""

import pytest

import runcast

COUNTING = """
        import sys
        model.register_forward_hook(lambda *_: print("forward", file=sys.stderr))
        def accumulate():
            logits = forward(64)
            logits.mean().backward()
            return logits.detach()
        def update():
            optimizer.step()
            optimizer.zero_grad()
"""
LOOPS = {
    "inner": """
        tokens = 0
        while tokens < 50 * N * 64:
            for micro in range(N):
                accumulate()
                tokens += 64
            optimizer.step()
            optimizer.zero_grad()
    """,
    "modulo": """
        for epoch in range(5):
            for i, _ in enumerate(torch.utils.data.DataLoader(range(10 * N))):
                accumulate()
                if i % 25 == 0:
                    print(i)
                if (i + 1) % N == 0:
                    update()
    """,
    "flag": """
        state = {"iteration": 0}
        for _ in range(50 * N):
            state["iteration"] += 1
            is_accumulating = state["iteration"] % N != 0
            accumulate()
            if not is_accumulating:
                update()
    """,
    "accelerate": """
        from accelerate import Accelerator
        accelerator = Accelerator(gradient_accumulation_steps=N)
        optimizer, loader = accelerator.prepare(optimizer, torch.utils.data.DataLoader(range(50 * N)))
        for batch in loader:
            with accelerator.accumulate(model):
                accumulate()
                optimizer.step()
                optimizer.zero_grad()
    """,
}


def with_micro_batches(count, lines):
    return f"\n        N = {count}{COUNTING}{lines}"


def test_640_micro_batches_are_the_few_that_ran_continued(run_loop, capfd):
    """With 4 or 5 micro-batches, all run."""
    four, five = (run_loop(with_micro_batches(count, LOOPS["inner"]), advice=False) for count in (4, 5))
    for loop, lines in LOOPS.items():
        capfd.readouterr()
        many = run_loop(with_micro_batches(640, lines), advice=False)
        assert capfd.readouterr().err.count("forward") < 320, loop
        assert many.seconds == pytest.approx(four.seconds + 636 * (five.seconds - four.seconds), rel=0.005), loop
        assert many.peak_memory_bytes == pytest.approx(four.peak_memory_bytes, rel=0.001), loop
        assert (many.accumulate, many.total_steps) == (640, 50), loop
        assert many.samples_per_second * many.seconds == pytest.approx(640 * 64), loop


def test_what_each_micro_batch_keeps_is_kept_for_all_and_only_the_last_is_exchanged(run_loop):
    lines = """
        torch.distributed.init_process_group("nccl")
        model = torch.nn.parallel.DistributedDataParallel(model)
        for step in range(50):
            kept = []
            for micro in range(N):
                model.require_backward_grad_sync = micro == N - 1
                logits = model(torch.randn(64, 512, device="cuda"))
                logits.mean().backward()
                kept.append(logits.detach())
            optimizer.step()
            optimizer.zero_grad()
    """
    four, many = (run_loop(with_micro_batches(count, lines), gpus=2) for count in (4, 640))
    assert many.peak_memory_bytes - four.peak_memory_bytes == pytest.approx(636 * 64 * 32000 * 4, rel=0.01)
    assert many.phase_seconds["communication"] == pytest.approx(four.phase_seconds["communication"])


@pytest.mark.parametrize("count", [7, 20])
def test_a_period_that_only_looks_like_the_accumulation_does_not_mislead(run_loop, count):
    lines = """
        pending = []
        for i in range(1000 * N):
            pending.append(accumulate().mean())
            should_log = (i + 1) % 100 == 0
            if len(pending) == N:
                update()
                pending = []
    """
    found = run_loop(with_micro_batches(count, lines))
    assert (found.accumulate, found.total_steps) == (count, pytest.approx(1000, abs=2))


def test_loading_counts_for_the_skipped_micro_batches_too(run_loop):
    lines = """
        import time
        class Slow(torch.utils.data.Dataset):
            __len__, __getitem__ = lambda self: 50 * N, lambda self, at: time.sleep(0.005) or at
        for i, _ in enumerate(torch.utils.data.DataLoader(Slow())):
            accumulate()
            if (i + 1) % N == 0:
                update()
    """
    assert run_loop(with_micro_batches(640, lines)).loading_seconds >= 640 * 0.005


def test_the_trainer_skips_micro_batches_and_counts_their_tokens(project, capfd):
    (project / "job.py").write_text("""
import sys, torch, transformers as tf
model = tf.LlamaForCausalLM(tf.LlamaConfig(hidden_size=256, intermediate_size=512, num_hidden_layers=1))
model.register_forward_hook(lambda *_: print("forward", file=sys.stderr))
data = [{"input_ids": torch.ones(128, dtype=torch.long), "labels": torch.ones(128, dtype=torch.long)}] * 40_000
settings = tf.TrainingArguments(
    "out", per_device_train_batch_size=2, gradient_accumulation_steps=200, num_train_epochs=1, report_to=[]
)
tf.Trainer(model, settings, train_dataset=data).train()
""")
    found = runcast.run("job.py", on="a10g")
    assert 0 < capfd.readouterr().err.count("forward") < 100
    assert (found.accumulate, found.total_steps) == (200, 100)
    assert found.tokens_per_second * found.seconds == pytest.approx(200 * 2 * 128)
