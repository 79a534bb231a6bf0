"""llama.cpp and MLX through `predict`. Expected values come from datasheets and from the models' shapes."""

import json
import shlex
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import runcast
from runcast import RuncastError
from runcast.base.options import options_of
from runcast.hardware.catalogue import find_device
from runcast.jobs.local.parsing import LOCAL_OPTIONS
from runcast.jobs.parsing import STEP_OPTIONS
from runcast.jobs.planning.limits import Limits
from runcast.jobs.planning.serving_options import ServingSearch
from runcast.jobs.simulate import SERVING_OPTIONS
from runcast.runtimes.local.generation import Generation, generation_shapes
from runcast.trace.workload_options import Options

DENSE, EXPERTS = "llama-3.1-8b", "qwen3-30b-a3b"


def predict(model=DENSE, on="rtx-4090", engine="llama.cpp", **options):
    return runcast.predict(model, on=on, engine=engine, **options)


@pytest.mark.parametrize("on", ["m1", "m4-pro", "rtx-4090", "ryzen-ai-max-395", "ryzen-9-7950x", "raspberry-pi-5"])
def test_a_dense_model_generates_below_the_memorys_limit_and_not_far_below(on):
    prediction = predict(on=on, quantize="q8_0", seq=8)
    read_bytes = (8_030_261_248 - 128_256 * 4096) * 34 / 32  # all but the embedding, in blocks of 32 with a scale
    limit = find_device(on).memory_bytes_per_second / read_bytes
    assert 0.45 * limit < prediction.output_tokens_per_second < limit
    assert prediction.low_output_tokens_per_second < prediction.output_tokens_per_second
    assert prediction.output_tokens_per_second < prediction.high_output_tokens_per_second
    assert prediction.seconds == pytest.approx(prediction.prefill_seconds + 127 * prediction.decode_step_seconds)
    assert sum(prediction.token_seconds.values()) == pytest.approx(prediction.decode_step_seconds)


def test_a_token_reads_only_the_experts_that_it_chose():
    sparse, dense = (predict(model, "m4-max-128gb") for model in (EXPERTS, "qwen3-32b"))
    assert sparse.file_bytes == pytest.approx(dense.file_bytes, rel=0.1)
    assert 3 < sparse.output_tokens_per_second / dense.output_tokens_per_second < 32.8 / 3.3


def test_depth_costs_at_least_the_reading_of_the_cache_and_a_narrow_cache_is_smaller():
    shallow, deep = (predict(seq=1, new_tokens=2, depth=depth) for depth in (0, 65_533))
    cache_bytes = 65_536 * 32 * 2 * 8 * 128 * 2
    assert deep.buffers[0].cache_bytes == cache_bytes
    assert deep.decode_step_seconds - shallow.decode_step_seconds > cache_bytes / 1008e9
    narrow = predict(seq=1, new_tokens=2, depth=65_533, cache_type="Q8_0")
    assert narrow.buffers[0].cache_bytes == cache_bytes * 34 // 64
    assert any("quantised cache" in note for note in narrow.notes)


def test_sequences_share_the_reading_of_the_weights():
    one, eight = (predict(batch=batch, seq=64).output_tokens_per_second for batch in (1, 8))
    assert 2 * one < eight < 8 * one


def test_each_layer_that_stays_on_the_host_slows_generation_and_frees_the_gpu():
    splits = [predict(host="ryzen-9-7950x", n_gpu_layers=layers) for layers in (33, 24, 8, 0)]
    rates, held = [each.output_tokens_per_second for each in splits], [each.buffers[0].model_bytes for each in splits]
    assert (rates, held) == (sorted(set(rates), reverse=True), sorted(set(held), reverse=True))
    assert rates[-1] == pytest.approx(predict(on="ryzen-9-7950x").output_tokens_per_second, rel=0.1)
    # The GPU still multiplies a prompt, with weights that cross PCIe.
    assert predict(on="ryzen-9-7950x").prompt_tokens_per_second < splits[-1].prompt_tokens_per_second
    assert splits[-1].prefill_seconds > splits[-1].buffers[-1].model_bytes * 0.8 / 32e9


def test_what_does_not_fit_the_gpu_leaves_the_fewest_experts_on_the_host():
    fitted = predict(EXPERTS, "rtx-3060")
    assert (fitted.fits, fitted.n_gpu_layers) == (True, 49)
    assert predict(EXPERTS, "rtx-3060", n_cpu_moe=fitted.n_cpu_moe - 1).fits is False
    assert any("--host" in note for note in fitted.notes)
    words = shlex.split(fitted.command)
    assert words[words.index("--n-cpu-moe") + 1] == str(fitted.n_cpu_moe)


def test_a_host_with_too_little_memory_does_not_fit():
    fits = [predict("llama-3.3-70b", "rtx-3060", host=f"ryzen-9-7950x-{size}gb").fits for size in (16, 64)]
    assert fits == [False, True]


def test_a_macs_gpu_takes_only_its_share_of_the_memory():
    on_gpu = predict(EXPERTS, "m4-pro-24gb", n_gpu_layers=99)
    assert on_gpu.peak_memory_bytes < 24 * 2**30
    assert on_gpu.fits is False
    assert predict(EXPERTS, "m4-pro-48gb", n_gpu_layers=99).fits is True
    assert predict(EXPERTS, "m4-16gb").fits is False


