"""What a script does between its steps: preparing, evaluating, rollouts, and a trainer's own work."""

import pytest

import runcast
from runcast.base.errors import RuncastError
from runcast.trace.summary import trace_of

DEEP = """
        import sys
        deep = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(200))).cuda()
        deep.register_forward_hook(lambda *_: print("forward", file=sys.stderr))
        optimizer = torch.optim.SGD(deep.parameters())
        def loss():
            return deep(torch.randn(256, 512, device="cuda")).square().mean()
        def measure(batches):
            return sum(loss().item() for _ in range(batches))
"""
DEEP_TRAINING = """
        {before}
        for step in range(6):
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 0:
                {after}
"""


def test_long_evaluations_with_gradients_on_are_mostly_skipped_and_take_no_time(run_loop, capfd):
    plain = run_loop(DEEP + DEEP_TRAINING.format(before="", after="pass"))
    found = run_loop(DEEP + DEEP_TRAINING.format(before="measure(300)", after="measure(300)"))
    assert capfd.readouterr().err.count("forward") < 300
    assert (found.seconds, found.total_steps) == (pytest.approx(plain.seconds, rel=0.01), 6)


def test_a_skipped_evaluation_keeps_its_graphs_as_the_real_one_would(run_loop):
    found = run_loop(
        DEEP + DEEP_TRAINING.format(before="total = sum(loss() for _ in range(300)); del total", after="0")
    )
    assert found.peak_memory_bytes == pytest.approx(300 * 201 * 256 * 512 * 4, rel=0.02)


PREPARING = """
        import time
        for text in range({texts}):
            time.sleep(0.01)
        for step in range(100):
            train()
"""


def test_the_time_limit_waits_for_work_that_will_end_and_for_no_other(run_loop):
    assert run_loop(PREPARING.format(texts=400), timeout=2).total_steps == 100
    with pytest.raises(RuncastError, match="within the limit of 2 s"):
        run_loop(PREPARING.format(texts=10**9), timeout=2)


ROUNDS = """
        for iteration in range(1000):
            states = torch.randn(128, 64, 512, device="cuda")
            for state in {states}:
                with torch.no_grad():
                    model(state)
            for epoch in range(4):
                for start in range(0, 128, 32):
                    model(states[start : start + 32].flatten(0, 1)).mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
"""


def test_rollouts_are_in_the_time_and_an_evaluation_in_their_place_is_not(run_loop):
    collects = run_loop(ROUNDS.format(states="states"))
    evaluates = run_loop(ROUNDS.format(states='torch.ones(128, 64, 512, device="cuda")'))
    assert collects.total_steps == evaluates.total_steps == 16_000
    assert collects.profile.macs - evaluates.profile.macs == pytest.approx(128 / 16 * 64 * 512 * 32000, rel=0.01)
    assert collects.seconds > evaluates.seconds
    assert any("includes the rollouts at job.py:6: 8 of" in note for note in collects.notes)
    assert not any("Not in the time" in note for note in collects.notes)


@pytest.mark.parametrize(
    "lines",
    [
        """
        for step in range(4000):
            act()
            env.step()
            if step % 4 == 3:
                train(64)
        """,
        """
        for iteration in range(100):
            actions = torch.zeros(40, 64, device="cuda")
            for at in range(40):
                actions[at] = act()
                env.step()
            for minibatch in range(10):
                (forward(64).mean(1) * actions[minibatch]).mean().backward()
                optimizer.step()
        """,
    ],
)
def test_the_calls_that_act_in_an_environment_count_once(run_loop, lines):
    head = """
        from argparse import Namespace
        env = Namespace(step=lambda: None)
        act = torch.no_grad()(lambda: forward(64).mean(1))"""
    found = run_loop(head + lines)
    assert found.total_steps == 1000
    assert found.profile.macs == pytest.approx((4 + 2) * 64 * 512 * 32000, rel=0.01)


