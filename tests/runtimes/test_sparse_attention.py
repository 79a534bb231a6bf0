"""Sparse and compressed attention: what an engine or a framework reads, and what the cache keeps."""

import json
from dataclasses import replace
from functools import cache

import pytest

import runcast
from runcast.jobs.parsing import parse_jobs
from runcast.jobs.simulate import parse_serving_jobs
from runcast.runtimes.kernels import Attention, Collective, Indexer, Matmul
from runcast.runtimes.peak import peak_of
from runcast.runtimes.served_attention import attention_launches
from runcast.runtimes.step_shape import Decodes, Prefills, StepShape
from runcast.step.pricing import price
from runcast.step.serving import serving_of
from runcast.trace.counting import work_of
from runcast.trace.summary import trace_of

SMALL = {"hidden_size": 1024, "intermediate_size": 1024, "vocab_size": 512, "dtype": "bfloat16"}
SMALL |= {"num_hidden_layers": 2, "max_position_embeddings": 2**20, "q_lora_rank": 512, "qk_rope_head_dim": 64}
LATENT = SMALL | {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128, "first_k_dense_replace": 2}
LATENT |= {"num_attention_heads": 128, "num_key_value_heads": 128}
INDEX = {"index_head_dim": 128, "index_n_heads": 64}
CONFIGS = {
    "dense": LATENT | {"model_type": "deepseek_v3"},
    "sparse": LATENT | INDEX | {"model_type": "deepseek_v32", "index_topk": 2048},
    "shared": LATENT | INDEX | {"model_type": "glm_moe_dsa", "index_topk": 2048, "indexer_types": ["full", "shared"]},
    "compressed": SMALL
    | INDEX
    | {"model_type": "deepseek_v4", "index_topk": 512, "compress_ratios": [4, 128], "sliding_window": 128}
    | {"head_dim": 512, "num_attention_heads": 64, "num_key_value_heads": 1, "o_groups": 8, "o_lora_rank": 256}
    | {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 512, "hc_sinkhorn_iters": 2},
}


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    @cache
    def make(name, **options):
        path = tmp_path_factory.mktemp("model") / "config.json"
        path.write_text(json.dumps(CONFIGS[name]))
        options = options or {"mode": "generate", "batch": 2, "seq": 8, "new_tokens": 3}
        return runcast.profile(path, task="causal-lm", **options)

    return make


def simulated(profile, **options):
    return runcast.simulate(profile, on="h200-sxm", concurrency=1, num_requests=1, new_tokens=2, **options)


def step_kernels(profile, shape):
    (job,), _ = parse_serving_jobs(profile, "h200-sxm", {"concurrency": 1})
    return [each.kernel for each in attention_launches(serving_of(job), shape) for _ in each.modules]


@pytest.mark.parametrize(
    ("name", "cache_dtype", "token_bytes"),
    [
        ("sparse", "auto", 2 * (1152 + 132)),
        ("sparse", "fp8", 2 * (656 + 132)),  # as in SGLang's logs
        ("shared", "auto", 2 * 1152 + 132),
        ("compressed", "auto", (1024 + 132) / 4 + 1024 / 128),
    ],
)
def test_the_cache_keeps_index_keys_and_compressed_entries(profile, name, cache_dtype, token_bytes):
    result = simulated(profile(name), kv_cache_dtype=cache_dtype)
    assert result.kv_cache_bytes / result.kv_cache_tokens == pytest.approx(token_bytes, rel=0.005)
    assert not any("own code" in note or "recurrent" in note for note in result.notes)


@pytest.mark.parametrize(("name", "token_bytes"), [("sparse", 2 * 1284), ("compressed", 297 + 2 * 1024 * 128 / 4002)])
def test_a_served_generation_holds_the_same_cache_on_every_device(profile, name, token_bytes):
    generated = profile(name, mode="generate", batch=2, seq=4000, new_tokens=3)
    step = price(*parse_jobs(generated, "h200-sxm", {"engine": "serving", "tp": 4}))
    memory, last_step = step.memory, peak_of(step.lowered.lifetimes[-1:])
    assert last_step.kv_cache_bytes == pytest.approx(2 * 4002 * token_bytes, rel=0.02)
    assert memory.activations_bytes < 2 * 64 * 4000 * 4000  # far less than the indexer's scores in fp32


