import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import runcast
from runcast.trace.summary import rows_of, trace_of

WIDTH = 8


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class OverTokens(nn.Sequential):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


LAYERS = [
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
    lambda: nn.LayerNorm(WIDTH),
    nn.GELU,
    nn.Dropout,
    lambda: OverTokens(nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=2), nn.BatchNorm1d(WIDTH)),
    lambda: Recurrent(WIDTH, WIDTH, batch_first=True),
    lambda: nn.TransformerEncoderLayer(WIDTH, 2, 12, batch_first=True),
]
networks = st.recursive(
    st.sampled_from(LAYERS).map(lambda make: make()),
    lambda parts: st.lists(parts, min_size=1, max_size=3).map(lambda layers: Residual(*layers)),
    max_leaves=5,
).map(lambda body: nn.Sequential(nn.Linear(WIDTH, WIDTH), body))
modes = st.sampled_from(["forward", "train"])


@settings(max_examples=25)
@given(networks, modes, st.integers(1, 3), st.integers(2, 6))
def test_real_and_weight_free_traces_agree_and_their_parts_sum_to_the_totals(network, mode, batch, seq):
    inputs = (torch.randn(batch, seq, WIDTH),)
    real, weightless = (runcast.profile(network, inputs, mode=mode, weight_free=free) for free in (False, True))
    for figure in ("macs", "flops", "params"):
        assert {path: getattr(each, figure) for path, each in real.modules.items()} == {
            path: getattr(each, figure) for path, each in weightless.modules.items()
        }
    assert real.params == sum(parameter.numel() for parameter in network.parameters())
    rows = rows_of(trace_of(real))
    for figure in ("macs", "flops", "bytes_moved"):
        for table in (real.operators, real.phases):
            assert sum(getattr(each, figure) for each in table.values()) == getattr(real, figure)
        for path, module in network.named_modules():
            children = sum(getattr(real.modules[f"{path}.{name}".lstrip(".")], figure) for name in module._modules)
            own = sum(getattr(each, figure) for key, each in rows.items() if key[0] == path)
            assert children + own == getattr(real.modules[path], figure)
        assert getattr(real.modules[""], figure) == getattr(real, figure)


@settings(max_examples=25)
@given(networks, modes, st.integers(1, 3), st.sampled_from([4, WIDTH]))
def test_a_rescaled_trace_matches_one_made_at_that_batch(network, mode, batch, seq):
    small, large = (runcast.profile(network, (torch.randn(size, seq, WIDTH),), mode=mode) for size in (batch, 12))
    assert runcast.profile(small, batch=12).macs == large.macs


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("resnet-18", {"mode": "train", "dtype": "amp-fp16", "channels_last": True, "image_size": 64}),
        ("distilgpt2", {"mode": "train", "seq": 16, "checkpointing": True, "lora_rank": 4}),
        ("whisper-tiny", {"mode": "generate", "new_tokens": 3}),
    ],
)
def test_presets_rescale_in_work_and_in_memory(name, options):
    rescaled = runcast.profile(runcast.profile(name, batch=2, **options), batch=6)
    traced = runcast.profile(name, batch=6, **options)
    assert rescaled.macs == traced.macs
    assert rescaled.bytes_moved == pytest.approx(traced.bytes_moved, rel=0.01)
    assert rescaled.peak_memory_bytes == pytest.approx(traced.peak_memory_bytes, rel=0.01)
