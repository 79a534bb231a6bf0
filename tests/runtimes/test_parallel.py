import pytest
import torch
from torch import nn

import runcast
from runcast import RuncastError
from runcast.runtimes.kernels import Attention, Collective, Matmul

LAYERS, HIDDEN = 3, 2048
TRAIN = {"mode": "train", "batch": 2, "seq": 256}
GPU = "a100-sxm-80gb"


def macs(kernels):
    return sum(kernel.macs * count for kernel, count in kernels.items())


def sent(kernels, kind):
    return sum(kernel.size_bytes * count for kernel, count in kernels.items() if kernel.kind == kind)


@pytest.mark.parametrize("engine", ["eager", "compiled", "serving"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_tp_reduces_twice_a_layer_and_once_for_the_embedding(llama, launches, engine, attention):
    profile = llama(batch=2, seq=256, attention=attention)
    expected = Collective("all_reduce", 2 * 256 * HIDDEN * 2, 4, serving=engine == "serving")
    assert launches(profile, Collective, tp=4, engine=engine) == {expected: 2 * LAYERS + 1}
    whole = macs(launches(profile, Matmul, engine=engine))
    assert macs(launches(profile, Matmul, tp=4, engine=engine)) == pytest.approx(whole / 4, 1e-3)


def test_tp_training_reduces_as_often_in_the_backward_pass(llama, launches):
    assert launches(llama(**TRAIN), Collective, tp=2).total() == 2 * (2 * LAYERS + 1)
    one, two = (runcast.predict(llama(**TRAIN), on=GPU, tp=tp).memory for tp in (1, 2))
    for part in ("weights_bytes", "gradients_bytes", "optimizer_bytes"):
        assert getattr(two, part) == pytest.approx(getattr(one, part) / 2, rel=1e-3)


def test_key_heads_are_repeated_when_there_are_more_devices(llama, launches):
    profile = llama(mode="generate", seq=8, new_tokens=2000)
    (kernel,) = launches(profile, Attention, tp=8, engine="serving")
    assert (kernel.heads, kernel.kv_heads) == (2, 1)
    caches = [runcast.predict(profile, on=GPU, tp=tp, engine="serving").memory.kv_cache_bytes for tp in (1, 4, 8)]
    assert caches[1:] == pytest.approx([caches[0] / 4] * 2, rel=0.001)


def test_split_tensor_is_gathered_before_a_norm_over_all_of_it(launches):
    profile = runcast.profile(nn.Sequential(nn.Linear(512, 512), nn.LayerNorm(512)), (torch.ones(8, 512),))
    assert launches(profile, Collective, tp=2) == {Collective("all_gather", 4 * 8 * 512, 2): 1}


def test_tp_says_when_it_cannot_split(llama):
    with pytest.raises(
        RuncastError, match=r"tp=3 does not divide the model's 16 attention heads\. Choose from 1, 2, 4"
    ):
        runcast.predict(llama(), on=GPU, tp=3)
    convolution = runcast.profile(nn.Conv2d(8, 8, 3), (torch.ones(1, 8, 8, 8),))
    assert "every device repeats 100% of the MACs" in " ".join(runcast.predict(convolution, on=GPU, tp=2).notes)


def test_ddp_reduces_every_gradient_once_behind_the_backward_pass(llama, launches):
    profile = llama(**TRAIN)
    assert sent(launches(profile, Collective, dp=4), "all_reduce") == 2 * profile.params
    one, fast, slow = (
        runcast.predict(profile, on=GPU, **s) for s in ({}, {"dp": 4}, {"dp": 4, "interconnect": "1GB/s"})
    )
    assert one.seconds < fast.seconds < 1.5 * one.seconds
    assert fast.tokens_per_second == pytest.approx(4 * 512 / fast.seconds)
    assert slow.bound == "link"
    # A ring sends 2 (n - 1) / n of the bytes over each link.
    assert slow.seconds > 1.5 * 2 * profile.params / 1e9


def test_fsdp_gathers_the_weights_for_both_passes(llama, launches):
    profile = llama(**TRAIN)
    kernels = launches(profile, Collective, dp=4, shard="fsdp")
    outside_blocks = 2 * (2 * 32000 * HIDDEN + HIDDEN)
    assert sent(kernels, "reduce_scatter") == 2 * profile.params
    assert sent(kernels, "all_gather") == 2 * 2 * profile.params - outside_blocks


def test_each_zero_stage_divides_more_of_the_state(llama):
    profile = llama(**TRAIN)
    stages = [runcast.predict(profile, on=GPU, dp=8, shard=shard) for shard in ("none", "zero1", "zero2", "zero3")]
    assert [each.memory.optimizer_bytes for each in stages] == pytest.approx(
        [4 * profile.params, *[12 * profile.params / 8] * 3], 1e-3
    )
    peaks = [each.peak_memory_bytes for each in stages]
    assert peaks[0] > peaks[1] > peaks[2]
    assert stages[3].memory.weights_bytes < stages[2].memory.weights_bytes


def test_accumulation_repeats_the_passes_but_not_the_update_or_the_exchange(llama, launches):
    profile = llama(mode="train", batch=8, seq=1024)
    one, four = (runcast.predict(profile, on=GPU, accumulate=count) for count in (1, 4))
    assert 3 * one.seconds < four.seconds < 4 * one.seconds
    assert four.samples_per_second == pytest.approx(32 / four.seconds)
    assert four.memory.gradients_bytes == 2 * profile.params > one.memory.gradients_bytes
    assert not launches(profile, Collective, step=1, dp=2, accumulate=4)
    assert launches(profile, Collective, step=1, dp=2, shard="zero2", accumulate=4)


def test_inference_replicas_only_multiply_the_throughput(llama):
    one, three = (runcast.predict(llama(), on=GPU, dp=dp) for dp in (1, 3))
    assert (three.seconds, three.peak_memory_bytes) == (one.seconds, one.peak_memory_bytes)
    assert three.tokens_per_second == pytest.approx(3 * one.tokens_per_second)
