import pytest

JOBS = {
    "two passes a step, after a warm-up": (
        20 + 10_000,
        """
        for _ in range(20):
            train(8)
        for step in range(10_000):
            forward().mean().backward()
            train()
        """,
    ),
    "a break that never fires": (
        1000 * 4 * 4,
        """
        num_iterations, target_kl = 1000, None
        for iteration in range(num_iterations):
            for epoch in range(4):
                for start in range(0, 512, 128):
                    train(128)
                if target_kl is not None:
                    break
        """,
    ),
    "epochs that a method counts": (
        100 * 16,
        """
        class Trainer:
            epochs = 100

            def fit(self):
                epoch = 0
                while True:
                    for rows in torch.utils.data.DataLoader(torch.zeros(250, 1), batch_size=16):
                        train(len(rows))
                    epoch += 1
                    if epoch >= self.epochs:
                        break

        Trainer().fit()
        """,
    ),
    "accumulation, and a limit that is reached": (
        2600,
        """
        done = 0
        for epoch in range(100):
            for index in range(1000):
                forward().mean().backward()
                if (index + 1) % 4 == 0:
                    optimizer.step()
                    done += 1
                if done >= 2600:
                    break
            if done >= 2600:
                break
        """,
    ),
    "early stopping on a loss that is made up": (
        100 * 50,
        """
        best, worse = 1e9, 0
        for epoch in range(100):
            for step in range(50):
                train()
            if (loss := evaluate(8)) < best:
                best, worse = loss, 0
            else:
                worse += 1
            if worse >= 2:
                break
        """,
    ),
}


@pytest.mark.parametrize("job", JOBS)
def test_the_job_has_as_many_steps_as_the_script_would_take(run_loop, job):
    steps, lines = JOBS[job]
    found = run_loop(lines)
    assert (found.total_steps, found.fits) == (steps, True)
    assert found.job_hours == pytest.approx(steps * found.seconds / 3600)
    assert found.steps_seen < 60
    assert any(f"ran {found.steps_seen} of the {steps:,} steps" in note for note in found.notes)


def test_an_endless_loop_says_that_it_has_no_length_and_counts_both_towers_tokens(run_loop):
    found = run_loop("""
        encoder = torch.nn.Embedding(1000, 64).cuda()
        optimizer = torch.optim.RMSprop(encoder.parameters())
        while True:
            queries, passages = (encoder(torch.randint(1000, (64, length)).cuda()).mean(1) for length in (32, 512))
            (queries @ passages.T).sum().backward()
            optimizer.step()
        """)
    assert (found.total_steps, found.job_hours, found.fits) == (None, None, True)
    assert any("length was not found: the loop at job.py:4" in note for note in found.notes)
    assert found.tokens_per_second * found.seconds == pytest.approx(64 * (32 + 512))


def test_a_phase_with_a_new_optimizer_counts_for_its_own_steps(run_loop):
    found = run_loop("""
        for steps, batch in ((300, 64), (1200, 4096), (1500, 4096)):
            optimizer = torch.optim.AdamW(model.parameters())
            for _ in range(steps):
                forward(batch).mean().backward()
                optimizer.step()
        """)
    assert found.total_steps == 3000
    assert found.samples_per_second * found.seconds == pytest.approx(0.1 * 64 + 0.9 * 4096)
