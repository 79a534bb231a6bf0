"""The user's model, inputs and process come back as they were."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import runcast


class Stateful(nn.Module):
    def __init__(self, fail):
        super().__init__()
        self.table = nn.Embedding(10, 4, max_norm=0.1)  # rescales its own weights
        self.lstm = nn.LSTM(4, 4)
        self.norm, self.frozen_norm, self.drop = nn.BatchNorm1d(4), nn.BatchNorm1d(4), nn.Dropout()
        self.plain, self.history, self.calls, self.fail = torch.zeros(4), [], 0, fail

    def forward(self, tokens, x):
        x = self.lstm(x.relu_() + self.table(tokens))[0]
        self.plain += 1
        self.calls += 1
        self.history.append(x)
        self.cached = x * random.random() * np.random.rand()
        x = self.drop(self.frozen_norm(self.norm(x)))
        if self.fail:
            raise self.fail
        return x


@pytest.mark.parametrize("fail", [None, ValueError("broken"), KeyboardInterrupt()])
@pytest.mark.parametrize("mode", ["forward", "train"])
def test_nothing_changes_even_after_an_exception(profile, mode, fail):
    model, tokens, x = Stateful(fail), torch.arange(3), torch.randn(3, 4)
    model.frozen_norm.eval()
    model.norm.weight.grad = gradient = torch.ones(4)
    parameters, names = list(model.parameters()), set(vars(model))
    state, x_before = copy.deepcopy(model.state_dict()), x.clone()
    generators = (torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy())
    functions = (torch.tensor, torch.autocast.__init__, torch.Tensor.numpy)

    if fail is None:
        assert profile(model, tokens, x, mode=mode).macs > 0
    else:
        with pytest.raises(runcast.RuncastError if isinstance(fail, Exception) else KeyboardInterrupt):
            profile(model, tokens, x, mode=mode)

    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    assert all(weight is before for weight, before in zip(model.lstm._flat_weights, parameters[1:], strict=False))
    assert [each.grad for each in parameters if each.grad is not None] == [gradient]
    assert gradient.eq(1).all()
    assert (model.training, model.frozen_norm.training) == (True, False)
    assert (set(vars(model)), model.history, model.calls, model.plain.sum()) == (names, [], 0, 0)
    assert torch.equal(x, x_before)
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert random.getstate() == generators[1]
    assert (np.random.get_state()[1] == generators[2]).all()
    assert (torch.tensor, torch.autocast.__init__, torch.Tensor.numpy) == functions
    assert torch.is_grad_enabled()
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_parameter_that_only_the_loss_holds_gets_no_gradient():
    scale = nn.Parameter(torch.ones(2))
    result = runcast.profile(
        nn.Linear(4, 2), (torch.randn(3, 4),), mode="train", loss=lambda output: (output * scale).sum()
    )
    assert (result.macs, scale.grad) == (48, None)


def test_real_weights_are_traced_at_a_batch_too_large_for_any_machine():
    model, batch = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), nn.ReLU()), 10**7
    image = torch.zeros(1, 3, 64, 64)
    macs = batch * 64 * 64 * 64 * 27
    assert runcast.profile(model, (image,), batch=batch).macs == macs
    assert runcast.profile(model, (image.expand(batch, -1, -1, -1),)).macs == macs
    assert runcast.profile(model, (torch.empty(batch, 3, 64, 64, device="meta"),), mode="train").macs == 2 * macs
    assert not model[0].weight.is_meta


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        x = self.first(x)
        return self.second(x) if x.abs().sum() > 0 and torch.isfinite(x).all() and not x.isnan().any() else x


def test_a_branch_on_unknown_values_is_guessed_and_says_so():
    result = runcast.profile(Branching().to("meta"), (torch.randn(2, 16),))
    assert result.macs == 2 * 2 * 16 * 16
    assert any("guessed" in note for note in result.notes)


@pytest.mark.parametrize("rows", [8, 100_000])
@pytest.mark.parametrize(
    "pick",
    [
        lambda x: x[x[:, 0] > 0.95],
        lambda x: x[(x[:, 0] < 0) & (x[:, 1] > 0)],
        lambda x: x[torch.where(x.softmax(1).max(1).values >= 0.95)[0]],
        lambda x: x.masked_select(x[:, :1] > 2).view(-1, 16),
    ],
)
def test_work_on_what_passes_a_threshold_is_counted_for_every_row(pick, rows):
    class Picking(Branching):
        def forward(self, x):
            return self.second(pick(self.first(x)))

    result = runcast.profile(Picking().to("meta"), (torch.randn(rows, 16),))
    assert result.macs == 2 * rows * 16 * 16
    assert any("masks select everything" in note for note in result.notes)


def test_real_weights_decide_a_branch_even_past_the_quick_budget(monkeypatch):
    monkeypatch.setattr(
        "runcast.sources.tracing.workload_trace._QUICK", runcast.sources.tracing.workload_trace.Allowance(0, 0)
    )
    model = Branching()
    nn.init.zeros_(model.first.weight)
    nn.init.zeros_(model.first.bias)
    result = runcast.profile(model, (torch.randn(2, 16),))
    assert (result.macs, result.notes) == (2 * 16 * 16, [])


def test_small_values_steer_a_weight_free_model_without_a_guess():
    class Repeating(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(16, 16, device="meta")

        def forward(self, x, counts):
            extra = torch.tensor([1, 2], device=x.device)
            for _ in range(int(counts.max()) + sum(extra.tolist()) * int(f"{extra[0]}") * extra.numpy()[0]):
                x = self.layer(x + torch.zeros(x.shape))
            return x[counts > 1]

    result = runcast.profile(Repeating(), (torch.randn(3, 16), torch.tensor([1, 4, 2])), mode="train")
    assert (result.phases["forward"].macs, result.notes) == (7 * 3 * 16 * 16, [])


def test_a_model_may_be_profiled_inside_the_block_that_built_it_on_meta():
    with torch.device("meta"):
        assert runcast.profile(Branching(), (torch.randn(2, 16),)).macs == 2 * 2 * 16 * 16


def test_a_frozen_model_gets_a_clear_error(profile):
    with pytest.raises(runcast.RuncastError, match="nothing to train"):
        profile(nn.Linear(4, 4).requires_grad_(False), torch.randn(1, 4), mode="train")


@pytest.mark.parametrize("mode", ["forward", "train"])
def test_lazy_layers_are_counted_and_stay_lazy(profile, mode):
    lazy = nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(5))
    sized = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 5))
    images = torch.randn(2, 3, 8, 8)
    counted, expected = (profile(model, images, mode=mode) for model in (lazy, sized))
    assert (counted.macs, counted.params) == (expected.macs, expected.params)
    assert isinstance(lazy[3], nn.LazyLinear)
    assert lazy(images).shape == (2, 5)


def test_a_table_that_refuses_writes_is_left_as_it_was():
    class Frozen(dict):
        def update(self, *args, **kwargs):
            raise TypeError("frozen")

    model = nn.Linear(4, 4)
    model.settings = Frozen(width=4)
    runcast.profile(model, (torch.ones(2, 4),))
    assert model.settings == {"width": 4}
