import json
import pickle

import pytest

import runcast
from runcast import RuncastError

GENERATE = {"mode": "generate", "batch": 2, "seq": 1000, "new_tokens": 24}
PRICES = {"l4": 0.5, "h100-sxm": 3.0, "t4": 0.1}


@pytest.fixture(scope="module")
def served(llama):
    return runcast.plan(
        llama(**GENERATE), engine="serving", on=list(PRICES), prices=PRICES, max_latency_seconds=0.2, max_devices=2
    )


def test_best_is_the_cheapest_within_the_limit_and_agrees_with_predict(llama, served):
    best = served.best
    again = runcast.predict(llama(**GENERATE), batch=best.batch, on=best.device, tp=best.tp, engine="serving")
    assert best.seconds == again.seconds <= 0.2
    for batch in (1, 4, 16, 64):
        for rival in runcast.predict(llama(**GENERATE), batch=batch, on="l4,h100-sxm", engine="serving", prices=PRICES):
            assert rival.seconds > 0.2 or rival.cost_per_million_tokens >= best.cost_per_million_tokens
    assert "bf16" in served.excluded["t4"]
    assert json.loads(json.dumps(served.to_dict()))["best"]["largest_batch"] == best.largest_batch


def test_a_device_that_little_has_measured_must_be_clearly_cheaper(llama):
    model, asked = llama(**GENERATE), {"on": ["h100-sxm", "mi300x"], "engine": "serving", "max_devices": 1}
    known, doubtful = sorted(
        runcast.plan(model, prices={"h100-sxm": 1, "mi300x": 1}, **asked).choices, key=lambda each: each.device
    )

    def plan_at(cost_share):
        price = cost_share * known.cost_per_million_tokens / doubtful.cost_per_million_tokens
        return runcast.plan(model, prices={"h100-sxm": 1, "mi300x": price}, **asked)

    assert plan_at(0.95).best.device == "h100-sxm"
    assert "dearer at the slow end of the 80% interval: mi300x" in plan_at(0.95).notes[0]
    assert plan_at(0.3).best.device == "mi300x"


def test_pareto_front_trades_latency_for_cost(served):
    seconds, costs = zip(*((each.seconds, each.cost_per_million_tokens) for each in served.pareto), strict=True)
    assert len(seconds) > 2
    assert list(seconds) == sorted(seconds)
    assert list(costs) == sorted(costs, reverse=True)
    assert served.pareto[-1] == served.best


def test_largest_batch_and_context_are_where_memory_runs_out(llama):
    options = {"mode": "train", "batch": 2, "seq": 256}
    choice = runcast.plan(llama(**options), on="l4", max_devices=1, max_memory_bytes=4e9).best

    def peak(profile, **change):
        return runcast.predict(profile, on="l4", **change).peak_memory_bytes

    assert (
        peak(llama(**options), batch=choice.largest_batch)
        <= 4e9
        < peak(llama(**options), batch=choice.largest_batch + 1)
    )
    assert peak(llama(mode="train", batch=1, seq=choice.largest_context)) == pytest.approx(4e9, rel=0.03)


def test_training_is_sharded_when_one_device_is_too_small(llama):
    plan = runcast.plan(llama(mode="train", batch=2, seq=256), batch=2, on="l4", max_devices=4, max_memory_bytes=1.3e9)
    assert plan.best.tp > 1 or plan.best.shard == "fsdp"
    assert plan.best.batch == 2


def test_replicas_are_added_to_reach_a_throughput(llama):
    one = runcast.predict(llama(batch=2, seq=256), on="l4", prices=PRICES)
    assured = one.tokens_per_second * one.seconds / one.high_seconds
    best = runcast.plan(llama(batch=2, seq=256), batch=2, on="l4", prices=PRICES, min_throughput=2.5 * assured).best
    assert (best.tp, best.dp) == (1, 3)
    assert best.cost_per_million_tokens == pytest.approx(one.cost_per_million_tokens)


@pytest.mark.parametrize(
    ("limit", "named"),
    [
        ({"max_latency_seconds": 1e-3}, "the latency limit of 1 ms"),
        ({"max_decode_step_seconds": 1e-5}, "the per-token limit of 10 us"),
        ({"max_memory_bytes": 2**20}, "the memory limit of 1 MiB"),
        ({"min_throughput": 1e9}, "the throughput limit of 1 G tokens/s"),
    ],
)
def test_infeasible_plan_names_the_limit_and_what_came_closest(llama, limit, named):
    plan = runcast.plan(llama(**GENERATE), on="l4,h100-sxm", max_devices=1, **limit)
    assert plan.best is None
    assert named in plan.problem
    assert f"the closest is {plan.closest.device} at batch {plan.closest.batch}" in plan.problem
    assert plan.closest.device == "h100-sxm" or "max_memory_bytes" in limit


def test_plan_refuses_limits_that_cannot_apply(llama):
    with pytest.raises(RuncastError, match='needs mode "generate"'):
        runcast.plan(llama(), max_decode_step_seconds=0.1)
    with pytest.raises(RuncastError, match="max_latency_seconds must be a number above zero"):
        runcast.plan(llama(), max_latency_seconds=0)
    with pytest.raises(RuncastError, match="t4 has no bf16"):
        runcast.plan(llama(), on="t4")


def test_a_pickled_plan_keeps_the_points_of_its_chart(served):
    tradeoff = pickle.loads(pickle.dumps(served)).tradeoff
    assert (tradeoff.time_title, tradeoff.cost_title) == ("Latency, seconds", "Cost per million tokens, USD")
    assert [(each.time, each.cost) for each in tradeoff.frontier] == [
        (each.seconds, pytest.approx(each.cost_per_million_tokens)) for each in served.pareto
    ]
    assert max(each.time for each in tradeoff.points if each.meets_limits) < tradeoff.time_limit == 0.2
    assert max(each.time for each in tradeoff.points) > 0.2


def test_a_batch_below_a_limit_is_found_in_a_layout_that_did_not_lead(llama):
    model, asked = llama(**GENERATE), {"on": "l4", "prices": PRICES, "engine": "serving"}
    four, seven, eight = (runcast.predict(model, batch=batch, **asked) for batch in (4, 7, 8))
    limit = (seven.high_seconds + eight.high_seconds) / 2
    # Among the powers of two, two devices lead.
    divided = runcast.predict(model, batch=8, tp=2, **asked)
    assert divided.high_seconds < limit
    assert divided.cost_per_million_tokens < four.cost_per_million_tokens
    best = runcast.plan(model, max_latency_seconds=limit, max_devices=2, **asked).best
    assert best.cost_per_million_tokens <= seven.cost_per_million_tokens
