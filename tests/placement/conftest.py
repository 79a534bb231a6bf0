from functools import partial

import pytest
import torch

from runcast.base import extras
from runcast.base.timing.sampling import Budget
from runcast.placement.backends.discovery import open_backends
from runcast.placement.placing import place
from runcast.placement.planning import planner, trials
from runcast.placement.ranges import racing


class Replay:
    """A plug-in that runs segments with torch, and counts. `spoil` stands between it and its results."""

    def __init__(self, name="replay", without=(), spoil=lambda segment, outputs: outputs):
        self.name, self.without, self.spoil = name, without, spoil
        self.runs = self.compilations = 0

    def describe(self):
        return "a test backend"

    def lacks(self, nodes):
        return {node: "not written" for node in nodes if node.name in self.without}

    def compile(self, segment, threads):
        self.compilations += 1
        module = segment.to_fx()

        def run(*inputs):
            self.runs += 1
            # Like a real runtime, it keeps neither strides nor aliases.
            outputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in module(*inputs)]
            return self.spoil(segment, outputs)

        return run


@pytest.fixture
def plugin():
    return Replay


@pytest.fixture
def replay():
    return Replay()


@pytest.fixture
def forced(replay):
    """Places all that can be captured on `replay`, so that a test never passes just because eager won."""
    return partial(place, backends=[replay], pin={"*": "replay"})


@pytest.fixture(autouse=True)
def short_races(monkeypatch):
    budget = Budget(seconds=0, min_samples=1, max_samples=1, warmup_seconds=0, min_sample_seconds=0)
    for module, name in (
        (planner, "_HEATS"),
        (planner, "_FINAL"),
        (trials, "_BUDGET"),
        (racing, "_HEATS"),
        (racing, "_FINAL"),
    ):
        monkeypatch.setattr(module, name, budget)
    monkeypatch.delenv("RUNCAST_NO_OPENCL", raising=False)
    torch.manual_seed(0)


@pytest.fixture
def need_backend(need):
    def check(name):
        extra = {"onnxruntime": "onnx"}.get(name, name)
        need(extra not in extras.MODULES or extras.is_installed(extra), f"the {extra} extra")
        roster = open_backends(["eager", name], opencl=True)
        need(name in roster.present, f"{name}: {roster.absent.get(name)}")
        return roster.present[name]

    return check
