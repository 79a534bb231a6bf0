"""Conversations among replicas, pools and tiers of cache."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import runcast
from runcast.jobs.serving.simulation import run_of

ROUTINGS = ("random", "least-loaded", "prefix")
CHAT = {"on": "l4", "seq": 1024, "new_tokens": 32, "turns": 6, "turn_tokens": 256, "pause_seconds": 2}
# So little of the device that conversations evict each other.
SMALL_CACHE = {"gpu_memory_utilization": 0.15}


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    routing=st.sampled_from(ROUTINGS),
    dp=st.integers(1, 3),
    pp=st.integers(1, 2),
    prefill_replicas=st.sampled_from([None, 1, 2]),
    cpu_cache=st.sampled_from([None, 2**27, 2**34]),
    load=st.sampled_from([{"rate": 20}, {"rate": 5000}, {"concurrency": 7}, {"concurrency": 90}]),
    turns=st.sampled_from([2, 6]),
    seed=st.integers(0, 100),
)
def test_no_request_is_lost_between_pools_or_tiers(dense, load, turns, **asked):
    chat = CHAT | {"turns": turns, "num_requests": 200, "length_spread": 0.9}
    served = run_of(runcast.simulate(dense, **chat, **SMALL_CACHE, **load, **asked)).served
    assert len(served.sent) == 200
    for request in served.sent:
        assert request.arrival < request.first_token <= request.finish < np.inf
        assert request.num_output_tokens == pytest.approx(request.output)
        assert request.loaded_tokens <= request.cached_tokens < request.prompt
        assert request.next_turn is None or request.next_turn.arrival >= request.finish
    assert all(scheduler.used_bytes == 0 for scheduler in served.schedulers)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    dp=st.integers(2, 8),
    turns=st.integers(2, 10),
    rate=st.sampled_from([2, 20, 60]),
    prefix_tokens=st.sampled_from([None, 512]),
    cache=st.sampled_from([{}, SMALL_CACHE]),
    seed=st.integers(0, 100),
)
def test_routing_by_prefix_never_hits_less_than_random_routing(dense, cache, **asked):
    chat = CHAT | cache | asked | {"num_requests": 400}
    at_random, by_prefix = (runcast.simulate(dense, routing=routing, **chat) for routing in ("random", "prefix"))
    assert by_prefix.prefix_hit_share >= at_random.prefix_hit_share


def test_a_turn_hits_all_that_its_conversation_has_said(dense):
    prompts = [1024 + turn * (256 + 32) for turn in range(6)]
    result = runcast.simulate(dense, rate=5, dp=4, routing="prefix", **CHAT)
    assert result.prefix_hit_share == pytest.approx(
        sum(prompt - 256 for prompt in prompts[1:]) / sum(prompts), abs=0.04
    )
    assert result.prefix_saved_seconds > 0
    assert result.max_requests_per_second > 1.5 * result.uncached_max_requests_per_second


def test_a_second_turn_finds_its_first_on_one_random_replica_in_so_many(dense):
    one, four = (runcast.simulate(dense, rate=5, dp=dp, num_requests=2000, **CHAT | {"turns": 2}) for dp in (1, 4))
    assert four.prefix_hit_share == pytest.approx(one.prefix_hit_share / 4, rel=0.15)


def test_the_hosts_memory_keeps_what_the_device_evicts_and_charges_for_the_copy(dense):
    chat = CHAT | {"rate": 10, "pause_seconds": 60, "num_requests": 3000}
    roomy = runcast.simulate(dense, **chat | {"on": "b200"})
    evicting, tiered = (runcast.simulate(dense, cpu_cache=size, **chat, **SMALL_CACHE) for size in (None, 10**12))
    assert evicting.prefix_hit_share < roomy.prefix_hit_share / 2
    assert tiered.prefix_hit_share == pytest.approx(roomy.prefix_hit_share, abs=0.03)
    assert tiered.cpu_cache_hit_share > tiered.prefix_hit_share / 2
    assert runcast.simulate(dense, **chat).ttft_seconds < tiered.ttft_seconds < evicting.ttft_seconds


def poisson_rows(rate, count):
    arrivals = np.random.default_rng(1).exponential(1 / rate, count).cumsum().tolist()
    return [{"arrival_s": arrival, "input_tokens": 1024, "output_tokens": 32} for arrival in arrivals]


@pytest.mark.parametrize("servers", [{}, {"dp": 3}, {"dp": 3, "routing": "least-loaded"}, {"prefill_replicas": 2}])
def test_a_rate_and_a_replay_of_the_same_traffic_agree(dense, servers):
    asked = {"on": "l4", **servers}
    rate = 0.5 * runcast.simulate(dense, rate=1, seq=1024, new_tokens=32, **asked).max_requests_per_second
    rated = runcast.simulate(dense, rate=rate, seq=1024, new_tokens=32, **asked)
    replay = runcast.simulate(dense, requests=poisson_rows(rate, 6000), **asked)
    for name in ("ttft_seconds", "tpot_seconds", "e2el_seconds", "requests_per_second", "max_requests_per_second"):
        assert getattr(rated, name) == pytest.approx(getattr(replay, name), rel=0.08)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_conversations_from_flags_and_from_a_trace_agree(dense, routing):
    random, rows = np.random.default_rng(2), []
    for session, start in enumerate(random.exponential(6 / 30, 800).cumsum()):
        for turn, arrival in enumerate(start + random.exponential(2, 6).cumsum()):
            lengths = {"input_tokens": 1024 + turn * (256 + 32), "output_tokens": 32}
            rows.append({"arrival_s": arrival, "session_id": session, **lengths})
    rated = runcast.simulate(dense, rate=30, dp=3, routing=routing, **CHAT)
    replay = runcast.simulate(dense, on="l4", requests=rows, dp=3, routing=routing)
    assert rated.prefix_hit_share == pytest.approx(replay.prefix_hit_share, abs=0.04)
    assert rated.ttft_seconds == pytest.approx(replay.ttft_seconds, rel=0.12)


@pytest.mark.parametrize("cache", [{}, SMALL_CACHE])
def test_the_highest_rate_of_conversations_holds_in_a_long_run_and_a_higher_one_does_not(dense, cache):
    chat = CHAT | cache | {"dp": 2, "routing": "prefix"}
    highest = runcast.simulate(dense, rate=1, **chat).max_requests_per_second

    def slowdown(rate):
        sent = run_of(runcast.simulate(dense, rate=rate, num_requests=12_000, **chat)).served.sent
        return max(request.finish for request in sent) / (12_000 / rate)

    assert slowdown(1.6 * highest) > 1.2 * slowdown(0.9 * highest)


@pytest.mark.parametrize("asked", [{"routing": "prefix"}, {"routing": "random", "prefill_replicas": 1}, {"turns": 1}])
def test_a_long_run_that_makes_its_requests_as_it_goes_gives_the_same_figures(dense, monkeypatch, asked):
    chat = {"on": "l4", "seq": 256, "new_tokens": 16, "turns": 4, "length_spread": 0.5} | asked
    whole = runcast.simulate(dense, rate=30, num_requests=1500, dp=2, **chat)
    monkeypatch.setattr("runcast.jobs.serving.fleet.LONG_RUN_REQUESTS", 1000)
    monkeypatch.setattr("runcast.jobs.serving.drawn_requests._MADE_AT_ONCE", 64)
    streamed = runcast.simulate(dense, rate=30, num_requests=1500, dp=2, **chat)
    assert not isinstance(run_of(streamed).served.requests, list)
    sampled = {name: getattr(whole, name) for name in ("itl_median_seconds", "kv_cache_mean_share")}
    assert {name: getattr(streamed, name) for name in sampled} == pytest.approx(sampled, rel=0.05)
    assert replace(streamed, **sampled) == whole
