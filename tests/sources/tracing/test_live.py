import copy

import pytest
import torch
from torch import nn

import runcast
from runcast.trace.summary import trace_of


def train(model, optimizer, steps):
    torch.manual_seed(1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(2, 5, 16)).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop])
def test_a_recorded_loop_learns_exactly_as_an_unrecorded_one(kind):
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    twin = copy.deepcopy(model)
    one_step = runcast.profile(model, (torch.randn(2, 5, 16),), mode="train")
    train(twin, kind(twin.parameters()), 3)
    with runcast.profiling(model) as run:
        train(model, kind(model.parameters()), 3)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert (run.profile.macs, run.profile.uncounted) == (3 * one_step.macs, [])
    assert list(run.profile.phases) == ["forward", "backward", "optimizer"]
    state_bytes = sum(
        each.size_bytes for each in trace_of(run.profile).segments[0].storages if each.role == "optimizer"
    )
    assert state_bytes == (2 if kind is torch.optim.AdamW else 1) * 4 * one_step.params


def test_the_blocks_own_exception_passes_through_and_its_profile_stays_readable():
    model = nn.Linear(4, 4)
    with pytest.raises(ZeroDivisionError), runcast.profiling(model, measure=True) as run:  # noqa: PT012
        model(torch.ones(2, 4))
        raise ZeroDivisionError
    model(torch.ones(2, 4))
    assert run.profile.macs == 32
    assert run.profile.operators["addmm"].seconds > 0


def test_a_backward_pass_after_the_block_still_works():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    with runcast.profiling(model) as run:
        loss = model(torch.ones(2, 4)).sum()
    loss.backward()
    model(torch.ones(2, 4))
    assert model[0].weight.grad is not None
    assert run.profile.macs == 32


def by_hand(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.1 * weight.grad
            weight.grad = None


@pytest.mark.parametrize("update", ["optimizer", "closure", "by hand"])
@pytest.mark.parametrize("passes", [1, 3])
def test_steps_are_found_and_evaluation_is_set_aside(update, passes):
    def job(steps, evaluate):
        model, teacher = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)), nn.Linear(64, 8)
        optimizer = torch.optim.AdamW(model.parameters())

        def gradients():
            for _ in range(passes):
                x = torch.randn(4, 64)
                with torch.no_grad():
                    target = teacher(x)
                (model(x) - target).square().mean().backward()

        with runcast.profiling(model) as run:
            for _ in range(steps):
                if evaluate:
                    model(torch.randn(500, 64)).argmax(1).sum().item()
                if update != "closure":
                    gradients()
                by_hand(model) if update == "by hand" else optimizer.step(gradients if update == "closure" else None)
                optimizer.zero_grad()
        return run.profile

    one, several = job(1, False), job(3, True)
    assert several.macs == 3 * (one.macs + 500 * 64 * 72)
    assert several.params == 64 * 64 + 64 + 2 * (64 * 8 + 8)
    loop = trace_of(several).loop
    assert (loop.steps, loop.layout.accumulate, loop.samples) == (3, passes, 4 * passes)
    single, mean = (runcast.predict(each, on="t4", samples=1_200_000) for each in (one, several))
    assert mean.seconds == pytest.approx(single.seconds, rel=0.02)
    assert mean.job_hours == pytest.approx(1_200_000 / (4 * passes) * single.seconds / 3600, rel=0.02)


def test_a_loop_needs_no_root_and_a_step_lasts_until_every_optimizer_has_run():
    class Generator(nn.Linear): ...

    class Critic(nn.Linear): ...

    generator, critic = Generator(4, 16), Critic(16, 1)
    makes, judges = (torch.optim.Adam(each.parameters()) for each in (generator, critic))
    with runcast.profiling() as run:
        for _ in range(2):
            fake = generator(torch.randn(6, 4))
            critic(torch.randn(6, 16)).sum().backward()
            critic(fake.detach()).sum().backward()
            judges.step()
            critic(fake).sum().backward()
            makes.step()
    assert (run.profile.modules["generator"].params, run.profile.modules["critic"].params) == (80, 17)
    assert (trace_of(run.profile).loop.steps, trace_of(run.profile).loop.samples) == (2, 6)


def test_calls_on_new_batches_are_steps_but_calls_on_the_models_own_output_are_not():
    model = nn.Linear(8, 8)
    with runcast.profiling(model) as run, torch.no_grad():
        for _ in range(3):
            model(model(torch.ones(2, 8)).relu())
    assert (trace_of(run.profile).loop.steps, trace_of(run.profile).loop.samples) == (3, 2)
