import json
import shlex

import pytest

import runcast
from runcast import RuncastError

SETTINGS = ("quantize", "n_gpu_layers", "n_cpu_moe", "ctx_size", "cache_type", "ubatch_size")


def plan(model="llama-3.1-8b", on="rtx-3060", **options):
    return runcast.plan(model, on=on, **{"engine": "llama.cpp"} | options)


def test_the_choice_predicted_again_gives_its_figures_and_its_command():
    asked = {"on": "rtx-3060", "host": "ryzen-9-7950x", "seq": 16_384}
    best = plan("qwen3-30b-a3b", **asked).best
    again = runcast.predict(best.model, engine="llama.cpp", **asked, **{name: getattr(best, name) for name in SETTINGS})
    assert (again.fits, again.seconds, again.command) == (True, best.seconds, best.command)
    assert best.ctx_size >= 16_384 + 128
    assert best.n_cpu_moe > 0


def test_a_higher_speed_takes_a_smaller_file_and_nothing_more_faithful_meets_it():
    slow, fast = plan(min_throughput=5), plan(min_throughput=35)
    assert slow.best.quantize == "q8_0"
    assert fast.best.file_bytes < slow.best.file_bytes
    assert fast.best.low_output_tokens_per_second >= 35
    assert all(each.misses for each in fast.candidates if each.file_bytes > fast.best.file_bytes)


def test_the_context_doubles_for_as_long_as_it_fits():
    best = plan(quantize="q8_0", min_throughput=1).best
    assert plan(on="rtx-4090").best.ctx_size == 32_768
    longer = runcast.predict(best.model, on="rtx-3060", quantize="q8_0", n_gpu_layers=33, ctx_size=2 * best.ctx_size)
    assert (best.fits, best.n_gpu_layers, longer.fits) == (True, 33, False)
    assert best.full_output_tokens_per_second < best.output_tokens_per_second
    assert plan(quantize="q8_0", ctx_size=1024).best.ctx_size == 1024


def test_a_slow_machine_still_gets_the_usual_type_unless_a_speed_was_asked_for(cli):
    unasked = plan(on="raspberry-pi-5")
    assert unasked.best.quantize == "q4_k_m"
    assert "no quantisation is sure to reach" in unasked.notes[0]
    result = cli("plan", "llama-3.1-8b", "--on", "raspberry-pi-5", "--engine", "llama.cpp", "--max-per-token", "50ms")
    assert result.status == 1
    assert "Nothing meets the limits" in result.stdout


def test_where_nothing_fits_the_reason_has_the_sizes():
    found = plan("deepseek-v3", "m4-pro")
    assert found.best is None
    assert found.reason.startswith("Nothing fits: even deepseek-v3 in iq2_m needs")


def test_without_a_model_it_lists_the_presets_that_fit(cli):
    small, large = (json.loads(cli("plan", "--on", on, "--json").stdout) for on in ("m4-16gb", "m4-max-128gb"))
    names = [{each["model"] for each in found["choices"]} for found in (small, large)]
    assert "llama-3.1-8b" in names[0] < names[1]
    assert "llama-3.3-70b" in names[1] - names[0]
    assert "deepseek-v3" not in names[1]
    assert all(each["fits"] and each["file_bytes"] < 16 * 2**30 for each in small["choices"])


def test_mlx_gets_its_own_command():
    best = plan(on="m4-pro", engine="mlx", cache_type="q8_0").best
    assert shlex.split(best.command)[:5] == ["mlx_lm.generate", "--model", "MODEL", "--kv-bits", "8"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rate": 5}, "serving engine"),
        ({"global_batch": 8}, "takes no global_batch"),
        ({"model": None, "engine": "vllm"}, "needs a model"),
        ({"engine": "mlx"}, "Apple"),
    ],
)
def test_a_question_that_has_no_plan_names_its_cause(options, cause):
    with pytest.raises(RuncastError, match=cause):
        plan(**options)
