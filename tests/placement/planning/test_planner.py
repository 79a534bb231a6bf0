"""Choosing between backends. Where a test needs one to be faster, it runs on a clock that backends advance."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from runcast.base.errors import RuncastError
from runcast.placement import placer
from runcast.placement.backends import discovery
from runcast.placement.capture.watching import ModelWatch
from runcast.placement.placing import place
from runcast.placement.planning.assignment import Cost, cheapest
from runcast.placement.runtime.pipeline import CompiledStage, merge


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(16, 4), nn.Tanh())


def image():
    return torch.randn(1, 3, 6, 6)


def backends_of(fast):
    return [layer.backend for layer in fast.report.layers]


def summary(fast, name):
    return next(backend for backend in fast.report.backends if backend.name == name)


@pytest.fixture
def priced(monkeypatch, plugin):
    """priced("a", conv2d=1, linear=50) is a backend whose operators take that long. On eager each takes 10."""
    now = [0.0]
    clock = SimpleNamespace(mark=lambda: now[0], seconds=lambda start, end: end - start + 1e-9)
    monkeypatch.setattr(placer, "wall_clock_for", lambda device: clock)

    class Ticking(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            now[0] += 10 * (func.__name__.split(".")[0] in ("convolution", "addmm"))
            return func(*args, **(kwargs or {}))

    def make(name, *, per_call=0, **prices):
        def charge(segment, outputs):
            now[0] += per_call + sum(prices[node.name] - 10 for node in segment.nodes if node.name in prices)
            return outputs

        return plugin(name, spoil=charge)

    race = placer.find_plan

    def find_plan(problem, runner):
        with Ticking():
            return race(problem, runner)

    def race_again(*args):
        with Ticking():
            return again(*args)

    def charge_checks(price):
        def has_changed(watch):
            now[0] += price
            return False

        monkeypatch.setattr(ModelWatch, "has_changed", has_changed)

    again = placer.race_again
    monkeypatch.setattr(placer, "find_plan", find_plan)
    monkeypatch.setattr(placer, "race_again", race_again)
    make.charge_checks, make.now = charge_checks, now
    return make


def test_a_mixed_plan_wins_where_each_backend_has_its_strength(priced):
    model, x = network(), image()
    fast = place(model, image(), backends=[priced("a", conv2d=1, linear=30), priced("b", conv2d=20, linear=2)])
    assert backends_of(fast) == ["a", "a", "b"]
    assert fast.report.race_seconds == pytest.approx({"mixed": 4, "eager": 30, "a": 32, "b": 42})
    assert fast.report.layers[2].alternatives_seconds == pytest.approx({"eager": 10, "a": 30})
    assert [layer.reason for layer in fast.report.layers] == ["fastest"] * 3
    assert_close(fast(x), model(x))


def test_the_race_overrules_segment_times(priced):
    # Each call costs 9, so `a` looks worse than eager on every segment, but merged it pays only once.
    fast = place(network(), image(), backends=[priced("a", per_call=9, conv2d=2, linear=2)])
    assert (fast.report.winner, fast.report.speedup) == ("a", pytest.approx(2))
    assert {layer.reason for layer in fast.report.layers} == {"won end to end"}


@pytest.mark.parametrize("price", [9.9, 50])
def test_without_a_clear_gain_the_model_runs_as_it_is(priced, price):
    backend = priced("a", conv2d=price, linear=price)
    fast = place(network(), image(), backends=[backend])
    backend.runs = 0
    fast(image())
    assert (fast.report.winner, fast.report.speedup, backend.runs) == ("eager", 1, 0)


def test_the_reported_speed_up_pays_for_the_check_for_changes_also_in_a_reloaded_plan(priced):
    backend = priced("a", conv2d=2, linear=2)
    assert place(network(), image(), backends=[backend]).report.speedup == pytest.approx(30 / 6)
    priced.charge_checks(9)
    for replan in (False, True):
        report = place(network(), image(), backends=[backend], replan=replan).report
        assert (report.reused, report.speedup) == (not replan, pytest.approx(30 / 15))


def test_a_plan_that_the_check_makes_slower_than_eager_is_not_used_and_eager_pays_no_check(priced):
    backend, model, x = priced("a", conv2d=2, linear=2), network().eval(), image()
    assert place(model, x, backends=[backend]).report.winner == "a"
    priced.charge_checks(40)
    fast = place(model, x, backends=[backend])
    before = priced.now[0]
    output = fast(x)
    assert (fast.report.winner, fast.report.speedup, priced.now[0]) == ("eager", 1, before)
    assert_close(output, model(x))
    assert not output.requires_grad


def test_a_pin_holds_even_if_it_is_slower_and_the_rest_is_still_planned(priced):
    fast = place(network(), image(), backends=[priced("a", conv2d=1, linear=1), priced("b", linear=90)], pin={"4": "b"})
    assert backends_of(fast) == ["a", "a", "b", "a"]
    assert "The pins make this plan slower than eager." in fast.report.notes


seconds = st.integers(0, 20).map(float)
costs = st.builds(Cost, seconds, seconds, seconds)


@given(
    st.lists(st.fixed_dictionaries({"eager": st.builds(Cost, seconds)}, optional={"a": costs, "b": costs}), max_size=5),
    seconds,
)
def test_the_assignment_is_as_cheap_as_any(options, switch):
    def total(names):
        chain = [
            ("eager", Cost(0)),
            *((name, each[name]) for name, each in zip(names, options, strict=True)),
            ("eager", Cost(0)),
        ]
        switches = [(a, b) for (left, a), (right, b) in itertools.pairwise(chain) if left != right]
        return sum(c.compute_seconds for _, c in chain) + sum(
            a.download_seconds + b.upload_seconds + switch for a, b in switches
        )

    assert total(cheapest(options, switch)) == min(map(total, itertools.product(*options)))


def test_neighbours_on_one_backend_merge():
    assert merge([0, 2, 5, 6, 9], ["a", "a", "b", "a"]) == (
        CompiledStage(0, 5, "a"),
        CompiledStage(5, 6, "b"),
        CompiledStage(6, 9, "a"),
    )


def crash(*_):
    raise OSError("device lost")


def remembering():
    seen = {}
    return lambda segment, outputs: seen.setdefault(segment.fingerprint, outputs)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"lacks": crash}, "raised OSError: device lost"),
        ({"compile": crash}, "raised OSError: device lost"),
        ({"spoil": crash}, "raised OSError: device lost"),
        ({"spoil": lambda _, outputs: [tensor * 1.001 for tensor in outputs]}, "wrong values (relative error 0.001"),
        ({"spoil": lambda _, outputs: [tensor * torch.nan for tensor in outputs]}, "wrong values"),
        ({"spoil": lambda _, outputs: [tensor.half() for tensor in outputs]}, "torch.float16"),
        ({"spoil": remembering()}, "wrong values"),
    ],
)
def test_a_faulty_backend_is_dropped_with_its_reason(plugin, fault, reason):
    backend, model, x = plugin("faulty"), network(), image()
    vars(backend).update(fault)
    fast = place(model, image(), backends=[backend], pin={"*": "faulty"})
    assert summary(fast, "faulty").status == "dropped"
    assert reason in summary(fast, "faulty").reason
    assert torch.equal(fast(x), model(x))


def test_a_backend_that_is_wrong_on_one_operator_loses_only_that(plugin):
    def spoil(segment, outputs):
        return [tensor + any(node.name == "relu" for node in segment.nodes) for tensor in outputs]

    fast = place(network(), image(), backends=[plugin("a", spoil=spoil)], pin={"*": "a"})
    assert [layer.operators for layer in fast.report.layers if layer.backend == "eager"] == [("relu",)]
    assert "dropped from some layers" in summary(fast, "a").reason


def test_a_looser_tolerance_admits_a_less_exact_backend(plugin):
    backend = plugin("a", spoil=lambda _, outputs: [tensor * 1.001 for tensor in outputs])
    fast = place(network(), image(), backends=[backend], pin={"*": "a"}, tolerance=0.01)
    assert fast.report.relative_error == pytest.approx(0.001, rel=0.01)


def test_a_backend_that_fails_later_gives_way_to_eager(forced, replay):
    model, x = network(), image()
    fast = forced(model, x)
    replay.spoil, replay.runs = crash, 0
    with pytest.warns(UserWarning, match="device lost"):
        assert_close([fast(x), fast(x)], [model(x)] * 2)
    assert replay.runs == 1
    assert "replay raised OSError: device lost" in fast.report.notes[0]


@pytest.mark.parametrize("name", ["2", "[12]"])
def test_bypass_by_layer_name(forced, name):
    assert [layer.reason for layer in forced(network(), image(), bypass=name).report.layers if "2" in layer.layers] == [
        "bypassed"
    ]


@pytest.mark.parametrize("name", ["linear", "aten.linear", "Linear"])
def test_bypass_by_operator_or_class(forced, name):
    layers = forced(network(), image(), bypass=[name]).report.layers
    assert [layer.operators for layer in layers if layer.backend == "eager"] == [("linear",)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backends": "openvinno"}, "Did you mean openvino"),
        ({"backends": []}, "empty"),
        ({"backends": [object()]}, "is not a backend"),
        ({"backends": "opencl", "opencl": False}, "cannot use opencl: it is turned off"),
        ({"backends": "eager", "pin": {"0": "onnx"}}, "not among the chosen"),
        ({"backends": "eager", "pin": ["0"]}, "pin maps"),
        ({"backends": "eager", "bypass": "conv2"}, "matches no layer.*Did you mean .*onv2d"),
    ],
)
def test_bad_controls_name_their_cause(options, message):
    with pytest.raises(RuncastError, match=message):
        place(network(), image(), **options)


def test_a_missing_package_is_reported_with_its_extra(monkeypatch):
    monkeypatch.setattr("runcast.base.extras.is_installed", lambda extra: False)
    fast = place(network(), image())
    assert 'pip install ".[opencl]"' in summary(fast, "opencl").reason
    assert {summary(fast, name).status for name in ("onnxruntime", "openvino", "opencl")} == {"absent"}


def test_plug_ins_come_from_entry_points(tmp_path, monkeypatch):
    (metadata := tmp_path / "mine-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[runcast.backends]\nmine = my_backend:Mine\nbroken = not_there:Mine\n")
    (tmp_path / "my_backend.py").write_text(
        "class Mine:\n name = 'mine'\n def describe(self): return 'v1'\n def lacks(self, nodes): return {}\n"
        " def compile(self, segment, threads): return segment.to_fx()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert "not_there" in discovery.open_backends("mine,broken", opencl=False).absent["broken"]
    assert set(backends_of(place(network(), image(), backends="mine", pin={"*": "mine"}))) == {"mine"}
