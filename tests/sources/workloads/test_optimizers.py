"""Each optimizer's state and each choice of adapters, against torch or a count by hand."""

import pytest
import torch
from torch import nn

import runcast

X = (torch.ones(4, 256),)


def model():
    return nn.Sequential(nn.Linear(256, 512), nn.Linear(512, 64))


def state_bytes(optimizer, **options):
    return runcast.predict(
        model(), args=X, mode="train", optimizer=optimizer, on="l4", **options
    ).memory.optimizer_bytes


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("adafactor", torch.optim.Adafactor),
        ("sgd-momentum", lambda weights: torch.optim.SGD(weights, momentum=0.9)),
        ("adamw-fused", lambda weights: torch.optim.AdamW(weights, fused=True)),
    ],
)
def test_state_is_what_torch_keeps(name, make):
    real = model()
    optimizer = make(real.parameters())
    real(*X).sum().backward()
    optimizer.step()
    kept = sum(each.nbytes for state in optimizer.state.values() for key, each in state.items() if key != "step")
    assert state_bytes(name) == kept


def test_eight_bit_state_is_a_byte_and_its_scale_except_for_small_tensors():
    assert state_bytes("adamw-8bit") == 2 * ((256 * 512 + 512 * 64) * 260 // 256 + 4 * (512 + 64))


def test_a_fused_update_needs_less_memory_and_time():
    plain, fused = (
        runcast.predict("gpt2", mode="train", optimizer=name, on="l4", seq=8) for name in ("adamw", "adamw_fused")
    )
    assert plain.peak_memory_bytes - fused.peak_memory_bytes > 0.3 * plain.memory.weights_bytes
    assert fused.seconds < plain.seconds


def test_only_the_chosen_layers_get_adapters():
    profile = runcast.profile("gpt2", mode="train", seq=8, lora_rank=4, lora_targets="c_attn, mlp.c_proj")
    assert profile.trainable_params == 12 * 4 * ((768 + 2304) + (3072 + 768))


def test_an_unknown_target_is_refused_with_the_layers_that_exist():
    with pytest.raises(runcast.RuncastError, match=r"named q_proj.*c_attn"):
        runcast.profile("gpt2", mode="train", seq=8, lora_rank=4, lora_targets=["q_proj"])