def test_several_gpus_hold_a_share_each_and_overlap_only_a_prompt():
    one, two = (predict(gpus=gpus, seq=8192) for gpus in (1, 2))
    assert [use.memory for use in two.buffers] == ["GPU 0", "GPU 1", "host"]
    assert sum(use.model_bytes for use in two.buffers) == sum(use.model_bytes for use in one.buffers)
    assert 0.9 < two.output_tokens_per_second / one.output_tokens_per_second < 1
    assert 1.5 < two.prompt_tokens_per_second / one.prompt_tokens_per_second < 2


def test_threads_speed_up_a_prompt_until_the_cores_run_out():
    one, all_cores, twice = (predict(on="ryzen-9-7950x", threads=count).prefill_seconds for count in (1, 16, 32))
    assert 8 < one / all_cores <= 16
    assert twice > all_cores


def test_weights_and_settings_that_only_one_engine_has_choose_it():
    asked = [{"quantize": "Q4_K_M"}, {"quantize": "8b-instruct-q4_K_M"}, {"quantize": "4bit"}, {"threads": 4}]
    engines = [runcast.predict(DENSE, on="m4-pro", **options).engine for options in asked]
    assert engines == ["llama.cpp", "llama.cpp", "mlx", "llama.cpp"]


def test_no_setting_that_chooses_llama_cpp_has_the_name_of_another_option():
    others = options_of(Options, Limits, ServingSearch, *STEP_OPTIONS, *SERVING_OPTIONS)
    assert others.keys() & set(LOCAL_OPTIONS) == set()


def test_mlx_is_refused_only_on_the_devices_that_lack_it():
    mac, card = predict(on="m4-pro,rtx-4090", engine="mlx")
    assert (mac.quantize, mac.command) == ("mlx-4bit", "mlx_lm.server --model MODEL")
    assert mac.buffers[0].model_bytes == pytest.approx(8_030_261_248 * 4.5 / 8, rel=0.002)
    assert "Apple" in card.error


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mode": "train"}, 'no mode "train"'),
        ({"tp": 2}, "Give gpus instead"),
        ({"quantize": "q9"}, "names no type"),
        ({"n_gpu_layers": -1}, "at least 0"),
        ({"ctx_size": 256}, "640 tokens"),
        ({"batch": 257}, "limit of 256"),
        ({"seq": 2**25}, "over the limit"),
        ({"host": "rtx-3060"}, "one CPU"),
        ({"on": "m4-pro", "host": "ryzen-9-7950x"}, "a CPU of its own"),
        ({"backend": "metal"}, "cuda or vulkan"),
        ({"on": "m4-pro", "gpus": 2}, "no room"),
        ({"on": "m4-pro", "engine": "mlx", "threads": 2}, "is for llama.cpp"),
        ({"engine": "vllm", "threads": 2}, "is for llama.cpp or MLX"),
        ({"engine_version": "0.11.0"}, "like b7941"),
        ({"cache_type": "q8_0", "flash_attn": False}, "needs flash attention"),
        ({"flash_attention": False}, "Give flash_attn instead"),
        ({"measured_seconds": {"rtx-4090": 1}}, "llama-bench"),
    ],
)
def test_a_setting_that_cannot_hold_names_its_cause(options, cause):
    with pytest.raises(RuncastError, match=cause):
        predict(**options)


def test_other_commands_refuse_a_local_engine():
    with pytest.raises(RuncastError, match="runcast predict"):
        runcast.advise(DENSE, on="l4", engine="llama.cpp")


def test_this_machine_answers_without_a_calibration():
    prediction = predict("qwen2.5-0.5b", "local")
    assert (prediction.device, prediction.fits) == ("local", True)


@given(st.integers(1, 8), st.integers(0, 5000), st.integers(1, 20_000), st.integers(1, 3000), st.integers(1, 4096))
def test_the_steps_hold_every_token_once(sequences, depth, prompt_tokens, new_tokens, ubatch_size):
    shapes = generation_shapes(Generation(sequences, depth, prompt_tokens, new_tokens), ubatch_size, 1)
    assert sum(each.repeats * each.prefill_tokens for each in shapes) == pytest.approx(sequences * prompt_tokens)
    assert sum(each.repeats * each.num_decodes for each in shapes) == pytest.approx(sequences * max(new_tokens - 1, 1))
    assert sum("logits" in each.parts for each in shapes if each.prefills) == 1


def test_a_model_that_does_not_fit_gets_no_speed_in_the_terminal(cli):
    result = cli("predict", EXPERTS, "--quantize", "q4_k_m", "--on", "raspberry-pi-5")
    assert " does not fit on " in result.stdout
    assert "tokens/s (" not in result.stdout


def test_a_second_question_about_a_config_loads_no_torch(tmp_path):
    config = {"model_type": "llama", "hidden_size": 512, "num_attention_heads": 4, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    program = "import sys, runcast; runcast.{}; print('torch' in sys.modules)"
    questions = [
        "predict('config.json', on='m1', quantize='q4_k_m')",
        "predict('config.json', on='m4-max', engine='mlx', seq=900, batch=3)",
        "plan('config.json', on='rtx-3060', engine='llama.cpp')",
        "plan(on='raspberry-pi-5')",
    ]
    loaded = [
        subprocess.run(
            [sys.executable, "-c", program.format(each)], cwd=tmp_path, capture_output=True, text=True
        ).stdout
        for each in questions
    ]
    assert loaded == ["True\n", "False\n", "False\n", "False\n"]


def test_pytorch_has_only_the_gpus_share_of_unified_memory():
    prediction = runcast.predict("alexnet", on="ryzen-ai-max-395-128gb")
    assert prediction.device_memory_bytes == 96 * 2**30
