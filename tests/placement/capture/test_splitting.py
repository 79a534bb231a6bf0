"""Models that cannot be one graph."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from runcast.placement.placing import place

pytestmark = pytest.mark.filterwarnings("ignore:runcast. inputs with other shapes")


class Parts(nn.Module):
    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in ({"first": nn.Linear(4, 4), "second": nn.Linear(4, 4)} | parts).items():
            self.add_module(name, part)

    def forward(self, *args):
        return self.body(self, *args)


def branch(self, x):
    y = self.first(x)
    return self.second(y) if x.sum() > 0 else -y


def placed_layers(fast):
    return [layer.name for layer in fast.report.layers]


def test_both_sides_of_a_data_dependent_branch_are_right(forced, replay):
    model, x = Parts(branch), torch.rand(2, 4)
    fast = forced(model, x)
    replay.runs = 0
    assert_close([fast(x), fast(-x)], [model(x), model(-x)])
    assert replay.runs == 3
    assert any("the model stays in Python" in note and "depend on the data" in note for note in fast.report.notes)


def test_a_branch_that_the_example_did_not_take_can_be_added(forced):
    model, x = Parts(branch), torch.rand(2, 4)
    fast = forced(model, -x)
    assert placed_layers(fast) == ["first"]
    assert_close(fast(x), model(x))
    assert placed_layers(fast.add_example(x)) == ["first", "second"]


def test_only_the_modules_round_the_branch_stay_in_python(forced):
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Sigmoid()), Parts(branch), nn.ReLU())
    x = torch.rand(2, 4)
    fast = forced(model, x, pin={"linear": "replay"})
    assert {layer for segment in fast.report.layers for layer in segment.layers} == {
        "0.0",
        "0.1",
        "1.first",
        "1.second",
    }
    assert_close(fast(x), model(x))


@pytest.mark.parametrize(
    "body",
    [
        lambda self, x: self.second(self.first(x)[x[:, 0] > 0]),
        lambda self, x: self.first(x) * x.max().item(),
        lambda self, x: self.first(x) + torch.from_numpy(x.numpy() ** 2),
    ],
    ids=["mask", "item", "numpy"],
)
def test_values_that_leave_the_graph_are_not_baked_in(forced, body):
    model = Parts(body)
    fast = forced(model, torch.randn(6, 4))
    assert "first" in placed_layers(fast)
    for x in (torch.rand(6, 4), -torch.rand(6, 4)):
        assert_close(fast(x), model(x))


def count_in_python(self, x):
    self.steps = getattr(self, "steps", 0) + 1
    return self.first(x) * self.steps


def count_in_buffer(self, x):
    self.total.data += 1
    return self.first(x) * self.total


def special_first_call(self, x):
    scale, self.started = 1 if hasattr(self, "started") else 5, True
    return self.first(x) * scale


@pytest.mark.parametrize("body", [count_in_python, count_in_buffer, special_first_call])
def test_state_starts_where_the_models_stood_and_moves_on(forced, body):
    model, x = Parts(body), torch.randn(2, 4)
    model.register_buffer("total", torch.zeros(()))
    twin = copy.deepcopy(model)
    fast = forced(model, x)
    assert placed_layers(fast) == ["first"]
    assert_close([fast(x) for _ in range(3)], [twin(x) for _ in range(3)])
    assert model.total == 0


def test_a_setting_that_outer_code_changes_is_not_baked_in(forced):
    def body(self, x):
        self.inner.first.negative_slope = 0.5 if x.sum() > 0 else 0.1
        return self.inner(x)

    inner = Parts(lambda self, x: self.first(self.second(x)), first=nn.LeakyReLU(0.5))
    model, x = Parts(body, inner=inner), torch.rand(8, 4)
    fast = forced(model, x)
    assert_close([fast(x), fast(-x), fast(x)], [model(x), model(-x), model(x)])


def test_a_view_that_outer_code_writes_through_stays_a_view(forced):
    def body(self, x):
        y = self.first(x)
        if x.sum() > 0:
            self.second(y).zero_()
        return y

    model = Parts(body, second=nn.Flatten(0))
    assert not forced(model, torch.rand(2, 4))(torch.rand(2, 4)).any()


def test_the_users_hooks_go_on_firing(forced):
    class Recorder:
        def hook(self, module, inputs, output):
            self.seen = output

    model, recorder, x = Parts(lambda self, x: self.second(self.first(x))), Recorder(), torch.randn(2, 4)
    model.first.register_forward_hook(recorder.hook)
    fast = forced(model, torch.randn(2, 4))
    fast(x)
    assert_close(recorder.seen, nn.functional.linear(x, model.first.weight, model.first.bias))
    assert placed_layers(fast) == ["first", "second"]


def test_a_list_that_the_model_appends_to_is_the_callers(forced):
    def body(self, x, history):
        history.append(self.first(x))
        return history[-1] + len(history)

    model, x, example, history = Parts(body), torch.randn(2, 4), [], []
    output = forced(model, (x, example))(x, history)
    assert (len(example), len(history)) == (0, 1)
    assert_close(output, model(x, []))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_padding_in_torchs_transformer_encoder_matches_eager(forced):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 4, 8), torch.tensor([[False] * 4, [False, False, True, True]])
    fast = place(model, x, {"src_key_padding_mask": torch.zeros(2, 4, dtype=bool)}, backends="eager")
    assert any("exported graph returned wrong values" in note for note in fast.report.notes)
    with torch.no_grad():
        assert_close(fast(x, src_key_padding_mask=padding), model(x, src_key_padding_mask=padding))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_model_runs_as_it_is():
    model, x = torch.jit.trace(nn.Linear(4, 4), torch.ones(2, 4)), torch.randn(2, 4)
    fast = place(model, x, backends="eager")
    assert_close(fast(x), model(x))
    assert any("TorchScript" in note for note in fast.report.notes)
