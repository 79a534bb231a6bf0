import pytest

import runcast
from runcast.trace.summary import trace_of

ROW_BYTES, ROW_MACS = 4 * 32000, 2 * 512 * 32000  # of the output; forward, and the gradient of the weights


def noted(found, words):
    return any(words in note for note in found.notes)


def test_a_leak_is_carried_to_the_end_of_the_job(run_loop):
    found = run_loop("""
        kept = []
        for step in range(1000):
            kept.append(train())
        """)
    assert found.fits is False
    assert found.peak_memory_bytes == pytest.approx(1000 * 4096 * ROW_BYTES, rel=0.01)
    assert noted(found, "grows by 500 MiB a step, as tensors from head.py:10 are kept")


def test_what_is_kept_now_and_then_is_carried_too(run_loop):
    found = run_loop("""
        kept = []
        for step in range(10_000):
            logits = train()
            if step % 100 == 0:
                kept.append(logits)
        """)
    assert found.peak_memory_bytes == pytest.approx(100 * 4096 * ROW_BYTES, rel=0.03)


def test_queues_and_lists_that_are_cleared_are_no_leaks(run_loop):
    found = run_loop("""
        import collections
        queue, recent, of_epoch = collections.deque(maxlen=20), [], []
        for epoch in range(50):
            of_epoch.clear()
            for step in range(1000):
                logits = train(64)
                queue.append(logits.repeat(16, 1))
                recent.append(logits.repeat(8, 1))
                if len(recent) > 40:
                    recent.pop(0)
                of_epoch.append(logits[:20].clone())
        """)
    assert found.fits is True
    assert found.peak_memory_bytes == pytest.approx((20 * 1024 + 40 * 512 + 1000 * 20) * ROW_BYTES, rel=0.08)


def test_a_leak_in_a_job_of_unknown_length_leaves_fitting_unknown(project, cli):
    (project / "job.py").write_text("from head import *\nkept = []\nwhile True:\n    kept.append(train(64))\n")
    shown = " ".join(cli("run", "--on", "a10g", "job.py").stdout.split())
    assert "may or may not fit on a10g" in shown
    assert "unknown: its memory grows" in shown
    assert "runs out near step 2,7" in shown  # 21 GiB, at 7.8 MiB a step


@pytest.mark.parametrize(
    "lines",
    [
        """
        for epoch in range(3):
            for step in range(100):
                train()
            evaluate(2**19)
        """,
        """
        def main(step=0):
            while step < 60_000:
                train()
                step += 1
                if step % 2000 == 1999:
                    evaluate(2**19)
        main()
        """,
        """
        for step in range(1000):
            train()
        with torch.no_grad():
            outputs = []
            for rows in torch.utils.data.DataLoader(torch.zeros(2**19, 1), batch_size=256):
                outputs.append(forward(len(rows)))
        """,
    ],
    ids=["after an epoch", "every so many steps", "at the end, keeping its outputs"],
)
def test_an_evaluation_is_reached_and_must_fit(run_loop, lines):
    found = run_loop(lines)
    assert (found.fits, found.out_of_memory_at) == (False, "head.py:10")
    assert found.peak_memory_bytes == pytest.approx(2**19 * ROW_BYTES, rel=0.03)
    assert found.profile.macs == 4096 * ROW_MACS


