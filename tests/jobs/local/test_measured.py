import json

import pytest

import runcast
from runcast import RuncastError

RUN = {
    **{"build_commit": "abc1234", "build_number": 9000, "cpu_info": "AMD Ryzen 9 7950X 16-Core Processor"},
    **{"gpu_info": "NVIDIA GeForce RTX 4090", "backends": "CUDA", "model_filename": "own.gguf"},
    **{"model_type": "llama 8B Q4_K - Medium", "model_size": 4_912_898_048, "model_n_params": 8_030_261_248},
    **{"n_batch": 2048, "n_ubatch": 512, "n_threads": 16, "type_k": "f16", "type_v": "f16", "n_gpu_layers": 99},
    **{"flash_attn": True, "n_depth": 0, "test_time": "2027-01-04T12:00:00Z"},
}


@pytest.fixture
def bench(tmp_path):
    """A prompt of 512 tokens at 4,000 a second, and 128 new ones at 80."""

    def write(**changes):
        runs = [
            RUN | {"n_prompt": prompt, "n_gen": new, "avg_ts": rate, "avg_ns": round(1e9 * (prompt + new) / rate)}
            for prompt, new, rate in ((512, 0, 4000.0), (0, 128, 80.0))
        ]
        path = tmp_path / "bench.json"
        path.write_text(json.dumps([run | {"samples_ns": [run["avg_ns"]]} | changes for run in runs]))
        return path

    return write


def predict(on="rtx-4090", model="llama-3.1-8b", **options):
    return runcast.predict(model, on=on, engine="llama.cpp", **options)


def test_the_measured_runs_are_given_back_and_the_interval_narrows(bench):
    assert predict(measured=bench()).prompt_tokens_per_second == pytest.approx(4000)
    corrected, plain = predict(measured=bench(), seq=1, new_tokens=129), predict(seq=1, new_tokens=129)
    assert corrected.output_tokens_per_second == pytest.approx(80)
    widths = [each.high_output_tokens_per_second / each.low_output_tokens_per_second for each in (corrected, plain)]
    assert widths[0] < widths[1]


def test_they_carry_to_another_type_and_to_a_plan_but_not_to_another_machine_or_split(bench):
    ratio = 80 / predict(seq=1, new_tokens=129).output_tokens_per_second
    own, other = predict("rtx-4090,m4-pro", measured=bench(), quantize="q8_0")
    expected = ratio * predict(quantize="q8_0").output_tokens_per_second
    assert own.output_tokens_per_second == pytest.approx(expected, rel=0.01)
    assert other == predict("m4-pro", quantize="q8_0")
    assert predict(measured=bench(), n_gpu_layers=8).seconds == predict(n_gpu_layers=8).seconds
    planned = runcast.plan("llama-3.1-8b", on="rtx-4090", engine="llama.cpp", measured=bench()).best
    assert planned.output_tokens_per_second == pytest.approx(expected, rel=0.01)


def test_a_file_from_another_machine_is_refused_until_its_device_is_named(bench):
    with pytest.raises(RuncastError, match=r"RTX 4090.*none of the devices"):
        predict("rtx-3090", measured=bench())
    assert predict("rtx-3090", measured={"rtx-3090": bench()}).prompt_tokens_per_second == pytest.approx(4000)


def test_runs_of_another_model_or_with_an_unpriced_setting_are_refused(bench):
    with pytest.raises(RuncastError, match="8,030,261,248 parameters"):
        predict(model="qwen3-14b", measured=bench())
    with pytest.raises(RuncastError, match="--no-kv-offload"):
        predict(measured=bench(no_kv_offload=True))
