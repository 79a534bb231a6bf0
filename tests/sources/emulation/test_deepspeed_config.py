import base64
import json

import pytest

from runcast.sources.emulation.libraries.deepspeed.config import DeepSpeedConfigError, read_config
from runcast.sources.emulation.libraries.deepspeed.priced_as import job_options_of, refusal_of

TOTAL, MICRO, ACCUMULATE = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({TOTAL: 64}, (64, 8, 1)),
        ({MICRO: 2}, (16, 2, 1)),
        ({TOTAL: 64, MICRO: 2}, (64, 2, 4)),
        ({TOTAL: 64, ACCUMULATE: 2}, (64, 4, 2)),
        ({MICRO: 3, ACCUMULATE: 5}, (120, 3, 5)),
        ({TOTAL: 1.28e2, MICRO: "2", ACCUMULATE: 8}, (128, 2, 8)),
    ],
)
def test_two_batch_sizes_settle_the_third(settings, sizes):
    assert read_config(settings).batch_sizes(gpus=8) == sizes


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({TOTAL: 64, MICRO: 2, ACCUMULATE: 2}, "on 8 GPUs, makes 32. Change the config, or --gpus"),
        ({TOTAL: 4}, "train_batch_size is 4"),
        ({ACCUMULATE: 2}, "needs train_batch_size or"),
        ({MICRO: "auto"}, "only the Trainer and accelerate fill in"),
        ({MICRO: 0}, "must be 1 or more"),
        ({MICRO: "many"}, "must be a number, not 'many'"),
        ({MICRO: 1, "zero_optimization": {"stage": 4}}, "must be 0 to 3"),
        ({MICRO: 1, "bf16": {"enabled": True}, "fp16": {"enabled": True}}, "both bf16 and fp16"),
        ({MICRO: 1, "bf16": {"enabled": "maybe"}}, "bf16.enabled .* must be true or false"),
        ({MICRO: 1, "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "gpu"}}}, "not 'gpu'"),
    ],
)
def test_a_config_that_deepspeed_would_reject_is_told_why(settings, words):
    config = read_config(settings)
    with pytest.raises(DeepSpeedConfigError, match=words):
        _ = config.batch_sizes(gpus=8), job_options_of(config, gpus=8)


@pytest.mark.parametrize(
    ("settings", "gpus", "options"),
    [
        ({"zero_optimization": True}, 8, {"shard": "zero1"}),
        ({"zero_optimization": {"stage": 1}}, 1, {}),
        ({"zero_optimization": {"stage": "auto"}}, 8, {}),
        ({"zero_optimization": {"stage": 0, "offload_optimizer": {"device": "cpu"}}}, 8, {}),
        ({"zero_optimization": {"stage": 2, "cpu_offload": True}}, 8, {"shard": "zero2", "offload": "optimizer"}),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, 8, {"shard": "zero2"}),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "none"}}}, 8, {"shard": "zero3"}),
        ({"zero_optimization": {"stage": 3, "mics_shard_size": 4}}, 8, {"shard": "zero3", "shard_group": 4}),
        ({"bfloat16": {"enabled": "true"}, "data_types": {"grad_accum_dtype": "fp32"}}, 8, {"fp32_gradients": True}),
    ],
)
def test_a_config_comes_to_the_options_of_predict(settings, gpus, options):
    assert job_options_of(read_config(settings), gpus) == {"framework": "deepspeed", **options}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "nvme"}}}, "NVMe"),
        ({"tensor_parallel": {"autotp_size": 2}}, "tensor parallelism"),
        ({"sequence_parallel_size": 2}, "sequence parallelism"),
        ({"expert_parallel": {"autoep_size": 8}}, "expert parallelism"),
        ({"hybrid_engine": {"enabled": True}}, "hybrid engine"),
    ],
)
def test_settings_that_cannot_be_priced_are_named(settings, words):
    assert words in refusal_of(read_config(settings))


def test_a_config_is_read_from_a_file_as_windows_saves_it_or_from_base64(tmp_path):
    text = json.dumps({"zero_optimization": {"stage": 3}}, indent=2)
    (tmp_path / "zero.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_config(tmp_path / "zero.json").stage == 3
    assert read_config(base64.urlsafe_b64encode(text.encode()).decode()).stage == 3


@pytest.mark.parametrize(("text", "words"), [(None, "No such file"), ("{", "not valid JSON"), ("[]", "a JSON object")])
def test_a_file_that_is_no_config_is_named(tmp_path, text, words):
    if text:
        (tmp_path / "zero.json").write_text(text)
    with pytest.raises(DeepSpeedConfigError, match=f"zero.json .*{words}"):
        read_config(tmp_path / "zero.json")