def test_layers_that_are_unfrozen_later_count_for_their_share_of_the_job(run_loop):
    found = run_loop("""
        body = torch.nn.Linear(2**20, 512, bias=False, device="cuda")
        optimizer = torch.optim.AdamW([*body.parameters(), *model.parameters()], fused=True)
        for epoch in range(10):
            body.requires_grad_(epoch > 0)
            for step in range(1000):
                model(body(torch.randn(8, 2**20, device="cuda"))).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        """)
    frozen, more = 8 * (2**29 + ROW_MACS), 8 * (2**29 + ROW_MACS // 2)
    assert found.profile.macs == pytest.approx(frozen + 0.9 * more, rel=0.001)
    assert found.peak_memory_bytes == pytest.approx(16 * (2**29 + 512 * 32000), rel=0.02)


@pytest.mark.parametrize(
    ("loop", "batches"),
    [
        ("train(min(2**17, 1024 + 64 * step))", [min(2**17, 1024 + 64 * step) for step in range(10_000)]),
        ("train(batch)\n    if step % 1000 == 999: batch *= 2", [256 * 2 ** (step // 1000) for step in range(10_000)]),
    ],
    ids=["in a line", "by doubling"],
)
def test_a_ramp_gives_the_jobs_mean_step_and_its_largest(run_loop, loop, batches):
    found = run_loop(f"\nbatch = 256\nfor step in range(10_000):\n    {loop}")
    assert found.fits is False
    assert found.peak_memory_bytes == pytest.approx(2 * 2**17 * ROW_BYTES, rel=0.04)  # the output and its gradient
    assert found.profile.macs == pytest.approx(sum(batches) / 10_000 * ROW_MACS, rel=0.02)


def test_a_ramp_that_cannot_be_followed_leaves_fitting_unknown(run_loop):
    found = run_loop("""
        sizes = iter(range(64, 10**9, 64))
        for step in range(10_000):
            train(next(sizes))
        """)
    assert found.fits is None
    assert noted(found, "its steps were still growing")
    assert "its steps were still growing" in trace_of(found.profile).loop.memory_outlook.doubt
    again = runcast.predict(found.profile, on=found.device)
    assert again.fits is None
    assert noted(again, "its steps were still growing")
    assert runcast.advise(found.profile, on=found.device).fits


def test_the_longest_batch_of_a_loader_is_found_and_takes_no_part_in_the_time(run_loop):
    found = run_loop("""
        lengths = [64 + 7919 * row % 200 for row in range(400)]
        lengths[310] = 2**17
        for rows in torch.utils.data.DataLoader([torch.zeros(length) for length in lengths], batch_size=None):
            train(len(rows))
        """)
    assert found.peak_memory_bytes == pytest.approx(2 * 2**17 * ROW_BYTES, rel=0.04)
    assert found.profile.macs < 264 * ROW_MACS


@pytest.mark.parametrize(
    ("ending", "fits", "words"),
    [
        ("import no_such_uploader", True, "failed at job.py:5: ModuleNotFoundError"),
        ("evaluate(len(open('no-such-data').read()))", None, "its evaluation was not reached"),
        ("if __import__('time').time() < 0: evaluate(8)", None, "its evaluation waits for the clock"),
        ("__import__('os')._exit(3)", True, "ended abruptly"),
    ],
)
def test_a_script_whose_later_code_fails_or_is_not_reached_keeps_its_answer(run_loop, ending, fits, words):
    found = run_loop(f"\nfor epoch in range(3):\n    for step in range(100):\n        train()\n    {ending}")
    assert (found.fits, found.total_steps, found.profile.macs) == (fits, 300, 4096 * ROW_MACS)
    assert noted(found, words)


def test_a_script_that_halves_its_batch_settles_on_each_device(run_loop):
    lines = """
        batch = 2**19
        while True:
            try:
                for step in range(100):
                    train(batch)
                break
            except RuntimeError as error:
                if "out of memory" not in str(error):
                    raise
                batch //= 2
        """
    large, small = run_loop(lines, on="h100-sxm,a10g")
    # The output and its gradient take 62.5 GiB at the first of these, and 15.6 GiB at the second.
    assert (large.batch, large.fits, large.total_steps) == (2**18, True, 100)
    assert (small.batch, small.fits, small.total_steps) == (2**16, True, 100)


def test_a_script_that_gives_up_on_an_out_of_memory_error_is_told_how_much_it_needs(run_loop):
    found = run_loop("""
        import sys
        try:
            for step in range(100):
                train(2**18)
        except torch.OutOfMemoryError:
            sys.exit("too large")
        """)
    assert found.fits is False
    assert found.peak_memory_bytes > 2 * 2**18 * ROW_BYTES
