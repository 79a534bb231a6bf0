"""Plans with separate pools, shared experts, drafts and an fp8 cache, and the commands that start them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import runcast
from runcast import RuncastError
from runcast.runtimes.server_settings import PREFILL_POOL

LOAD = {"on": "h100-sxm", "rate": 600, "seq": 2048, "new_tokens": 64}
LIMITS = {"max_prefill_seconds": 0.5, "max_decode_step_seconds": 0.01}
CHOSEN = (
    *("tp", "pp", "ep", "dp", "max_num_seqs", "max_num_batched_tokens", "kv_cache_dtype", "num_speculative_tokens"),
    *PREFILL_POOL,
)


@pytest.fixture(scope="module")
def large_mixture(small):
    """Its experts take 1.2 TB, which is more than a node of eight holds."""
    return small("qwen3_moe", num_experts=256, num_experts_per_tok=4, moe_intermediate_size=196608)


def assert_simulate_confirms(model, best, load):
    again = runcast.simulate(model, **load, **{name: getattr(best, name) for name in CHOSEN})
    for figure in ("devices", "ttft_p99_seconds", "tpot_p99_seconds", "max_requests_per_second"):
        assert getattr(again, figure) == pytest.approx(getattr(best, figure)), figure
    assert again.cost_per_million_tokens == pytest.approx(best.cost_per_million_tokens)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(
    engine=st.sampled_from(["vllm", "sglang"]),
    rate=st.sampled_from([5, 300]),
    chat=st.sampled_from([{}, {}, {"turns": 2, "pause_seconds": 0.1}]),
    separate_prefill=st.sampled_from([None, True]),
    try_fp8_cache=st.booleans(),
    try_speculation=st.booleans(),
)
def test_a_choice_that_is_simulated_again_gives_its_figures(dense, engine, rate, chat, **search):
    load = LOAD | chat | {"engine": engine, "rate": rate}
    best = runcast.plan(dense, **load, **LIMITS, **search).best
    assert_simulate_confirms(dense, best, load)
    assert best.ttft_p99_seconds < LIMITS["max_prefill_seconds"]
    assert best.tpot_p99_seconds < LIMITS["max_decode_step_seconds"]


def test_pools_are_separated_where_prompts_would_hold_up_decoding(dense):
    asked = LOAD | {"seq": 8192, "rate": 200, "max_decode_step_seconds": 0.002}
    free, together = runcast.plan(dense, **asked).best, runcast.plan(dense, separate_prefill=False, **asked).best
    assert (free.prefill_replicas > 0, together.prefill_replicas) == (True, None)
    assert free.devices * 1.1 <= together.devices
    assert runcast.plan(dense, **LOAD | {"rate": 5}).best.prefill_replicas is None


def test_with_too_few_devices_the_closest_plan_starves_neither_pool(dense):
    asked = LOAD | {"rate": 20000, "new_tokens": 256}
    closest = runcast.plan(dense, separate_prefill=True, max_devices=16, max_prefill_seconds=0.5, **asked).closest
    splits = [runcast.simulate(dense, dp=16 - count, prefill_replicas=count, **asked) for count in range(2, 16, 2)]
    assert closest.devices == 16
    assert closest.max_requests_per_second > 0.85 * max(each.max_requests_per_second for each in splits)


def test_an_fp8_cache_is_tried_only_on_request(dense, flags_of):
    bound_by_the_cache = LOAD | {"rate": 1000, "seq": 4096, "new_tokens": 4096}
    plain, narrower = (runcast.plan(dense, try_fp8_cache=tried, **bound_by_the_cache).best for tried in (False, True))
    assert runcast.plan(dense, **bound_by_the_cache).best == plain
    assert (plain.kv_cache_dtype, narrower.kv_cache_dtype) == ("auto", "fp8")
    assert narrower.devices < plain.devices
    assert flags_of(narrower.command)["kv-cache-dtype"] == "fp8"


def test_drafts_are_tried_only_where_a_draft_model_is_known_or_promised(dense, flags_of):
    asked = LOAD | {"rate": 100, "seq": 4096, "new_tokens": 4096}
    assert runcast.plan(dense, **asked).best.num_speculative_tokens is None
    drafting = runcast.plan(dense, acceptance_rate=0.9, **asked).best
    assert json.loads(flags_of(drafting.command)["speculative-config"])["num_speculative_tokens"] > 0
    with pytest.raises(RuncastError, match="turns speculation on, and try_speculation turns it off"):
        runcast.plan(dense, num_speculative_tokens=2, try_speculation=False, **asked)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_replicas_share_experts_that_no_node_holds_across_a_rack(large_mixture, engine, flags_of):
    load = {"on": "gb200", "engine": engine, "rate": 40, "seq": 128, "new_tokens": 256}
    best = runcast.plan(large_mixture, separate_prefill=False, max_decode_step_seconds=0.03, **load).best
    assert best.tp < best.ep <= 72
    assert len(best.worker_commands) == best.ep // 4 - 1  # a node has four
    flags = flags_of(best.command)
    if engine == "vllm":
        assert (int(flags["data-parallel-size"]), flags["enable-expert-parallel"]) == (best.ep // best.tp, True)
    else:
        sizes = [int(flags[name]) for name in ("tp-size", "ep-size", "attn-dp-size")]
        assert sizes == [best.ep, best.ep, best.ep // best.tp]
    assert_simulate_confirms(large_mixture, best, load)


def test_vllm_gets_a_producer_a_consumer_and_a_router(dense, flags_of):
    best = runcast.plan(dense, separate_prefill=True, **LOAD).best
    prefill, decode = (
        json.loads(flags_of(each)["kv-transfer-config"]) for each in (best.prefill_command, best.command)
    )
    assert (prefill["kv_role"], decode["kv_role"]) == ("kv_producer", "kv_consumer")
    assert flags_of(best.router_command).keys() >= {"vllm-pd-disaggregation", "prefill", "decode"}


def test_sglang_gets_both_modes_and_the_hosts_cache_where_prompts_arrive(dense, flags_of):
    chat = {"turns": 3, "pause_seconds": 0.1, "routing": "prefix", "cpu_cache": "200GB"}
    best = runcast.plan(dense, engine="sglang", separate_prefill=True, **LOAD, **chat).best
    prefill, decode, router = map(flags_of, (best.prefill_command, best.command, best.router_command))
    assert (prefill["disaggregation-mode"], decode["disaggregation-mode"]) == ("prefill", "decode")
    assert int(prefill["hicache-size"]) * best.prefill_tp == 200
    assert "hicache-size" not in decode
    assert (router["policy"], router["pd-disaggregation"]) == ("cache_aware", True)


def test_an_engine_without_pools_refuses_them(dense):
    with pytest.raises(RuncastError, match="separate pools are not planned for tgis"):
        runcast.plan(dense, engine="tgis", separate_prefill=True, **LOAD)
