import pickle

import pytest

import runcast
from runcast import RuncastError

LENGTHS = {"seq": 512, "new_tokens": 64}
ALONE = {"concurrency": 1, "num_requests": 1}


def simulate(model, on="l4", **options):
    return runcast.simulate(model, on=on, **{**LENGTHS, **options})


@pytest.mark.parametrize("batch", [1, 32])
def test_a_steady_batch_decodes_about_as_predict_says(llama, dense, batch):
    step = runcast.predict(llama(mode="generate", batch=batch, **LENGTHS), on="t4,l4", engine="serving")[1]
    simulation = simulate(dense, concurrency=batch, num_requests=batch)
    assert simulation.itl_median_seconds == pytest.approx(step.decode_step_seconds, rel=0.25)


def test_the_traced_batch_and_lengths_do_not_matter(llama, dense):
    other = llama(mode="generate", batch=1, **LENGTHS)
    assert simulate(other, rate=20).tpot_seconds == pytest.approx(simulate(dense, rate=20).tpot_seconds, rel=0.02)
    assert runcast.simulate(other, on="l4", rate=20) == simulate(other, rate=20)


def test_runs_are_seeded_and_results_can_be_pickled(dense):
    first = simulate(dense, rate=20)
    assert pickle.loads(pickle.dumps(first)) == simulate(dense, rate=20) != simulate(dense, rate=20, seed=1)


def test_latency_grows_with_the_rate_and_with_bursts(dense):
    highest = simulate(dense, rate=1).max_requests_per_second
    light, heavy = (simulate(dense, rate=share * highest) for share in (0.1, 0.8))
    assert light.tpot_seconds < heavy.tpot_seconds
    assert light.ttft_p99_seconds < heavy.ttft_p99_seconds
    assert heavy.ttft_p99_seconds < simulate(dense, rate=0.8 * highest, burstiness=0.1).ttft_p99_seconds
    assert heavy.tpot_low_seconds < heavy.tpot_seconds < heavy.tpot_high_seconds


def test_an_overload_has_no_latency_and_names_a_rate_that_holds(dense):
    over = simulate(dense, rate=1e5, max_prefill_seconds=1)
    assert (over.overloaded, over.ttft_seconds, over.goodput_requests_per_second) == (True, None, 0)
    assert simulate(dense, rate=1e5, num_requests=500).ttft_seconds is None
    short, long = (simulate(dense, rate=0.97 * over.max_requests_per_second, num_requests=n) for n in (3000, 9000))
    assert not long.overloaded
    assert long.e2el_seconds == pytest.approx(short.e2el_seconds, rel=0.3)
    assert simulate(dense, concurrency=512).requests_per_second == pytest.approx(over.requests_per_second, rel=0.1)


def test_the_highest_rate_holds_when_the_cache_is_the_limit(dense):
    load = {"seq": 4096, "new_tokens": 1024, "gpu_memory_utilization": 0.1}
    backlog = simulate(dense, concurrency=1500, num_requests=1500, **load)
    assert backlog.preemptions
    assert 0.85 < simulate(dense, rate=1e5, **load).max_requests_per_second / backlog.requests_per_second < 1


def test_cost_and_goodput_follow_from_the_rate(dense):
    free = simulate(dense, rate=20, dp=2, prices={"l4": 0.9})
    assert free.cost_per_million_tokens == pytest.approx(2 * 0.9 / 3600 / (20 * 64) * 1e6)
    limited = simulate(dense, rate=20, dp=2, max_prefill_seconds=free.ttft_median_seconds)
    assert limited.goodput_requests_per_second == pytest.approx(10, rel=0.02)


def test_replicas_share_the_load(dense):
    one, four = simulate(dense, rate=20), simulate(dense, rate=80, dp=4)
    assert four.tpot_seconds == pytest.approx(one.tpot_seconds)
    assert four.max_requests_per_second == pytest.approx(4 * one.max_requests_per_second)


