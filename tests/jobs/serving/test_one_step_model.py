"""`predict` and `simulate` price the same step alike."""

import json
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

import runcast
from runcast.jobs.serving.replica import replica_of
from runcast.jobs.simulate import parse_serving_jobs
from runcast.step.pricing import price
from runcast.trace.summary import trace_of
from runcast.trace.trace import Window

SIZES = {"dtype": "bfloat16", "hidden_size": 4096, "num_hidden_layers": 4, "num_attention_heads": 32}
SIZES |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 32000, "max_position_embeddings": 16384}
CONFIGS = {
    "dense": {"model_type": "qwen3", "intermediate_size": 12288},
    "experts": {"model_type": "qwen3_moe", "num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536},
}
NEW_TOKENS = 9

kinds = st.sampled_from(list(CONFIGS))
setups = st.fixed_dictionaries(
    {
        "on": st.sampled_from(["h100-sxm", "a100-sxm-80gb", "l40s", "b200", "mi300x"]),
        "quantize": st.sampled_from([None, "fp8", "int4"]),
        "tp": st.sampled_from([1, 2, 4]),
    }
)


@pytest.fixture(scope="module")
def generation(tmp_path_factory):
    @cache
    def profile(kind, batch=2, seq=8, new_tokens=3):
        path = tmp_path_factory.mktemp(kind) / "config.json"
        path.write_text(json.dumps(SIZES | CONFIGS[kind]))
        return runcast.profile(path, mode="generate", task="causal-lm", batch=batch, seq=seq, new_tokens=new_tokens)

    return profile


@given(kinds, setups, st.booleans(), st.integers(1, 200), st.sampled_from([40, 1500]))
def test_predict_and_simulate_agree_on_a_decode_step(generation, kind, setup, spreads_experts, batch, seq):
    if kind == "experts" and spreads_experts:
        setup = setup | {"ep": setup["tp"]}
    predicted = runcast.predict(generation(kind, 3, seq, NEW_TOKENS), engine="serving", batch=batch, **setup)
    # One step holds all the prompts, so the requests decode together, as a static batch does.
    load = {"concurrency": batch, "num_requests": batch, "max_num_batched_tokens": max(batch * seq, 2048)}
    simulated = runcast.simulate(generation(kind), seq=seq, new_tokens=NEW_TOKENS, **load, **setup)
    assert simulated.tpot_seconds == pytest.approx(predicted.decode_step_seconds, rel=0.03)


@given(kinds, setups, st.integers(0, 200), st.integers(1, 8000), st.integers(1, 4000), st.integers(0, 8000))
def test_the_table_of_steps_agrees_with_price(generation, kind, setup, decoding, context, tokens, computed):
    options = {name: setup[name] for name in ("quantize", "tp")}
    (job,), _ = parse_serving_jobs(generation(kind), setup["on"], options | {"concurrency": 1})
    table, step = replica_of(job).table, (decoding, context, [(tokens, computed)])
    assert table.seconds(*step) == pytest.approx(price(job, [table.shape_of(*step)]).seconds(), rel=0.03)


def test_a_prompt_takes_as_long_as_in_simulate(generation):
    predicted = runcast.predict(generation("dense", 1, 1500), on="h100-sxm", engine="serving")
    alone = runcast.simulate(generation("dense"), on="h100-sxm", seq=1500, concurrency=1)
    (job,), _ = parse_serving_jobs(generation("dense"), "h100-sxm", {"concurrency": 1})
    front_end_seconds = replica_of(job).front_end_seconds(1500)
    assert alone.ttft_seconds - front_end_seconds == pytest.approx(predicted.prefill_seconds, rel=0.03)


def test_a_cache_can_keep_more_than_it_reads(generation):
    def with_window(profile, window):
        trace = trace_of(profile)
        layers = {op.module for op in trace.segments[-1].ops if op.call.name == "attention"}
        return runcast.Profile(replace(trace, windows=dict.fromkeys(layers, window)))

    long = generation("dense", 16, 8000)
    whole, sliding, sparse = (
        runcast.predict(profile, on="h100-sxm", engine="serving")
        for profile in (long, with_window(long, Window(500)), with_window(long, Window(500, keeps_all=True)))
    )
    assert sparse.decode_step_seconds == sliding.decode_step_seconds < 0.9 * whole.decode_step_seconds
    token_bytes = 4 * 2 * 8 * 128 * 2  # layers, keys and values, heads, their size, bf16
    assert sparse.memory.kv_cache_bytes == pytest.approx(16 * 8000 * token_bytes, rel=0.01)
    assert sliding.memory.kv_cache_bytes == pytest.approx(16 * 500 * token_bytes, rel=0.01)

    def held_bytes(window):
        result = runcast.simulate(with_window(generation("dense"), window), on="h100-sxm", seq=8000, concurrency=1)
        return result.kv_cache_peak_share * result.kv_cache_bytes

    assert held_bytes(Window(500, keeps_all=True)) == pytest.approx(8000 * token_bytes, rel=0.01)
    assert held_bytes(Window(500)) == pytest.approx(500 * token_bytes, rel=0.1)


@pytest.mark.parametrize("tp", [1, 2])
def test_a_prompt_does_not_update_a_recurrent_state_for_each_token(small, tp):
    heads = {"linear_num_key_heads": 8, "linear_num_value_heads": 16}
    hybrid = small("qwen3_5_text", linear_key_head_dim=128, linear_value_head_dim=128, **heads)
    (job,), _ = parse_serving_jobs(hybrid, "h100-sxm", {"concurrency": 1, "tp": tp})
    state_bytes = 3 * 16 * 128 * 128 * 4 / tp  # layers, heads, keys, values, fp32
    once_for_each_token = 8000 * 2 * state_bytes / job.device.memory_bytes_per_second
    assert replica_of(job).table.seconds(0, 0, [(8000, 0)]) < once_for_each_token


def test_a_prompt_takes_as_long_whether_or_not_tokens_follow_it(generation):
    asked = {"on": "h100-sxm", "engine": "serving", "quantize": "int4"}
    alone, followed = (runcast.predict(generation("dense", 2, 1500, tokens), **asked) for tokens in (1, 3))
    assert alone.prefill_seconds == pytest.approx(followed.prefill_seconds, rel=0.03)
