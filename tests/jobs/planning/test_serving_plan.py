import pickle
import shlex

import pytest

import runcast
from runcast.sources.workloads.presets import CHECKPOINTS, PRESETS

LOAD = {"rate": 300, "seq": 1024, "new_tokens": 32}
LIMITS = {"max_prefill_seconds": 0.3, "max_decode_step_seconds": 0.01}


@pytest.fixture(scope="module")
def model(llama):
    return llama(mode="generate", batch=2, seq=8, new_tokens=3)


def test_the_best_is_the_cheapest_and_simulate_confirms_it(model):
    plan = runcast.plan(model, on="l4,h100-sxm", prices={"l4": 0.1, "h100-sxm": 9}, **LOAD, **LIMITS)
    best, other = plan.choices
    assert (best, best.device, best.cost_per_hour) == (plan.best, "l4", pytest.approx(0.1 * best.devices))
    assert other.devices < best.devices
    settings = {name: getattr(best, name) for name in ("tp", "pp", "dp", "max_num_seqs", "max_num_batched_tokens")}
    again = runcast.simulate(model, on="l4", **LOAD, **settings)
    assert again.tpot_p99_seconds == pytest.approx(best.tpot_p99_seconds)
    assert max(again.ttft_p99_seconds, again.ttft_high_seconds) < 0.3
    assert again.tpot_p99_seconds * again.tpot_high_seconds / again.tpot_seconds < 0.01
    fewer = runcast.simulate(model, on="l4", **LOAD, **settings | {"dp": best.dp * 2 // 3})
    assert fewer.overloaded or fewer.tpot_p99_seconds * fewer.tpot_high_seconds / fewer.tpot_seconds > 0.01


def test_the_command_has_the_chosen_settings(model):
    best = runcast.plan(model, on="h100-sxm", kv_cache_dtype="fp8_e4m3", quantize="fp8", max_num_seqs=64, **LOAD).best
    words = shlex.split(best.command)
    flags = dict(zip(words[3::2], words[4::2], strict=True))
    assert words[:2] == ["vllm", "serve"]
    assert flags.items() >= {"--kv-cache-dtype": "fp8_e4m3", "--quantization": "fp8", "--max-num-seqs": "64"}.items()


def test_without_a_plan_the_limit_that_failed_is_named(model):
    slow = runcast.plan(model, on="l4", max_decode_step_seconds=1e-5, max_devices=2, **LOAD | {"rate": 1})
    assert (slow.best, slow.closest.device) == (None, "l4")
    assert "misses the per-token limit of 10 us" in slow.problem
    assert "misses the rate" in runcast.plan(model, on="l4", max_devices=1, **LOAD).problem


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rate": 0}, "rate must be a number above zero"),
        ({"rate": 1, "tp": 2}, "takes no tp. Use simulate"),
        ({"rate": 1, "min_throughput": 5}, "takes no min_throughput"),
        ({"rate": 1, "seq": 20000}, "longer than the model's context"),
        ({"max_num_seqs": 8}, "Give a rate or a file of requests too"),
    ],
)
def test_options_that_do_not_go_together_are_refused(model, options, cause):
    with pytest.raises(runcast.RuncastError, match=cause):
        runcast.plan(model, on="l4", **options)


def test_every_checkpoint_belongs_to_a_preset():
    assert CHECKPOINTS.keys() <= PRESETS.keys()


def test_a_plan_for_a_rate_has_the_fields_of_any_other_and_pickles(model):
    plan = runcast.plan(model, on="l4,h100-sxm", prices={"l4": 0.1, "h100-sxm": 9}, **LOAD)
    assert isinstance(plan, runcast.Plan)
    assert isinstance(plan, runcast.ServingPlan)
    assert [each.device for each in plan.pareto] == ["h100-sxm", "l4"]
    assert [(each.time, each.cost) for each in plan.tradeoff.frontier] == [
        (each.e2el_seconds, pytest.approx(each.cost_per_hour)) for each in plan.pareto
    ]
    assert list(plan.to_dict()) == ["best", "choices", "pareto", "excluded", "problem", "closest", "notes"]
    assert pickle.loads(pickle.dumps(plan)) == plan


def test_every_limit_that_a_rate_misses_is_named(model):
    plan = runcast.plan(model, on="l4", max_prefill_seconds=1e-4, max_decode_step_seconds=1e-5, max_devices=1, rate=1)
    assert "the first-token limit of 100 us" in plan.problem
    assert "the per-token limit of 10 us" in plan.problem