def test_a_shared_prefix_is_prefilled_once(dense):
    shared, plain = (
        simulate(dense, rate=5, seq=4096, prefix_tokens=4000, enable_prefix_caching=on) for on in (None, False)
    )
    assert (shared.prefix_hit_share, plain.prefix_hit_share) == (pytest.approx(4000 / 4096, rel=0.01), 0)
    assert shared.ttft_seconds < plain.ttft_seconds


def test_speculation_pays_only_if_drafts_are_accepted(dense):
    plain = simulate(dense, **ALONE)
    never, always = (simulate(dense, **ALONE, num_speculative_tokens=2, acceptance_rate=rate) for rate in (0, 1))
    assert always.tpot_seconds < plain.tpot_seconds < never.tpot_seconds
    assert never.tpot_seconds == pytest.approx(3 * always.tpot_seconds, rel=0.02)
    assert always.tpot_high_seconds / always.tpot_seconds > plain.tpot_high_seconds / plain.tpot_seconds
    usual = simulate(dense, **ALONE, num_speculative_tokens=2)
    assert always.tpot_seconds < usual.tpot_seconds < never.tpot_seconds
    assert any("a chance of 0.7" in note for note in usual.notes)


def test_separate_prefill_keeps_prompts_out_of_decode_steps(dense):
    together, apart = simulate(dense, rate=12, seq=4096, dp=2), simulate(dense, rate=12, seq=4096, prefill_replicas=1)
    assert together.devices == apart.devices == 2
    assert apart.tpot_p99_seconds < together.tpot_p99_seconds
    slow = simulate(dense, rate=12, seq=4096, prefill_replicas=1, interconnect="1GB/s")
    assert slow.ttft_seconds - apart.ttft_seconds > 0.9 * 4096 * (3 * 2 * 4 * 128 * 2) / 1e9  # the cache's bytes


def test_a_pipeline_adds_throughput_and_does_not_speed_up_a_request(small):
    one, two = (simulate(small("llama"), rate=1, pp=stages) for stages in (1, 2))
    assert two.tpot_seconds > 0.99 * one.tpot_seconds
    assert 1.3 < two.max_requests_per_second / one.max_requests_per_second < 2.05


def test_a_larger_batch_reads_more_experts_up_to_all_of_them(small):
    model = small("mixtral", num_local_experts=64, num_experts_per_tok=2, intermediate_size=4096)
    one, many = (simulate(model, concurrency=n, num_requests=n, seq=8).itl_median_seconds for n in (1, 256))
    all_experts = 4 * 64 * 3 * 1024 * 4096 * 2 / 300e9  # their bytes over an L4's bandwidth
    assert one < all_experts / 8
    assert 0.8 * all_experts < many < 1.8 * all_experts
    spread = simulate(model, **ALONE, dp=2, ep=2)
    assert spread.weights_bytes == pytest.approx(simulate(model, **ALONE).weights_bytes / 2, rel=0.03)


def token_bytes(model, **options):
    simulation = simulate(model, on="h100-sxm", **ALONE, **options)
    return simulation.kv_cache_bytes / simulation.kv_cache_tokens


def test_a_token_of_the_cache_is_its_keys_and_values_on_one_device(dense):
    whole = 3 * 2 * 4 * 128 * 2
    assert token_bytes(dense) == pytest.approx(whole, rel=1e-3)
    assert token_bytes(dense, kv_cache_dtype="fp8") == pytest.approx(whole / 2, rel=1e-3)
    assert token_bytes(dense, tp=8) == pytest.approx(whole / 4, rel=1e-3)  # four heads divide no further


def test_a_latent_cache_is_whole_on_every_device(small):
    model = small("deepseek_v3", num_key_value_heads=8, head_dim=64, first_k_dense_replace=4)
    assert token_bytes(model) == pytest.approx(token_bytes(model, tp=4), rel=1e-3)
    assert token_bytes(model) == pytest.approx(4 * (512 + 64) * 2, rel=1e-3)


