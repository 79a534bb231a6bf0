import random

import pytest

import runcast


def conversations(count):
    """Of ten turns, each of which adds two blocks to the last."""
    rows, seeded = [], random.Random(0)
    for session in range(count):
        time = session * 0.4
        for turn in range(1, 11):
            blocks = [session * 20 + block for block in range(2 * turn)]
            rows.append({"arrival_s": time, "input_tokens": 1024 * turn, "output_tokens": 4, "hash_ids": blocks})
            time += seeded.uniform(1, 2)
    return rows


@pytest.mark.parametrize(("sessions", "dp"), [(60, 8), (60, 2), (600, 1), (600, 4)])
def test_a_rate_hits_the_prefix_cache_as_often_as_a_replay(dense, sessions, dp):
    asked = {"on": "h100-sxm", "dp": dp, "requests": conversations(sessions)}
    replay = runcast.simulate(dense, **asked)
    rated = runcast.simulate(dense, rate=replay.requests_per_second, **asked)
    assert rated.prefix_hit_share == pytest.approx(replay.prefix_hit_share, abs=0.04)


def test_replicas_that_share_conversations_each_finish_fewer_requests(dense):
    one, eight = (runcast.simulate(dense, on="l4", dp=dp, rate=1, requests=conversations(60)) for dp in (1, 8))
    assert eight.max_requests_per_second < 0.6 * 8 * one.max_requests_per_second


def test_replicas_that_share_their_experts_do_not_share_their_caches(small):
    model = small("mixtral", num_local_experts=8, num_experts_per_tok=2)
    apart, coupled = (runcast.simulate(model, on="h100-sxm", dp=4, ep=ep, requests=conversations(60)) for ep in (1, 4))
    assert coupled.prefix_hit_share == pytest.approx(apart.prefix_hit_share, abs=0.04)


def test_a_plan_for_conversations_holds_when_it_is_simulated_again(dense):
    asked = {"on": "l4", "rate": 150, "requests": conversations(30)}
    best = runcast.plan(dense, **asked).best
    settings = {name: getattr(best, name) for name in ("tp", "pp", "dp", "max_num_seqs", "max_num_batched_tokens")}
    again = runcast.simulate(dense, **asked, **settings)
    assert best.dp > 1
    assert not again.overloaded
    assert (again.prefix_hit_share, again.max_requests_per_second) == (
        best.prefix_hit_share,
        best.max_requests_per_second,
    )
