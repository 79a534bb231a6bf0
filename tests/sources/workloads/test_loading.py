import json
import socket
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn

from runcast.base.errors import RuncastError
from runcast.sources.workloads.loading import load_workload
from runcast.sources.workloads.presets import PRESETS
from runcast.trace.workload_options import Options

TINY_GPT2 = {"model_type": "gpt2", "n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 50, "n_positions": 32}


def load(model, *inputs, weights=False, **options):
    return load_workload(model, *inputs, options=Options(**options), weights=weights)


def params(workload):
    return sum(weight.numel() for weight in workload.module.parameters())


@pytest.fixture
def config(tmp_path):
    def write(**changes):
        (tmp_path / "config.json").write_text(json.dumps(TINY_GPT2 | changes))
        return tmp_path / "config.json"

    return write


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("alexnet", 61_100_840),
        ("ResNet50", 25_557_032),
        ("mobilenet_v2", 3_504_872),
        ("ViT-B/16", 86_567_656),
        ("gpt2", 124_439_808),
        ("t5", 60_506_624),
        ("whisper-tiny", 37_760_640),
        ("llama-3.1-8b", 8_030_261_248),
        ("Llama 3.1 70B", 70_553_706_496),
        ("qwen2.5-14b", 14_770_033_664),
        ("mixtral", 46_702_792_704),
    ],
)
def test_presets_have_their_published_sizes_and_no_weights(name, published):
    workload = load(name)
    assert params(workload) == published
    assert all(weight.is_meta for weight in workload.module.parameters())
    assert workload.name in PRESETS


def test_listing_presets_and_options_imports_no_torch():
    code = "import sys, runcast.cli.flags; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_small_buffers_keep_their_values_without_weights():
    assert load("bert-base").module.bert.embeddings.position_ids[0, :3].tolist() == [0, 1, 2]


def test_dtype_defaults_to_the_models_own(config):
    assert load(config(torch_dtype="bfloat16")).options.dtype == "bf16"
    assert load(config()).options.dtype == "fp32"
    mixed = load(config(dtype="bfloat16"), dtype="amp-fp16")
    assert {weight.dtype for weight in mixed.module.parameters()} == {torch.float32}


def test_class_comes_from_architectures_unless_task_names_a_head(config):
    path = config(architectures=["GPT2ForSequenceClassification"])
    assert type(load(path.parent).module).__name__ == "GPT2ForSequenceClassification"
    assert type(load(path, task="text-generation").module).__name__ == "GPT2LMHeadModel"
    assert type(load(path, task="base").module).__name__ == "GPT2Model"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_saved_on_windows_gives_the_same_model(config, tmp_path, encoding):
    saved = tmp_path / "windows.json"
    saved.write_text(json.dumps(TINY_GPT2, indent=1), encoding=encoding, newline="\r\n")
    assert params(load(saved)) == params(load(config()))


def test_a_quantised_config_sets_quantize_and_says_so(config):
    workload = load(config(quantization_config={"quant_method": "awq", "bits": 4}))
    assert workload.options.quantize == "int4"
    assert "int4" in workload.notes[-1]


def test_a_config_cannot_bring_in_a_kernel_package(config):
    assert load(config(attn_implementation="eager")).options.attention == "eager"
    workload = load(config(attn_implementation="some/kernel", experts_implementation="some/kernel"))
    assert workload.options.attention == "sdpa"
    assert workload.module.config._experts_implementation != "some/kernel"


def test_random_weights_repeat_and_leave_the_random_state_alone(config):
    state = torch.get_rng_state()
    first, second = (load(config(), weights=True).module.lm_head.weight for _ in range(2))
    assert torch.equal(first, second)
    assert first.std() > 0
    assert torch.equal(state, torch.get_rng_state())


