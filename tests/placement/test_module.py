"""The placed module answers as the model does, whatever goes in and comes out."""

import copy
import inspect
import threading
import warnings
from collections import UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from runcast.base.errors import RuncastError
from runcast.placement.placing import place

Pair = namedtuple("Pair", "low high")


@dataclass
class Box:
    value: torch.Tensor
    label: str


class Net(nn.Module):
    """A linear layer, with the rest of `forward` given by the test."""

    def __init__(self, body):
        super().__init__()
        self.linear, self.body = nn.Linear(4, 4), body

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, mask=None, *, scale=1.0):
        y = self.linear(x) * scale
        return y if mask is None else y * mask


def small_cnn():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout())


def test_arguments_may_come_by_position_or_by_name(forced, replay):
    model, x, mask = Scaled(), torch.randn(2, 4), torch.rand(2, 4)
    fast = forced(model, (x,), {"mask": mask, "scale": 2.0})
    x, replay.runs = torch.randn(2, 4), 0
    assert_close(fast(x, mask, scale=2.0), model(x, mask, scale=2.0))
    assert_close(fast(scale=2.0, mask=mask, x=x), model(x, mask, scale=2.0))
    assert replay.runs == 2
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)


@pytest.mark.parametrize("kind", [dict, UserDict])
def test_a_mapping_of_the_models_arguments_is_taken_as_keywords(forced, replay, kind):
    model, inputs = Scaled(), kind(x=torch.randn(2, 4), mask=torch.rand(2, 4))
    larger = kind(x=torch.randn(3, 4))
    fast, replay.runs = forced(model, inputs).add_example(larger), 0
    assert_close([fast(**inputs), fast(**larger)], [model(**inputs), model(**larger)])
    assert replay.runs == 2


def test_a_mapping_with_other_names_is_one_input_and_an_error_says_so(forced):
    model, batch = Net(lambda self, batch: self.linear(batch["x"])), {"x": torch.randn(2, 4)}
    assert_close(forced(model, batch)(batch), model(batch))
    with pytest.raises(RuncastError, match=r"given a dict by position. For keywords: place\(model, \(\), inputs\)"):
        forced(Scaled(), {"features": torch.randn(2, 4)})


def test_other_shapes_types_and_settings_run_on_eager_with_one_warning(forced, replay):
    model, x = Scaled(), torch.randn(2, 4)
    fast = forced(model, (x,), {"scale": 1.0})
    replay.runs = 0
    with pytest.warns(UserWarning, match="add_example") as caught:
        answers = [fast(torch.ones(3, 4), scale=1.0), fast(x, scale=3.0), fast(x, x, scale=1.0)]
    assert_close(answers, [model(torch.ones(3, 4)), model(x, scale=3.0), model(x, x)])
    assert (len(caught), replay.runs) == (1, 0)
    with pytest.raises(RuntimeError, match="dtype"):
        fast(x.double(), scale=1.0)


def test_an_added_example_is_placed_beside_the_first(forced, replay):
    model, inputs = Scaled(), [torch.randn(2, 4), torch.randn(5, 4)]
    fast = forced(model, inputs[0]).add_example(inputs[1])
    replay.runs = 0
    assert_close([fast(x) for x in inputs], [model(x) for x in inputs])
    assert replay.runs == 2


def test_nested_inputs_and_outputs_keep_their_classes(forced, replay):
    def body(self, batch, box):
        y = self.linear(batch["parts"][0] + batch["parts"][1] + box.value)
        return {
            "pair": Pair(y.amin(), y.amax()),
            "box": Box(y, box.label),
            "same": y,
            "top": y.max(1),
            "rest": [None, 3],
        }

    def inputs():
        return {"parts": [torch.randn(2, 4), torch.randn(2, 4)]}, Box(torch.randn(4), "a")

    model, args = Net(body), inputs()
    fast = forced(model, inputs())
    replay.runs = 0
    actual, expected = fast(*args), model(*args)
    assert replay.runs == 1
    assert [type(part) for part in actual.values()] == [type(part) for part in expected.values()]
    assert_close(
        [actual["pair"], actual["top"], actual["box"].value], [expected["pair"], expected["top"], expected["same"]]
    )
    assert (actual["box"].label, actual["rest"]) == ("a", [None, 3])
    assert actual["same"] is actual["box"].value


def test_a_tensor_given_twice_in_the_example_is_still_two_inputs(forced):
    model, x, y = Net(lambda self, a, b: self.linear(a) - b), torch.randn(2, 4), torch.randn(2, 4)
    assert_close(forced(model, (x, x))(x, y), model(x, y))


def test_writes_to_an_input_reach_the_caller_but_not_the_example(forced, replay):
    model, example = Net(lambda self, x: (self.linear(x.relu_()), x)), torch.randn(2, 4)
    before = example.clone()
    fast = forced(model, example)
    assert torch.equal(example, before)
    x, replay.runs = before.clone(), 0
    output, returned = fast(x)
    assert replay.runs == 1
    assert returned is x
    assert_close((output, x), (model.linear(before.relu()), before.relu()))


