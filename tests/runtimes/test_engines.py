import pytest
import torch
from torch import nn

import runcast
from runcast.runtimes.kernels import Attention, Matmul, MemoryBoundKernel

HIDDEN, MLP, KV, LAYERS, VOCABULARY = 2048, 5632, 512, 3, 32000
LINEAR_WEIGHTS = LAYERS * (2 * HIDDEN * HIDDEN + 2 * HIDDEN * KV + 3 * HIDDEN * MLP)
RAGGED = {"mode": "generate", "seq": (900, 100, 200), "new_tokens": 20}


class Chain(nn.Module):
    def forward(self, x):
        return (torch.tanh(x * 2) + 1).softmax(-1)


def test_compiler_reads_and_writes_a_chain_once(launches):
    profile = runcast.profile(Chain(), (torch.ones(64, 256),))
    assert launches(profile, MemoryBoundKernel).total() == 4
    (fused,) = launches(profile, MemoryBoundKernel, engine="compiled")
    assert (fused.read_bytes, fused.written_bytes) == (4 * 64 * 256, 4 * 64 * 256)
    assert runcast.predict(profile, on="t4", engine="compiled").peak_memory_bytes == 2 * 4 * 64 * 256


def test_fusion_stops_at_a_matrix_product(launches):
    model = nn.Sequential(nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Tanh())
    assert launches(runcast.profile(model, (torch.ones(8, 32),)), MemoryBoundKernel, engine="compiled").total() == 2


def test_compiled_training_keeps_the_input_of_a_chain_instead_of_its_parts():
    def activations(*between):
        model = nn.Sequential(nn.Linear(64, 1024), *between, nn.Linear(1024, 64))
        profile = runcast.profile(model, (torch.ones(4096, 64),), mode="train", optimizer="none")
        return [runcast.predict(profile, on="t4", engine=e).memory.activations_bytes for e in ("eager", "compiled")]

    (eager_short, compiled_short), (eager_long, compiled_long) = activations(nn.GELU()), activations(*[nn.GELU()] * 6)
    assert eager_long >= eager_short + 4 * (4 * 4096 * 1024)
    assert compiled_long == compiled_short


def test_serving_prefills_only_real_tokens_with_merged_projections(llama, launches):
    products = {(each.m, each.n, each.k): n for each, n in launches(llama(**RAGGED), Matmul, engine="serving").items()}
    assert products[1200, HIDDEN + 2 * KV, HIDDEN] == products[1200, 2 * MLP, HIDDEN] == LAYERS
    assert products[3, VOCABULARY, HIDDEN] == 1
    assert max(each.m for each in launches(llama(**RAGGED), Matmul)) == 3 * 900


def test_serving_attends_to_each_requests_own_keys(llama, launches):
    (prefill,) = launches(llama(**RAGGED), Attention, engine="serving")
    (decode,) = launches(llama(**RAGGED), Attention, step=-1, engine="serving")
    assert prefill.requests == ((1, 100, 100), (1, 200, 200), (1, 900, 900))
    assert decode.requests == ((1, 1, 119), (1, 1, 219), (1, 1, 919))
    assert prefill.causal
    assert {(each.heads, each.kv_heads, each.masked) for each in (prefill, decode)} == {(16, 4, False)}


def test_serving_never_copies_the_cache(llama, launches):
    profile = llama(mode="generate", batch=4, seq=4000, new_tokens=4)
    one_layers_keys = 4 * 4000 * KV * 2
    assert max(each.written_bytes for each in launches(profile, MemoryBoundKernel, step=-1)) >= one_layers_keys
    assert max(each.written_bytes for each in launches(profile, MemoryBoundKernel, step=-1, engine="serving")) < 2**21


def test_serving_cache_holds_no_padding(llama):
    options = {"mode": "generate", "seq": (4, 40, 4, 4), "new_tokens": 4000}
    memory = runcast.predict(llama(**options), on="l4", engine="serving").memory
    per_token = LAYERS * 2 * KV * 2
    assert memory.kv_cache_bytes == pytest.approx((52 + 4 * 3999) * per_token, rel=0.01)


def test_small_batch_decoding_is_bound_by_the_host_until_it_is_replayed_from_a_graph():
    profile = runcast.profile("llama-3.2-1b", mode="generate", seq=16, new_tokens=2)
    eager, serving = (runcast.predict(profile, on="h100-sxm", engine=engine) for engine in ("eager", "serving"))
    assert eager.bound == "host"
    assert serving.decode_step_seconds < eager.decode_step_seconds / 1.5


@pytest.mark.parametrize(
    ("kind", "bytes_each"), [("fp8", 1), ("int8", 1), ("int4", 0.52), ("mxfp4", 17 / 32), ("nvfp4", 9 / 16)]
)
def test_quantisation_shrinks_linear_weights_but_not_embeddings_or_the_head(llama, kind, bytes_each):
    options = {"mode": "generate", "seq": 16, "new_tokens": 8}
    plain = runcast.predict(llama(**options), on="l4", engine="serving")
    small = runcast.predict(llama(**options), quantize=kind, on="l4", engine="serving")
    expected = LINEAR_WEIGHTS * bytes_each + 2 * 2 * VOCABULARY * HIDDEN
    assert small.memory.weights_bytes == pytest.approx(expected, rel=0.002)
    assert small.decode_step_seconds < plain.decode_step_seconds
    assert any(kind in note for note in small.notes)


def test_fp8_weights_are_weight_only_on_a_gpu_without_fp8(llama):
    decoding, prefill = llama(mode="generate", seq=16, new_tokens=4), llama(batch=8, seq=2048)
    plain, small = (runcast.predict(decoding, quantize=q, on="a100-sxm-80gb", engine="serving") for q in (None, "fp8"))
    assert small.memory.weights_bytes == pytest.approx(plain.memory.weights_bytes - LINEAR_WEIGHTS, rel=0.001)
    assert any("no fp8 arithmetic" in note for note in small.notes)
    plain, small = (runcast.predict(prefill, quantize=q, on=["a100-sxm-80gb", "h100-sxm"]) for q in (None, "fp8"))
    assert small[0].seconds >= plain[0].seconds
    assert small[1].seconds < plain[1].seconds


def test_training_in_fp8_needs_a_device_that_has_it(llama):
    old, new = runcast.predict(llama(mode="train"), quantize="fp8", on=["a100-sxm-80gb", "h100-sxm"])
    assert "fp8" in old.error
    assert new.seconds > 0


def test_qlora_trains_adapters_beside_four_bit_weights(llama):
    profile = llama(mode="train", seq=512, lora_rank=8, quantize="int4", dtype="bf16")
    memory = runcast.predict(profile, on="l4").memory
    adapters = profile.trainable_params
    assert memory.weights_bytes == pytest.approx(
        0.52 * LINEAR_WEIGHTS + 4 * VOCABULARY * HIDDEN + 2 * adapters, rel=0.01
    )
    assert 0 < memory.optimizer_bytes <= 8 * adapters