def test_a_long_context_decodes_over_twice_as_fast_as_with_dense_attention(profile):
    load = {"concurrency": 32, "num_requests": 32, "seq": 128_000, "new_tokens": 4000, "length_spread": 0}
    dense, sparse = (runcast.simulate(profile(name), on="h200-sxm", **load) for name in ("dense", "sparse"))
    assert sparse.itl_median_seconds < dense.itl_median_seconds / 2


def test_only_a_prompt_longer_than_the_selection_is_indexed(profile):
    short = step_kernels(profile("shared"), StepShape(prefills=(Prefills(1, 2048),)))
    assert [(each.selected, each.kv_heads) for each in short] == [(0, 128)] * 2
    indexer, *attention = step_kernels(profile("shared"), StepShape(prefills=(Prefills(1, 2048, 6000),)))
    assert indexer == Indexer(((1, 2048, 8048),), 64, 128, 2048, "fp8")
    assert [(each.selected, each.kv_heads, each.key_bytes) for each in attention] == [(2048, 1, 1152)] * 2


def test_compressed_layers_read_their_window_and_their_entries(profile):
    indexer, chosen, whole = step_kernels(profile("compressed"), StepShape((Decodes(3, 128_000),)))
    assert indexer.requests == ((3, 1, 32_000),)
    assert (chosen.selected, chosen.key_bytes) == (512 + 128, 1024)
    assert (whole.requests, whole.selected) == (((3, 1, 1000 + 128),), 0)


@pytest.mark.parametrize("name", ["sparse", "compressed"])
def test_tp_repeats_the_indexer_and_the_down_projections(profile, launches, name):
    options = {"step": -1, "engine": "serving", "tp": 8}
    products = {(each.n, each.k) for each in launches(profile(name), Matmul, **options)}
    assert {(64 * 128, 512), (512 + (576 if name == "sparse" else 512), 1024)} <= products
    exchanges = launches(profile(name), Collective, **options)
    assert sum(count for each, count in exchanges.items() if each.kind == "all_reduce") == 2 * 2


@pytest.mark.parametrize(("name", "selected"), [("sparse", {2048}), ("compressed", {640, 0})])
def test_a_framework_trains_with_sparse_kernels_and_no_scores(profile, launches, name, selected):
    trained = profile(name, mode="train", batch=1, seq=16384)
    attention = launches(trained, Attention, framework="megatron")
    assert attention.total() == 4
    assert {each.selected for each in attention} == selected
    assert launches(trained, Indexer, framework="megatron").total() == (2 if name == "sparse" else 1)
    plain, fused = (runcast.predict(trained, on="h200-sxm", framework=each) for each in ("pytorch", "megatron"))
    assert fused.memory.activations_bytes < 64 * 16384**2 < plain.memory.activations_bytes
    assert [any("under a mask" in note for note in each.notes) for each in (plain, fused)] == [True, False]


def test_a_long_generation_with_a_compressed_cache_is_counted_from_its_middle_step(profile):
    """Up to eight new tokens are traced in full."""
    sampled = profile("compressed", mode="generate", seq=300, new_tokens=15)
    first, second = (profile("compressed", mode="generate", seq=seq, new_tokens=8) for seq in (300, 307))

    def decode_macs(each):
        return sum(work_of(op.call).macs * part.steps for part in trace_of(each).segments[1:] for op in part.ops)

    assert [part.steps for part in trace_of(sampled).segments] == [1, 13, 1]
    assert decode_macs(sampled) == pytest.approx(decode_macs(first) + decode_macs(second), rel=0.002)


def test_a_saved_profile_keeps_its_sparsity_and_one_without_says_that_it_is_dense(profile, tmp_path):
    profile("sparse").save(tmp_path / "sparse.json")
    assert simulated(tmp_path / "sparse.json").kv_cache_tokens == simulated(profile("sparse")).kv_cache_tokens
    older = simulated(runcast.Profile(replace(trace_of(profile("sparse")), windows={})))
    assert any("attention as dense" in note for note in older.notes)
