import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import runcast
from runcast.runtimes.caching_allocator import RUNTIME_BYTES
from runcast.runtimes.lower import lower
from runcast.runtimes.peak import total_bytes
from runcast.runtimes.target import Target
from runcast.trace.summary import trace_of

BENCHMARK = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "cpu_memory.py"))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("small llama", {"batch": 2, "seq": 256}),
        ("small llama", {"mode": "train", "batch": 2, "seq": 256}),
        ("small llama", {"mode": "generate", "batch": 8, "seq": 128, "new_tokens": 4}),
        ("small gpt2", {"mode": "train", "batch": 2, "seq": 256}),
        ("resnet-18", {"mode": "train", "batch": 4, "image_size": 64, "optimizer": "sgd"}),
        ("gru", {"mode": "train"}),
    ],
)
def test_peak_lowered_for_the_cpu_is_within_5_percent_of_the_allocators(name, options):
    real = BENCHMARK["real_peak_bytes"](name, options)
    assert BENCHMARK["predicted_peak_bytes"](name, options) == pytest.approx(real, rel=0.05)


def test_adam_step_holds_weights_gradients_two_states_and_one_scratch_copy():
    profile = runcast.profile(nn.Linear(1024, 1024, bias=False), (torch.ones(1, 1024),), mode="train")
    prediction, size = runcast.predict(profile, on="t4"), 4 * 1024 * 1024
    memory = prediction.memory
    assert (memory.weights_bytes, memory.gradients_bytes) == (size, size)
    assert (memory.optimizer_bytes, memory.activations_bytes) == pytest.approx((2 * size, size), rel=0.01)
    assert prediction.peak_memory_bytes == pytest.approx(5 * size, rel=0.01)
    assert "adamw-fused" in " ".join(prediction.notes)


def test_fits_leaves_the_stated_headroom():
    def on_t4(spare_bytes):
        capacity = runcast.predict(runcast.profile(nn.ReLU(), (torch.ones(1),)), on="t4").device_memory_bytes
        model = nn.Linear(1024, (capacity - spare_bytes) // 4096, bias=False, device="meta")
        return runcast.predict(runcast.profile(model, (torch.ones(1, 1024, device="meta"),)), on="t4")

    tight, roomy = on_t4(RUNTIME_BYTES // 2), on_t4(2 * RUNTIME_BYTES)
    assert tight.peak_memory_bytes < tight.device_memory_bytes
    assert (tight.fits, roomy.fits) == (False, True)
    assert tight.seconds > 0


def test_attention_that_no_fused_kernel_takes_holds_its_scores():
    class Attend(nn.Module):
        def forward(self, query):
            return nn.functional.scaled_dot_product_attention(query, query, query)

    def peak(*shape):
        return runcast.predict(runcast.profile(Attend(), (torch.ones(shape),)), on="l4").peak_memory_bytes

    scores_bytes = 4 * 8 * 512 * 512
    assert peak(1, 8, 512, 16) < scores_bytes / 4
    assert peak(8, 512, 16) > 2 * scores_bytes


@pytest.mark.parametrize(("avx512", "measured_bytes"), [(False, 123e6), (True, 99e6)])
def test_cpu_scratch_follows_the_instruction_set(avx512, measured_bytes):
    """The allocator's peaks for this step on two machines. AVX-512 has a direct kernel for images under the window."""
    trace = trace_of(runcast.profile("resnet-18", mode="train", batch=4, image_size=64, optimizer="sgd"))
    assert total_bytes(lower(trace, Target(cpu=True, avx512=avx512)).memory) == pytest.approx(measured_bytes, rel=0.02)
