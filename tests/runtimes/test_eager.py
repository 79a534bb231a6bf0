import pytest
import torch
from torch import nn

import runcast
from runcast.runtimes.kernels import Attention, Convolution, Matmul, MemoryBoundKernel, Recurrent


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.mark.parametrize(("dtype", "runs_in"), [("fp32", "fp32"), ("tf32", "tf32"), ("amp-bf16", "bf16")])
def test_linear_layer_is_one_product_in_the_compute_type(launches, dtype, runs_in):
    profile = runcast.profile(nn.Linear(64, 96), (torch.ones(4, 8, 64),), dtype=dtype)
    assert launches(profile, Matmul) == {Matmul(1, 32, 96, 64, runs_in, bias=True, layout="nt"): 1}


def test_autocast_pays_for_casting_input_weight_and_bias(launches):
    profile = runcast.profile(nn.Linear(64, 96), (torch.ones(32, 64),), dtype="amp-fp16")
    assert sorted(kernel.written_bytes for kernel in launches(profile, MemoryBoundKernel)) == [
        2 * 96,
        2 * 32 * 64,
        2 * 96 * 64,
    ]


def test_convolution_uses_tf32_and_a_separate_bias_on_a_gpu_only(launches):
    profile = runcast.profile(nn.Conv2d(8, 16, 3), (torch.ones(2, 8, 10, 10),))
    assert [kernel.dtype for kernel in launches(profile, Convolution)] == ["tf32"]
    assert [kernel.written_bytes for kernel in launches(profile, MemoryBoundKernel)] == [4 * 2 * 16 * 8 * 8]
    assert [kernel.dtype for kernel in launches(profile, Convolution, cpu=True)] == ["fp32"]
    assert not launches(profile, MemoryBoundKernel, cpu=True)


def test_channels_last_reaches_every_pass_of_a_convolution(launches):
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.Conv2d(16, 16, 3))
    profile = runcast.profile(model, (torch.ones(2, 8, 10, 10),), mode="train", channels_last=True)
    kernels = launches(profile, Convolution)
    assert all(kernel.channels_last for kernel in kernels)
    assert sorted(kernel.which for kernel in kernels) == [*["forward"] * 2, "input_gradient", *["weight_gradient"] * 2]


@pytest.mark.parametrize(
    ("function", "kind"),
    [(lambda x: x + x, "elementwise"), (lambda x: x + x[0], "strided"), (lambda x: x.T.contiguous(), "transpose")],
)
def test_layouts_choose_the_kind_of_elementwise_kernel(launches, function, kind):
    profile = runcast.profile(Function(function), (torch.ones(64, 32),))
    assert [kernel.kind for kernel in launches(profile, MemoryBoundKernel)] == [kind]


def test_layer_norm_copies_a_permuted_input_first(launches):
    profile = runcast.profile(nn.LayerNorm(32), (torch.ones(32, 64).T,))
    assert [kernel.kind for kernel in launches(profile, MemoryBoundKernel)] == ["transpose", "layer_norm"]


def test_causal_attention_is_cheaper_unless_it_is_given_as_a_mask():
    def seconds(**arguments):
        model = Function(lambda q: nn.functional.scaled_dot_product_attention(q, q, q, **arguments))
        query = torch.ones(8, 16, 4096, 64, dtype=torch.float16, device="meta")
        return runcast.predict(runcast.profile(model, (query,)), on="a100-sxm-80gb").seconds

    dense = seconds()
    assert 0.45 * dense < seconds(is_causal=True) < 0.7 * dense
    assert seconds(attn_mask=torch.ones(4096, 4096, dtype=torch.bool).tril()) >= dense


def test_cpu_runs_attention_with_dropout_unfused(launches):
    model = Function(lambda q: nn.functional.scaled_dot_product_attention(q, q, q, dropout_p=0.1))
    profile = runcast.profile(model, (torch.ones(2, 4, 32, 16),))
    assert len(launches(profile, Attention)) == 1
    assert not launches(profile, Attention, cpu=True)
    assert sum(kernel.macs * count for kernel, count in launches(profile, Matmul, cpu=True).items()) == profile.macs


def test_lstm_is_one_kernel_for_each_layer_and_direction(launches):
    profile = runcast.profile(nn.LSTM(8, 16, 2, bidirectional=True), (torch.ones(5, 3, 8),))
    assert launches(profile, Recurrent) == {Recurrent(3, 5, 8, 16, 4, "tf32"): 2, Recurrent(3, 5, 32, 16, 4, "tf32"): 2}


def test_model_that_launches_nothing_still_gets_an_answer():
    prediction = runcast.predict(runcast.profile(nn.Identity(), (torch.ones(4),)), on="t4")
    assert (prediction.bound, prediction.peak_memory_bytes) == ("host", 16)