def test_writes_through_views_are_kept(forced):
    def body(self, x):
        y = self.linear(x)
        y[:, :2].mul_(3)
        y.view(-1)[0] = 7
        return y

    model, x = Net(body), torch.randn(2, 4)
    assert_close(forced(model, torch.randn(2, 4))(x), model(x))


def test_outputs_have_eagers_strides_and_constants_are_fresh(forced):
    model, x = Net(lambda self, x: (self.linear(x).t(), torch.arange(3))), torch.randn(2, 4)
    fast = forced(model, x)
    fast(x)[1].zero_()
    assert fast(x)[0].stride() == model(x)[0].stride()
    assert fast(x)[1].tolist() == [0, 1, 2]


def test_random_operators_draw_as_eager_does(forced):
    model, x = Net(lambda self, x: self.linear(x) + torch.randn(2, 4)), torch.randn(2, 4)
    state = torch.get_rng_state()
    fast = forced(model, x)
    assert torch.equal(torch.get_rng_state(), state)
    draws = [fast(x), fast(x)]
    torch.set_rng_state(state)
    assert_close(draws, [model(x), model(x)])


def test_the_users_model_is_left_untouched(forced):
    model, x = small_cnn(), torch.randn(2, 3, 8, 8)
    before = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="training mode"):
        fast = forced(model, x)
    assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [sorted(vars(part)) for part in model.modules()] == [sorted(vars(part)) for part in before.modules()]
    assert all(part.training for part in model.modules())
    assert all(weight.requires_grad for weight in model.parameters())
    assert_close(fast(x), before.eval()(x))


def test_gradients_and_autocast_behave_as_on_the_model(forced):
    model, x = Scaled(), torch.randn(2, 4, requires_grad=True)
    with torch.inference_mode():
        fast = forced(model, torch.randn(2, 4))
    assert_close(torch.autograd.grad(fast(x).sum(), x), torch.autograd.grad(model(x).sum(), x))
    with torch.autocast("cpu", torch.bfloat16):
        assert fast(x.detach()).dtype == torch.bfloat16


def test_a_model_with_a_lock_and_weight_norm_is_captured_whole(forced, replay):
    model, x = Scaled(), torch.randn(2, 4)
    model.lock = threading.Lock()
    with warnings.catch_warnings(action="ignore"):
        nn.utils.weight_norm(model.linear)
    fast = forced(model, x)
    assert_close(fast(x), model(x))
    assert not any("Python" in note for note in fast.report.notes)


def test_hugging_face_outputs_and_caches_come_back_whole(forced, replay):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20, n_positions=16)).eval()
    fast = forced(model, (), {"input_ids": torch.randint(20, (2, 5)), "attention_mask": torch.ones(2, 5, dtype=int)})
    inputs = {"input_ids": torch.randint(20, (2, 5)), "attention_mask": torch.tensor([[1] * 5, [1, 1, 1, 0, 0]])}
    replay.runs = 0
    actual, expected = fast(**inputs), model(**inputs)
    assert (type(actual), list(actual), replay.runs) == (type(expected), list(expected), 1)
    assert_close(actual.logits, expected.logits)
    assert actual[0] is actual.logits
    step = torch.randint(20, (2, 1))
    with pytest.warns(UserWarning, match="run on eager"):
        following = fast(step, past_key_values=actual.past_key_values)
    assert_close(following.logits, model(step, past_key_values=expected.past_key_values).logits)
    assert fast.config.n_embd == 8


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda fast: fast.train(), "inference only"),
        (lambda fast: fast.double(), "cannot change type"),
        (lambda fast: setattr(fast, "bias", None), "Set bias on the model"),
        (copy.deepcopy, "cannot be copied"),
        (lambda fast: place(fast, torch.ones(1)), "already placed"),
    ],
)
def test_what_would_outdate_the_plan_is_refused(action, message):
    fast = place(nn.Linear(1, 1), torch.ones(1), backends="eager").eval().to("cpu")
    with pytest.raises(RuncastError, match=message):
        action(fast)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Linear(3, 3), {}, "fails on its example inputs: RuntimeError"),
        (nn.Linear(4, 4, device="meta"), {}, "weight has no values"),
        (nn.Linear(4, 4), {"mode": "train"}, "inference only"),
        (nn.Linear(4, 4), {"dtype": "bf16"}, "Convert the module first"),
        (nn.Linear(4, 4), {"tolerance": -1}, "tolerance"),
    ],
)
def test_bad_input_names_its_cause(model, options, message):
    with pytest.raises(RuncastError, match=message):
        place(model, torch.ones(2, 4), backends="eager", **options)
