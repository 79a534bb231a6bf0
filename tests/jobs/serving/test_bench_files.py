import json

import pytest

import runcast
from runcast.jobs.serving.bench_files import read_bench
from runcast.results.importers.scan import Scan

LOAD = {"concurrency": 4, "num_requests": 20, "seq": 256, "new_tokens": 32}
RESULT = {
    **{"date": "20260102-030405", "backend": "vllm", "model_id": "team/llama", "num_prompts": 21},
    **{"request_rate": "inf", "burstiness": 1.0, "max_concurrency": 4, "duration": 2.0, "completed": 20},
    **{"total_input_tokens": 5120, "total_output_tokens": 640, "request_throughput": 10.0, "request_goodput": None},
    **{"output_throughput": 320.0, "mean_ttft_ms": 50.0, "median_ttft_ms": 40.0, "mean_tpot_ms": 10.0},
    "generated_texts": ["private"],
}
RAMP = {"ramp_up_strategy": "linear", "ramp_up_start_rps": 1, "ramp_up_end_rps": 10}


def saved(tmp_path, **changes):
    (path := tmp_path / "result.json").write_text(json.dumps(RESULT | changes))
    return path


def test_a_measured_run_is_reproduced_on_its_gpu_and_carries_over_to_others(dense, tmp_path):
    own, other = runcast.simulate(dense, on="l4,a10", **LOAD)
    path = saved(tmp_path, mean_tpot_ms=1500 * own.tpot_seconds, gpu="NVIDIA L4")
    corrected = runcast.simulate(dense, on="l4,a10", measured=path, **LOAD)
    assert [each.tpot_seconds for each in corrected] == pytest.approx(
        [1.5 * own.tpot_seconds, 1.5 * other.tpot_seconds], rel=0.01
    )
    assert corrected == runcast.simulate(dense, on="l4,a10", measured={"l4": path}, **LOAD)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({}, "does not say which GPU"),
        ({"gpu": "l4", "mean_tpot_ms": 5000}, "is far from the predicted"),
        ({"gpu": "l4", **RAMP, "duration": 60}, "held back by its limit of 4 clients"),
        ({"gpu": "l4", "completed": 0}, "not a result of `vllm bench serve.*completed"),
    ],
)
def test_a_measured_run_that_cannot_be_used_names_the_cause(dense, tmp_path, changes, cause):
    with pytest.raises(runcast.RuncastError, match=cause):
        runcast.simulate(dense, on="a10", measured=saved(tmp_path, **changes), **LOAD)


@pytest.mark.parametrize(("strategy", "seconds"), [("linear", 1000 * 2.303 / 9), ("exponential", 1000 * 0.9 / 2.303)])
def test_a_ramp_up_is_replayed_at_its_rising_rate(tmp_path, strategy, seconds):
    run = RAMP | {"ramp_up_strategy": strategy, "completed": 1000, "max_concurrency": None, "burstiness": float("inf")}
    load = read_bench(saved(tmp_path, **run)).load()
    arrivals = [each["arrival_s"] for each in load.requests]
    assert load.concurrency is None
    assert arrivals[-1] == pytest.approx(seconds, rel=0.01)  # the integral of one over the rate
    assert (arrivals[1] - arrivals[0], arrivals[-1] - arrivals[-2]) == pytest.approx((1, 0.1), rel=0.02)


def test_a_ramp_up_is_recorded_as_a_load_of_its_own(tmp_path):
    (record,) = Scan().records([saved(tmp_path, **RAMP)])
    assert record.choices["ramp_up"] == "linear from 1 to 10 a second"


def test_the_same_file_imports_as_a_record_without_its_texts(tmp_path):
    (record,) = Scan().records([saved(tmp_path, gpu="l4")])
    assert (record.model, record.device, record.measured_at) == ("team/llama", "l4", "2026-01-02T03:04:05")
    assert (record.median_seconds, record.samples_per_second, record.reported["tpot_seconds"]) == (0.04, 10, 0.01)
    assert record.notes == ("1 of 21 requests failed.",)
    assert "private" not in json.dumps(record.to_dict())
