"""Latent, sliding, chunked and unfused attention, and stored formats, under a serving engine."""

import json

import pytest

import runcast
from runcast.runtimes.kernels import Attention, Collective, Matmul, MemoryBoundKernel

SMALL = {
    **{"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 2},
    **{"head_dim": 128, "vocab_size": 16000, "num_hidden_layers": 2, "dtype": "bfloat16"},
}
HALF_SLIDING = SMALL | {"sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "latent": {"model_type": "deepseek_v3", "num_hidden_layers": 2, "first_k_dense_replace": 1, "dtype": "bfloat16"},
    "gemma2": HALF_SLIDING | {"model_type": "gemma2"},
    "gemma3": HALF_SLIDING | {"model_type": "gemma3_text"},
    "gpt-oss": HALF_SLIDING
    | {"model_type": "gpt_oss", "num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}},
    "llama4": SMALL
    | {"model_type": "llama4_text", "attention_chunk_size": 64, "no_rope_layers": [1, 0], "num_local_experts": 16},
    "llama": SMALL | {"model_type": "llama"},
    "bloom": {"model_type": "bloom", "n_layer": 2, "hidden_size": 1024, "n_head": 8, "vocab_size": 16000},
}
KEY_BYTES = 2 * 2 * 128 * 2  # of one token in one layer


@pytest.fixture
def generate(tmp_path):
    def profile(name, **options):
        (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
        return runcast.profile(tmp_path, **{"mode": "generate", "batch": 3, "seq": 200, "new_tokens": 3} | options)

    return profile


def served(profile, **options):
    return runcast.predict(profile, on="h200-sxm", engine="serving", **options)


def test_latent_attention_decodes_from_a_cache_that_is_whole_on_every_device(generate, launches):
    profile = generate("latent", batch=8, seq=4000)
    one, eight = served(profile), served(profile, tp=8)
    assert eight.decode_step_seconds < one.decode_step_seconds / 2
    for each in (one, eight, runcast.predict(profile, on="h200-sxm", tp=8)):
        assert each.memory.kv_cache_bytes == pytest.approx(2 * 8 * 4000 * (512 + 64) * 2, rel=0.002)
    assert eight.memory.weights_bytes < 1.03 * one.memory.weights_bytes / 8
    assert max(each.m for each in launches(profile, Matmul, step=-1, engine="serving")) == 8
    assert launches(profile, Collective, engine="serving", tp=8).total() == 1 + 2 * 2 + 1
    (attention,) = launches(profile, Attention, step=-1, engine="serving", tp=8)
    assert (attention.heads, attention.kv_heads, attention.key_bytes) == (16, 1, 1152)


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "gpt-oss", "llama4"])
def test_a_layer_with_a_window_keeps_only_that_window(generate, name):
    memory = served(generate(name, batch=None, seq=(3000, 40, 2000))).memory
    assert memory.kv_cache_bytes == pytest.approx((5040 + 64 + 40 + 64) * KEY_BYTES, rel=0.002)


def test_chunked_attention_stays_inside_its_chunks(generate, launches):
    kernels = launches(generate("llama4"), Attention, engine="serving")
    scores = sorted(sum(count * queries * keys for count, queries, keys in each.requests) for each in kernels)
    assert scores == [3 * (3 * 64 * 64 + 8 * 8), 3 * 200 * 200]


def test_an_engine_runs_only_the_experts_that_were_chosen(generate, launches):
    products = launches(generate("llama4"), Matmul, step=-1, engine="serving")
    assert max(each.batch for each in products) == 3


@pytest.mark.parametrize(("name", "attention"), [("gpt-oss", None), ("gemma2", "eager"), ("bloom", None)])
def test_an_engine_never_builds_the_scores(generate, launches, name, attention):
    profile = generate(name, batch=1, seq=8000, attention=attention)
    assert served(profile).memory.activations_bytes < 8 * 8000 * 8000
    assert max(each.elements for each in launches(profile, MemoryBoundKernel, engine="serving")) < 8000 * 8000 * 4
    kernels = launches(profile, Attention, engine="serving")
    assert kernels.total() == 2
    assert all(each.causal and each.requests == ((1, 8000, 8000),) for each in kernels)


def test_unfused_and_fused_traces_give_an_engine_the_same_attention(generate, launches):
    fused, unfused = (generate("llama", batch=None, seq=(90, 20), attention=each) for each in ("sdpa", "eager"))
    for step in (0, -1):
        assert launches(unfused, Attention, step, engine="serving") == launches(
            fused, Attention, step, engine="serving"
        )


def test_only_the_weights_that_a_checkpoint_quantises_shrink(generate, launches):
    profile = generate("gpt-oss")
    experts = 2 * 32 * 3 * 1024 * 2048
    plain = served(profile, quantize="none").memory.weights_bytes
    assert served(profile).memory.weights_bytes == pytest.approx(plain - experts * (2 - 17 / 32), rel=1e-6)
    # One for the embedding, two in each layer, and the logits.
    assert launches(profile, Collective, step=-1, engine="serving", tp=2).total() == 1 + 2 * 2 + 1
