"""`plan` on a timed file."""

import json

import numpy as np
import pytest

import runcast
from runcast.views.reports.plan import plan_report

# A slow device and long prompts, so that few requests need several replicas.
ASKED = {"on": "t4", "dtype": "fp16", "prices": {"t4": 2.0}}
LIMITS = {"max_prefill_seconds": 20}


def rows_at(times, prompt=16000):
    return [{"arrival_s": float(each), "input_tokens": prompt, "output_tokens": 8} for each in times]


def hours_with(*counts):
    times = [3600 * (hour + (np.arange(count) + 0.0) / max(count, 1)) for hour, count in enumerate(counts)]
    return rows_at(np.concatenate(times))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "config.json"
    figures = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    path.write_text(json.dumps(figures | {"num_attention_heads": 16, "max_position_embeddings": 65536}))
    return path


@pytest.fixture(scope="module")
def day():
    return hours_with(100, 6000, 0, 2000)


@pytest.fixture(scope="module")
def planned(model, day):
    return runcast.plan(model, requests=day, **ASKED, **LIMITS)


def test_each_hour_has_replicas_for_its_own_load_and_the_fleet_is_that_of_the_peak(planned):
    quiet, peak, empty, middling = fleets = planned.best.hourly_fleets
    assert [fleet.requests for fleet in fleets] == [100, 6000, 0, 2000]
    assert 0 == empty.dp < quiet.dp < middling.dp < peak.dp == planned.best.dp


def test_the_costs_are_those_of_the_devices_for_the_time_that_the_file_covers(planned):
    best = planned.best
    assert [fleet.cost for fleet in best.hourly_fleets] == pytest.approx(
        [2.0 * fleet.devices for fleet in best.hourly_fleets], rel=0.002
    )
    assert best.cost_with_hourly_fleets == pytest.approx(sum(fleet.cost for fleet in best.hourly_fleets))
    assert best.cost_with_peak_fleet == pytest.approx(4 * 2.0 * best.devices, rel=0.002)


def test_the_choice_simulated_again_gives_its_figures(model, day, planned):
    best = planned.best
    steps = {"max_num_seqs": best.max_num_seqs, "max_num_batched_tokens": best.max_num_batched_tokens}
    again = runcast.simulate(model, requests=day, tp=best.tp, pp=best.pp, dp=best.dp, **steps, **ASKED, **LIMITS)
    assert again.hours == best.hours
    assert again.ttft_p99_seconds == best.ttft_p99_seconds < 20


def test_an_hours_own_fleet_meets_the_limits_in_that_hour(model, planned):
    best = planned.best
    asked = {"tp": best.tp, "dp": best.hourly_fleets[3].dp, "max_num_batched_tokens": best.max_num_batched_tokens}
    assert runcast.simulate(model, requests=hours_with(2000), **asked, **ASKED).ttft_p99_seconds < 20


def test_a_burst_outside_the_busiest_minutes_is_served_too(model):
    steady = rows_at(np.arange(400) * 2.0) + rows_at([3000, 7000])
    burst = rows_at([3000.5] * 60)
    calm, bursty = (runcast.plan(model, requests=rows, **ASKED, **LIMITS).best for rows in (steady, steady + burst))
    assert bursty.devices > calm.devices
    assert bursty.hours[0].ttft_p99_seconds < 20


def test_one_request_that_no_fleet_serves_in_time_does_not_end_the_plan(model):
    rows = hours_with(1000, 5, 5) + rows_at([4000], prompt=64000)
    plan = runcast.plan(model, requests=rows, max_devices=64, max_prefill_seconds=10, **ASKED)
    assert plan.best.ttft_p99_seconds < 20
    assert any("In 1 of the hours, the first at 1 h" in note for note in plan.notes)


def test_a_short_file_has_one_fleet(model):
    best = runcast.plan(model, requests=rows_at(range(200)), **ASKED).best
    assert (best.hourly_fleets, best.num_requests) == ((), 200)
    assert best.max_requests_per_second > 1 > best.max_requests_per_second / best.dp


def test_too_few_devices_for_the_peak_are_no_plan(model, day):
    plan = runcast.plan(model, requests=day, max_devices=1, **ASKED, **LIMITS)
    assert plan.best is None
    assert "misses the rate" in plan.problem


def test_the_report_and_the_json_have_each_hour(planned):
    report = plan_report(planned)
    assert report.verdict.startswith("The best plan for the peak")
    assert "The fewest replicas for each hour" in [getattr(section, "title", "") for section in report.sections]
    assert [hour["start"] for hour in json.loads(json.dumps(planned.to_dict()))["best"]["hourly_fleets"]][-1] == "3 h"


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"input_tokens": 10, "output_tokens": 5}] * 3, "have no arrival times"),
        (rows_at([5, 5, 5]), "all arrive at one moment"),
        (rows_at([0, 100 * 86400]), "span 100 days"),
    ],
)
def test_a_file_that_gives_no_hours_is_refused_by_cause(model, rows, cause):
    with pytest.raises(runcast.RuncastError, match=cause):
        runcast.plan(model, requests=rows, **ASKED)