def test_a_sliding_window_holds_only_its_last_tokens(small):
    windowed, full = (simulate(small("mistral", sliding_window=size), **ALONE, seq=8192) for size in (1024, None))
    assert windowed.kv_cache_peak_share == pytest.approx(full.kv_cache_peak_share / 8, rel=0.05)


def test_llama_8b_has_the_cache_that_vllm_reports_on_an_h100():
    simulation = simulate("llama-3.1-8b", "h100-sxm", engine_version="0.19.0", gpu_memory_utilization=0.95, **ALONE)
    assert simulation.kv_cache_tokens == pytest.approx(476_016, rel=0.01)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rate": 0}, "rate must be a number above zero"),
        ({}, "there is no load"),
        ({"rate": 1, "concurrency": 2}, "a rate or a concurrency"),
        ({"rate": 1, "seq": 16384}, "longer than the model's context of 16,384"),
        ({"rate": 1, "max_model_len": 100}, "longer than max_model_len"),
        (
            {"rate": 1, "seq": 16000, "gpu_memory_utilization": 0.01},
            "no room for a cache .* of weights . .* of activations .* against the",
        ),
        ({"rate": 1, "ep": 2, "tp": 2}, "has none that run together"),
        ({"rate": 1, "ep": 4, "tp": 2}, r"must divide tp \(2\), or be tp times a divisor of dp \(1\)"),
        ({"rate": 1, "ep": 4, "tp": 2, "dp": 3}, r"a divisor of dp \(3\)"),
        ({"rate": 1, "ep": 0}, "ep must be a whole number"),
        ({"rate": 1, "acceptance_rate": 0.5}, "needs num_speculative_tokens"),
        ({"rate": 1, "batch": 2}, "takes no batch"),
        ({"rate": 1, "seq": 16000, "max_num_batched_tokens": 1}, "limit of 5,000,000 steps"),
        ({"concurrency": 10**7}, "over the limit"),
    ],
)
def test_a_load_that_cannot_be_served_names_the_cause(dense, options, cause):
    with pytest.raises(RuncastError, match=cause):
        simulate(dense, **options)


def test_a_request_longer_than_the_cache_names_both_sizes(small):
    model = small("llama", max_position_embeddings=2**24)
    with pytest.raises(RuncastError, match=r"needs 30\.5 GiB of cache, and l4 has"):
        simulate(model, **ALONE, seq=4_000_000)
    assert any("max_model_len" in note for note in simulate(model, **ALONE).notes)


def test_autocast_is_refused_by_name():
    with pytest.raises(runcast.RuncastError, match=r'takes no amp-bf16\. Make dtype "bf16"'):
        runcast.simulate("gpt2", on="l4", rate=1, dtype="amp-bf16")


@pytest.mark.parametrize("function", [runcast.simulate, runcast.plan])
def test_a_missing_measured_run_is_refused_before_the_model_is_built(function, tmp_path):
    factory = tmp_path / "model.py"
    factory.write_text("def build():\n    raise SystemError('it was built')\n")
    with pytest.raises(runcast.RuncastError, match=r"missing\.json"):
        function(f"{factory}:build", on="l4", rate=1, measured=tmp_path / "missing.json")


def test_a_prediction_refuses_an_ep_that_tp_cuts_across(small):
    model = small("qwen3_moe", num_experts=12, num_experts_per_tok=2, moe_intermediate_size=256)
    with pytest.raises(runcast.RuncastError, match="one of ep=6 and tp=4 must divide the other"):
        runcast.predict(model, on="h200", engine="serving", tp=4, dp=3, ep=6)


def test_an_engines_version_is_refused_where_it_would_change_nothing(llama):
    with pytest.raises(runcast.RuncastError, match='engine_version needs mode "generate"'):
        runcast.predict(llama(seq=8), on="l4", engine="vllm", engine_version="0.6")
