"""Reduced precision runs only on request, and only within the tolerance."""

import logging

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from runcast.placement.backends import openvino
from runcast.placement.placing import place
from runcast.placement.ranges import winners


def network():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 16)).eval()


def contenders(fast):
    return {each.name: each for each in fast.report.ranges[0].contenders}


@pytest.fixture
def favour(monkeypatch):
    def rig(word):
        monkeypatch.setattr(winners, "fastest", lambda _, names: max(names, key=lambda n: word in n, default=None))
        monkeypatch.setattr(winners, "beats_eager", lambda *_: True)

    return rig


@pytest.mark.parametrize(
    ("backend", "form", "scale"), [("onnxruntime", "static", 10), ("openvino", "dynamic", torch.inf)]
)
def test_int8_costs_about_the_reported_error_and_leaves_larger_inputs_to_eager(
    backend, form, scale, whole_on, served, favour
):
    favour(form)
    model, x, handlers = network(), torch.randn(3, 3, 6, 6), list(logging.root.handlers)
    fast = whole_on(backend, model, torch.randn(8, 3, 6, 6), batches=(1, 8), precision="int8", tolerance=0.2)
    errors = {name.removeprefix(backend): each.relative_error for name, each in contenders(fast).items()}
    assert errors[""] < 1e-5 < min(errors[" int8 dynamic"], errors[" int8 static"])
    assert fast.report.relative_error == errors[f" int8 {form}"]
    assert 1e-4 < (fast(x) - model(x)).abs().max() / model(x).abs().max() < 3 * fast.report.relative_error
    assert_close(fast(scale * x.abs()), model(scale * x.abs()), equal_nan=True)
    assert served == [f"{backend} int8 {form}"]
    assert logging.root.handlers == handlers


@pytest.mark.parametrize(("tolerance", "status"), [(1e-4, "dropped"), (0.1, "used")])
def test_bf16_runs_only_within_the_tolerance(tolerance, status, favour):
    favour("bf16")
    model, x = network(), torch.randn(2, 3, 6, 6)
    fast = place(model, x, backends="eager", precision="BF16", tolerance=tolerance)
    entry = contenders(fast)["autocast bf16"]
    assert entry.status == status
    assert 1e-4 < entry.relative_error < 0.1
    assert torch.equal(fast(x), model(x)) == (status == "dropped")
    assert fast(x).dtype == torch.float32
    assert any("Nothing runs in bf16" in note for note in fast.report.notes) == (status == "dropped")


def test_openvinos_bf16_is_really_bf16_or_is_dropped(whole_on, favour):
    favour("bf16")
    fast = whole_on("openvino", network(), torch.randn(2, 3, 6, 6), precision="bf16", tolerance=0.1)
    entry = contenders(fast)["openvino bf16"]
    assert entry.relative_error > 1e-4 if openvino.has_bf16() else "no bf16 units" in entry.reason


def test_an_error_just_under_the_tolerance_leaves_no_room_for_other_inputs():
    model, x = network(), torch.randn(2, 3, 6, 6)

    def entry(tolerance):
        return contenders(place(model, x, backends="eager", precision="bf16", tolerance=tolerance))["autocast bf16"]

    assert "too near the tolerance" in entry(1.2 * entry(1).relative_error).reason


def test_a_loose_tolerance_alone_lowers_no_precision():
    fast = place(network(), torch.randn(2, 3, 6, 6), backends="channels-last", batches=(1, 2), tolerance=1)
    assert list(contenders(fast)) == ["channels-last"]
