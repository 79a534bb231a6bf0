"""The placed module follows its model, and keeps what the model's code does besides computing."""

import gc
import logging
import sys
import time
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from runcast.placement.capture import watching
from runcast.placement.module import SETTLING_CALLS

X = torch.linspace(-1, 1, 24).view(3, 8)
SEEN, SETTINGS, CALLS = [], {"scale": 1}, 0


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.LeakyReLU(0.1), nn.Linear(8, 8)).eval()


def train_once(model, fast):
    model.train()(X).square().sum().backward()
    torch.optim.SGD(model.eval().parameters(), 0.01).step()


CHANGES = {
    "load": lambda model, fast: model.load_state_dict(network().state_dict()),
    "assign": lambda model, fast: model.load_state_dict(network().state_dict(), assign=True),
    "load placed": lambda model, fast: fast.load_state_dict(network().state_dict()),
    "load layer": lambda model, fast: getattr(fast, "0").load_state_dict(nn.Linear(8, 8).state_dict()),
    "load parent": lambda model, fast: nn.Sequential(fast).load_state_dict(nn.Sequential(network()).state_dict()),
    "step": train_once,
    "last element": lambda model, fast: model[3].weight.data[-1, -1].add_(5),
    "numpy": lambda model, fast: model[3].bias.detach().numpy().fill(3),
    "new data": lambda model, fast: setattr(model[0].weight, "data", model[0].weight.data.t()),
    "new layer": lambda model, fast: model.__setitem__(3, nn.Linear(8, 8)),
    "setting": lambda model, fast: setattr(model[2], "negative_slope", 0.5),
    "hook": lambda model, fast: model[3].register_forward_hook(lambda *call: call[2] + 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_model_reaches_the_next_call_and_outlasts_refresh(forced, change):
    model = network()
    fast, old = forced(model, X), model(X)
    CHANGES[change](model, fast)
    assert not torch.allclose(model(X), old)
    assert_close(fast(X), model(X))
    assert_close(fast.refresh()(X), model(X))


def test_a_changed_model_is_placed_again_once_it_has_settled_and_an_unchanged_one_never(forced, replay):
    model = network()
    first, second = forced(model, X), forced(model, X)
    replay.runs = replay.compilations = 0
    model(X), model.load_state_dict(model.state_dict()), first(X)
    assert (replay.runs, replay.compilations) == (1, 0)
    model[0].weight.data.mul_(2)
    assert_close([first(X) for _ in range(SETTLING_CALLS + 1)], [model(X)] * (SETTLING_CALLS + 1))
    replay.runs = 0
    assert_close([first(X), second(X)], [model(X)] * 2)
    assert replay.runs == 1


@pytest.mark.parametrize("shared", [False, True])
@torch.no_grad()
def test_the_compile_backend_sees_a_write_anywhere_in_a_weight(replay, shared):
    from runcast.placement.compile_backend import compile_graph

    torch.compiler.reset()
    model = network()
    weight = model[3].weight.detach().numpy() if shared else model[3].weight.data
    fast = torch.compile(model, backend=compile_graph, options={"backends": [replay], "pin": {"*": "replay"}})
    fast(X)
    weight[-1, -1] += 5
    assert_close(fast(X), model(X))


def bert():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return BertModel(BertConfig(vocab_size=20, **sizes)).eval()


IDS = torch.arange(8).view(2, 4)


@pytest.mark.parametrize("through", ["model", "placed"])
def test_a_changed_config_reaches_the_next_call(forced, through):
    model = bert()
    fast = forced(model, IDS)
    assert fast(IDS).hidden_states is None
    {"model": model, "placed": fast}[through].config.output_hidden_states = True
    assert len(fast(IDS).hidden_states) == 2
    assert_close(fast.refresh()(IDS).hidden_states, model(IDS).hidden_states)


@dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class Holds(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.slotted, self.array = nn.Linear(8, 8), Slotted(), np.ones(1, np.float32)
        self.options = SimpleNamespace(inner={"scales": [1.0]}, tensors=[torch.ones(1)], extras={})

    def forward(self, x):
        scale = sum(self.options.inner["scales"]) * self.slotted.scale * self.options.extras.get("scale", 1)
        return self.linear(x) * scale * self.options.tensors[0] * float(self.array[0])


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.options.inner["scales"].append(2.0),
        lambda model: model.options.inner.update(scales=[3.0]),
        lambda model: model.options.extras.update(scale=3),
        lambda model: model.options.tensors[0].mul_(3),
        lambda model: setattr(model.slotted, "scale", 3.0),
        lambda model: model.array.fill(3),
    ],
)
def test_a_change_inside_an_object_that_the_model_holds_reaches_the_next_call(forced, replay, change):
    model = Holds().eval()
    fast, replay.runs = forced(model, X), 0
    old = fast(X)
    assert replay.runs == 1
    change(model)
    assert_close(fast(X), 3 * old)


def from_pretrained(folder):
    from transformers import BertModel

    bert().save_pretrained(folder)
    return BertModel.from_pretrained(folder).eval()


def from_mapped_checkpoint(folder):
    model = bert()
    torch.save(model.state_dict(), folder / "weights.pt")
    model.load_state_dict(torch.load(folder / "weights.pt", mmap=True), assign=True)
    return model


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
@pytest.mark.parametrize("load", [from_pretrained, from_mapped_checkpoint])
def test_mapped_weights_are_followed_without_being_compared_at_each_call(forced, replay, monkeypatch, tmp_path, load):
    model = load(tmp_path)
    weights, expected = list(model.parameters()), model(IDS)[0]
    fast, compared = forced(model, IDS), []
    with monkeypatch.context() as patch:
        patch.setattr(watching, "_same_bytes", lambda *pair: not compared.append(pair))
        replay.runs = 0
        assert_close(fast(IDS)[0], expected)
    assert (len(compared), replay.runs) == (0, 1)
    assert list(map(id, model.parameters())) == list(map(id, weights))
    model.encoder.layer[0].output.dense.weight.data[-1, -1] += 5
    assert not torch.allclose(model(IDS)[0], expected)
    assert_close(fast(IDS)[0], model(IDS)[0])


class Effectful(nn.Module):
    count = 0

    def __init__(self, effect):
        super().__init__()
        self.layers, self.effect = network(), effect

    def forward(self, x):
        self.effect()
        return self.layers(x) * SETTINGS["scale"]


class Reporter:
    def __init__(self):
        self.seen = []

    def report(self):
        self.seen.append(1)


def test_a_callback_reaches_the_users_own_object(forced):
    reporter, queue = Reporter(), [0] * 1000
    calls = [forced(Effectful(callback).eval(), X) for callback in (reporter.report, queue.pop)]
    before = len(reporter.seen), len(queue)
    [fast(X) for fast in calls]
    assert (len(reporter.seen), len(queue)) == (before[0] + 1, before[1] - 1)


def count_globally():
    global CALLS
    CALLS += 1


def count_in_class():
    Effectful.count += 1


@pytest.mark.parametrize(
    "effect",
    [count_globally, count_in_class, lambda: SEEN.append(1), lambda: print(end="."), lambda: logging.error("call")],
)
def test_side_effects_happen_once_a_call_and_the_layers_are_still_placed(forced, replay, capsys, caplog, effect):
    fast = forced(Effectful(effect), X)
    capsys.readouterr(), caplog.clear()
    before, replay.runs = CALLS + Effectful.count + len(SEEN), 0
    fast(X), fast(X)
    assert CALLS + Effectful.count + len(SEEN) - before + len(capsys.readouterr().out) + len(caplog.records) == 2
    assert replay.runs == 2


def test_a_global_that_the_model_reads_is_followed(forced, monkeypatch):
    model = Effectful(lambda: None).eval()
    fast = forced(model, X)
    assert not any("Python" in note for note in fast.report.notes)
    monkeypatch.setitem(SETTINGS, "scale", 3)
    assert_close(fast(X), 3 * model.layers(X))


class Litter:
    """Garbage that only the collector frees, and that reads the clock as it goes."""

    def __init__(self):
        self.itself = self

    def __del__(self):
        time.monotonic()


def test_what_the_garbage_collector_runs_during_a_call_is_no_effect_of_the_model(forced):
    model = Effectful(lambda: [Litter() for _ in range(2 * gc.get_threshold()[0])]).eval()
    assert not any("Python" in note for note in forced(model, X).report.notes)