def test_remote_code_runs_only_when_trusted(config, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    ran = tmp_path / "ran"
    (tmp_path / "own.py").write_text(
        f"from transformers import GPT2Config, GPT2LMHeadModel\nopen({str(ran)!r}, 'w').close()\n"
        "class OwnConfig(GPT2Config):\n    model_type = 'own'\n"
        "class OwnModel(GPT2LMHeadModel):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    path = config(model_type="own", architectures=["OwnModel"], auto_map=classes)
    with pytest.raises(RuncastError, match="--trust-remote-code"):
        load(path)
    assert not ran.exists()
    assert type(load(path, trust_remote_code=True).module).__name__ == "OwnModel"


def test_timm_models_take_their_own_or_the_given_image_size():
    assert load("timm:test_resnet").args[0].shape == (1, 3, 160, 160)
    workload = load("timm:test_vit", image_size=64, batch=2, weights=True)
    assert workload.module(*workload.args).shape == (2, 1000)


@pytest.mark.parametrize("name", ["tresnet_m", "csatv2"])
def test_a_timm_model_that_folds_pixels_into_channels_still_takes_three(name):
    assert load(f"timm:{name}").args[0].shape[1] == 3


def test_a_timm_config_names_its_architecture(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "test_resnet", "num_classes": 7}))
    assert load(tmp_path).module.fc.out_features == 7


def test_hub_id_needs_only_its_config(need):
    try:
        workload = load("distilbert/distilgpt2")
    except RuncastError as error:
        need("cannot reach" not in str(error), "the Hugging Face Hub")
        raise
    assert params(workload) == 81_912_576


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_without_a_network_the_error_comes_at_once(monkeypatch, tmp_path, closed_port):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{closed_port}")
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", f"http://127.0.0.1:{closed_port}/{{repo_id}}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("time.sleep", lambda seconds: pytest.fail("waits to try again"))
    with pytest.raises(RuncastError, match="cannot reach Hugging Face"):
        load("someone/some-model")
    with pytest.raises(RuncastError, match=r"unknown model .*Did you mean llama-3\.1-8b"):
        load("lama-3.1-8b")


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"model_type": None}, {}, 'no "model_type"'),
        ({"model_type": "gpt-2"}, {}, "Did you mean gpt2"),
        ({"n_layer": "two"}, {}, '"n_layer" must be a whole number'),
        ({"n_layer": 10**9}, {}, "limit of 10,000 layers"),
        ({"n_head": 3}, {}, "cannot build .*divisible"),
        ({"architectures": ["Nonesuch"]}, {}, "Pass --task"),
        ({}, {"task": "ctc"}, "no head for the task"),
        ({}, {"seq": 33}, "limit of 32 positions"),
        ({}, {"mode": "generate", "seq": 30, "new_tokens": 4}, "limit of 32 positions"),
        ({}, {"mode": "generate", "task": "base"}, "no generate"),
        ({"model_type": "t5", "num_decoder_layers": 10**6}, {}, "limit of 10,000 layers"),
        ({"model_type": "resnet", "depths": [1, 10**6, 1, 1]}, {}, "limit of 10,000 layers"),
        ({"model_type": "efficientnet", "num_block_repeats": [10**6]}, {}, "limit of 10,000 layers"),
        ({"model_type": "perceiver", "num_self_attends_per_block": 10**6}, {}, "limit of 10,000 layers"),
        ({"text_config": {"num_hidden_layers": 10**9}}, {}, "limit of 10,000 layers"),
        ({}, {"batch": 10**12}, "over the limit"),
        ({}, {"quantize": "int4", "weights": True}, "what-if"),
        ({}, {"image_size": 224}, "image_size does not apply"),
    ],
)
def test_bad_configs_and_options_name_the_cause(config, changes, options, message):
    with pytest.raises(RuncastError, match=message):
        load(config(**changes), **options)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("missing.json", "no such file"),
        ("", "unknown model"),
        ("not a model!", "unknown model"),
        ("timm:resnet5O", "Did you mean resnet50"),
        (len, "not builtin_function"),
        (nn.Linear(2, 2), "cannot infer inputs for Linear"),
    ],
)
def test_bad_models_name_the_cause(model, message):
    with pytest.raises(RuncastError, match=message):
        load(model)


def test_weights_that_cannot_fit_are_refused_before_they_are_made(config):
    with pytest.raises(RuncastError, match="for its weights"):
        load(config(n_embd=2**20), weights=True)