def test_a_trainer_gets_its_host_time_or_a_note_that_it_has_none(project, tmp_path, monkeypatch):
    """An old torchtitan has its loop in the script, and no module `trainer`."""
    packages = tmp_path / "site-packages"
    (packages / "torchtitan").mkdir(parents=True)
    (packages / "torchtitan" / "config_manager.py").touch()
    (packages / "fitter.py").write_text("def fit(step):\n    for _ in range(100):\n        step(64)\n")
    monkeypatch.setenv("PYTHONPATH", str(packages))
    (project / "titan.py").write_text(
        "from head import *\nimport torchtitan.config_manager\nfor _ in range(9): train(64)"
    )
    (project / "other.py").write_text("from head import *\nimport fitter\nfitter.fit(train)")
    titan, other = (runcast.run(script, on="h100-sxm") for script in ("titan.py", "other.py"))
    assert trace_of(titan.profile).loop.framework == "torchtitan"
    assert titan.bound_seconds["host"] > other.bound_seconds["host"] + 0.005
    assert any("time that fitter spends" in note for note in other.notes)
    assert not any("own Python" in note for note in titan.notes)


def test_the_heading_names_the_type_that_the_products_run_in(project, cli):
    (project / "job.py").write_text("""
from head import *
one = torch.ones((), device="cuda")
x = torch.ones(64, 512, device="cuda").to(torch.float8_e4m3fn)
for step in range(9):
    weight = model.weight.detach().to(x.dtype)
    torch._scaled_mm(x, weight.T, one, one, out_dtype=torch.bfloat16).add(model.bias).sum().backward()
    optimizer.step()
""")
    assert "fp32 weights, products in fp8" in cli("run", "job.py").stdout


def test_a_window_that_widens_over_the_job_is_priced_at_its_mean(run_loop):
    lines = """
        from flash_attn import flash_attn_func
        fused = torch.randn(3, 4, 8192, 16, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        optimizer = torch.optim.SGD([fused])
        for step in range(4000):
            flash_attn_func(*fused, causal=True, window_size=({}, 0)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    widening, middle = (run_loop(lines.format(window), on="h100-sxm") for window in ("128 + step", 2128))
    assert widening.seconds == pytest.approx(middle.seconds, rel=0.1)


def test_a_flag_that_ends_the_loop_gives_the_length_even_if_the_end_is_not_reached(run_loop):
    found = run_loop("""
        step = 0
        while True:
            is_last = step == 5000
            if step > 0 and step % 1000 == 0:
                open("absent")
            if is_last:
                break
            train(64)
            step += 1
        """)
    assert found.total_steps == pytest.approx(5000, abs=1)


def test_logits_of_ever_longer_batches_are_no_growth_unless_they_are_joined(run_loop):
    lines = """
        for step in range(100):
            train(64)
        with torch.no_grad():
            logits = forward(1)
            for at in range(2000):
                for _ in range(400):
                    torch.ones(1, device="cuda")
                logits = {}
    """
    longer = run_loop(lines.format("forward([100, 200, 300, 400, 500, 600][at % 6])"))
    joined = run_loop(lines.format("torch.cat([logits, forward(10)])"))
    assert longer.peak_memory_bytes < 2**29
    assert joined.peak_memory_bytes > 2 * 19_000 * 32000 * 4


def test_a_library_that_counts_epochs_gives_the_length_and_a_doubt(project, tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "their_trainer.py").write_text("""
class Trainer:
    epochs, train_loader, test_loader = 100, [64] * 16, [4096]
    def fit(self, step):
        for batch in self.epochs * self.train_loader:
            step(batch)
""")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))
    (project / "job.py").write_text("from head import *\nimport their_trainer\ntheir_trainer.Trainer().fit(train)")
    found = runcast.run("job.py", on="l4")
    assert (found.total_steps, found.fits) == (1600, None)


def test_a_forked_worker_can_tokenise(run_loop):
    found = run_loop("""
        import multiprocessing, tokenizers, transformers
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
        tokeniser = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
        worker = multiprocessing.get_context("fork").Process(target=tokeniser, args=(["a"] * 2000,))
        worker.start()
        worker.join(20)
        assert worker.exitcode == 0
        for step in range(9):
            train(64)
        """)
    assert found.total_steps == 9
