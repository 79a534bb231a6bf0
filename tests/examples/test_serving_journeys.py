import shlex

import pytest


def test_simulate_a_server(example):
    names = example("simulate_a_server.py", "llama-3.2-1b")
    results = names["results"]
    assert [result.overloaded for result in results.values()] == [False, False, False, True]
    quiet, busy = results[0.25], results[0.9]
    assert quiet.requests_per_second == pytest.approx(0.25 * names["highest_rate"], rel=0.1)
    assert quiet.tpot_seconds < busy.tpot_seconds
    assert quiet.cost_per_million_tokens / busy.cost_per_million_tokens == pytest.approx(0.9 / 0.25, rel=0.1)


def test_plan_for_a_rate(example, capsys):
    names = example("plan_for_a_rate.py", "llama-3.2-1b")
    best = names["best"]
    assert best.max_requests_per_second >= 50
    assert best.ttft_p99_seconds <= 0.5
    assert best.tpot_p99_seconds <= 0.03
    assert best.cost_per_hour == pytest.approx(best.devices * names["PRICES"][best.device])
    assert shlex.split(best.command)[:2] == ["vllm", "serve"]
    assert best.command in capsys.readouterr().out
