from dataclasses import replace

import pytest
import torch
from torch import nn

import runcast
from runcast.trace.blocks import across_blocks, block_of, blocks_of, equal_blocks
from runcast.trace.summary import trace_of
from runcast.trace.trace import Window


class Stack(nn.Module):
    def __init__(self, inner_widths):
        super().__init__()
        self.stem, self.head = nn.Linear(8, 8), nn.Linear(8, 8)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, each), nn.Linear(each, 8)) for each in inner_widths)
        self.unused = nn.ModuleList([nn.Linear(8, 8)])

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def traced(model, **options):
    return trace_of(runcast.profile(model, (torch.ones(4, 8),), **options))


def numbers(trace):
    return [[int(path.rpartition(".")[2]) for path in group.paths] for group in equal_blocks(trace)]


@pytest.mark.parametrize(
    ("path", "block", "across"),
    [
        ("model.layers.12.experts.3.up", "model.layers.12", "model.layers.*.experts.*.up"),
        ("3.weight", "3", "*.weight"),
        ("layer1.conv2", "", "layer1.conv2"),
    ],
)
def test_a_block_is_the_outermost_numbered_module(path, block, across):
    assert (block_of(path), across_blocks(path)) == (block, across)


@pytest.mark.parametrize("mode", ["forward", "train"])
def test_blocks_that_alternate_form_a_group_each_also_after_saving(mode, tmp_path):
    trace = traced(Stack([16, 32] * 5 + [16]), mode=mode)
    assert blocks_of(trace) == tuple(f"layers.{number}" for number in range(11))
    assert numbers(trace) == [[0, 2, 4, 6, 8, 10], [1, 3, 5, 7, 9]]
    runcast.Profile(trace).save(tmp_path / "run.json")
    assert [group.count for group in equal_blocks(trace_of(runcast.load(tmp_path / "run.json")))] == [6, 5]


def test_a_frozen_block_or_one_with_a_window_is_not_equal_to_the_rest():
    model = Stack([16] * 4)
    model.layers[1].requires_grad_(False)
    trace = replace(traced(model, mode="train"), windows={"layers.2.0": Window(4)})
    assert numbers(trace) == [[0, 3], [1], [2]]
