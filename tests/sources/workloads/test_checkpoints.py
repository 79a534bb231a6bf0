import json
from types import SimpleNamespace

import pytest

import runcast
from runcast.base.errors import RuncastError
from runcast.sources.workloads.loading import load_workload
from runcast.trace.summary import trace_of
from runcast.trace.trace import Window
from runcast.trace.workload_options import Options

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
MIXTRAL = {"model_type": "mixtral", "num_hidden_layers": 1, "vocab_size": 300, **SIZES}
GEMMA = {"model_type": "gemma3_text", "num_hidden_layers": 2, "vocab_size": 300, "head_dim": 16, **SIZES}
ATTENTION, EXPERTS = {"q_proj", "k_proj", "v_proj", "o_proj"}, {"gate_up_proj", "down_proj"}
ALL = ATTENTION | EXPERTS


def tensors(bits, kind, targets=("Linear",), **more):
    return {"targets": list(targets), "weights": {"num_bits": bits, "type": kind, **more}}


def compressed(*groups, **more):
    return {"quant_method": "compressed-tensors", "config_groups": dict(enumerate(groups)), **more}


@pytest.fixture
def config(tmp_path):
    def write(figures):
        (tmp_path / "config.json").write_text(json.dumps(figures))
        return tmp_path

    return write


def formats(folder, **options):
    workload = load_workload(folder, options=Options(**options))
    return {name.removesuffix(".weight").rpartition(".")[2]: kind for name, kind in workload.formats.items()}


@pytest.mark.parametrize(
    ("scheme", "kind", "layers"),
    [
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, "mxfp4", EXPERTS),
        ({"quant_method": "fp8", "modules_to_not_convert": ["gate", "lm_head"]}, "fp8", ALL),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.0.self_attn.q_proj"]}, "fp8", ALL - {"q_proj"}),
        ({"quant_method": "awq", "bits": 4, "modules_to_not_convert": ["block_sparse_moe"]}, "int4", ATTENTION),
        ({"quant_method": "gptq", "bits": 8, "dynamic": {"-:.*attn.*": {}}}, "int8", EXPERTS),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "llm_int8_skip_modules": None}, "int4", ALL),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*self_attn*"]}, "nvfp4", EXPERTS),
        ({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp8_e4m3"}}}, "fp8", ALL),
        (compressed(tensors(8, "float"), ignore=["lm_head"]), "fp8", ALL),
        (compressed(tensors(4, "int"), ignore=["re:.*self_attn.*"]), "int4", EXPERTS),
        (compressed(tensors(4, "float", group_size=16)), "nvfp4", ALL),
        (compressed(tensors(4, "float", [r"re:.*experts\.\d+\..*"], group_size=32)), "mxfp4", EXPERTS),
    ],
)
def test_a_scheme_names_its_format_and_its_layers(config, scheme, kind, layers):
    assert formats(config(MIXTRAL | {"quantization_config": scheme})) == dict.fromkeys(layers, kind)


def test_groups_of_layers_keep_their_own_formats(config):
    scheme = compressed(tensors(8, "float"), tensors(4, "int", ["re:.*experts.*"]))
    expected = dict.fromkeys(ATTENTION, "fp8") | dict.fromkeys(EXPERTS, "int4")
    assert formats(config(MIXTRAL | {"quantization_config": scheme})) == expected


def test_modelopts_own_file_is_read(config):
    folder = config(MIXTRAL)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8", "exclude_modules": ["mlp"]}}')
    assert formats(folder) == dict.fromkeys(ATTENTION, "fp8")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """hub(files, status) stands in for Hugging Face, which answers with that status for any other file."""
    import huggingface_hub

    def serve(files, status=404):
        def metadata(url, **_):
            if url.rpartition("/")[2] not in files:
                error = OSError(f"status {status}")
                error.response = SimpleNamespace(status_code=status)
                raise error

        def download(model, file):
            (tmp_path / file).write_text(json.dumps(files[file]))
            return tmp_path / file

        monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", metadata)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)

    return serve


def test_modelopts_own_file_is_fetched_by_hub_id(hub):
    hub({"config.json": MIXTRAL})
    assert formats("someone/plain") == {}
    described = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    hub({"config.json": MIXTRAL, "hf_quant_config.json": described})
    assert formats("nvidia/model-NVFP4") == dict.fromkeys(ALL, "nvfp4")
    assert load_workload("nvidia/model-NVFP4", options=Options()).checkpoint.kv_cache_dtype == "fp8"


def test_a_failing_hub_is_not_taken_to_mean_an_unquantised_model(hub):
    hub({"config.json": MIXTRAL}, status=503)
    with pytest.raises(RuncastError, match="cannot reach Hugging Face"):
        formats("nvidia/model-NVFP4")


@pytest.mark.parametrize(
    "figures",
    [
        {"expert_dtype": "fp4", "quantization_config": {"quant_method": "fp8"}},
        {"quantization_config": {"quant_method": "fp8", "expert_dtype": "fp4"}},
        {"quantization_config": {"quant_method": "fp8", "store_dtype": "mxfp4"}},
    ],
)
def test_experts_have_a_type_of_their_own(config, figures):
    assert formats(config(MIXTRAL | figures)) == dict.fromkeys(ATTENTION, "fp8") | dict.fromkeys(EXPERTS, "mxfp4")


def test_layers_that_modelopt_skipped_in_an_fp8_checkpoint_stay_in_fp8(config):
    layers = {"layers.0.ffn.experts": {"quant_algo": "NVFP4"}}
    scheme = {"quant_method": "fp8", "quantized_layers": layers, "ignore": ["*.attn.*"], "expert_dtype": "fp4"}
    expected = dict.fromkeys(ATTENTION, "fp8") | dict.fromkeys(EXPERTS, "nvfp4")
    assert formats(config(MIXTRAL | {"quantization_config": scheme})) == expected


def test_a_head_that_the_scheme_names_is_quantised(config):
    scheme = {"quant_method": "modelopt", "quantized_layers": {"lm_head": {"quant_algo": "W4A16_NVFP4"}}}
    folder = config(MIXTRAL | {"quantization_config": scheme})
    assert formats(folder) == {"lm_head": "nvfp4"}
    assert load_workload(folder, options=Options()).checkpoint.weight_only == ("nvfp4",)


@pytest.mark.parametrize(
    ("scheme", "size"),
    [
        (compressed(tensors(4, "int", group_size=32, symmetric=True)), 0.5 + 2 / 32),
        (compressed(tensors(4, "int", group_size=64, symmetric=False)), 0.5 + 2.5 / 64),
        (compressed(tensors(4, "int", strategy="channel")), 0.5),
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, 0.5 + 2.5 / 32),
        ({"quant_method": "gptq", "bits": 8, "group_size": 32, "sym": True}, 1 + 3 / 32),
        ({"quant_method": "gptq", "bits": 2, "group_size": 64}, 0.25 + 2.25 / 64),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 0.5 + 4 / 64),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, 1 + 1 / 32),
    ],
)
def test_a_weights_size_includes_the_scales_of_its_group(config, scheme, size):
    checkpoint = load_workload(config(MIXTRAL | {"quantization_config": scheme}), options=Options()).checkpoint
    assert list(checkpoint.bytes_per_weight.values()) == [size]


@pytest.mark.parametrize(
    ("figures", "named"),
    [
        ({"quantization_config": {"quant_method": "fp8", "sparsity_config": {"format": "2:4"}}}, "sparsity_config"),
        ({"quantization_config": {"quant_algo": "FP8", "kv_cache_quant_algo": "INT2"}}, "kv_cache_quant_algo"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*": {"bits": 8}}}}, "dynamic"),
        ({"quantization_config": compressed(tensors(8, "float"), tensors(6, "float", ["mlp"]))}, "not understood"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "3-bit"),
        ({"expert_dtype": "fp6"}, "expert_dtype"),
        ({"indexer_cache_dtype": "fp8"}, "indexer_cache_dtype"),
    ],
)
def test_what_may_change_the_cost_and_is_not_read_gets_a_note(config, figures, named):
    assert any(named in note for note in load_workload(config(MIXTRAL | figures), options=Options()).notes)


def test_keys_that_do_not_change_the_cost_get_no_note(config):
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    folder = config(MIXTRAL | {"torch_dtype": "bfloat16", "quantization_config": scheme})
    assert load_workload(folder, options=Options()).notes == ("The config's quantization is taken as fp8.",)


@pytest.mark.parametrize(
    "names",
    [
        {"model_type": "own_name", "architectures": ["MixtralForCausalLM"]},
        {"model_type": "mixtral", "architectures": ["OwnNameForCausalLM"]},
    ],
)
def test_a_known_architecture_under_another_name_is_built_without_its_code(config, names):
    workload = load_workload(config(MIXTRAL | names | {"auto_map": {"AutoConfig": "own.Own"}}), options=Options())
    assert type(workload.module).__name__ == "MixtralForCausalLM"
    assert any("in place of the code that comes with it" in note for note in workload.notes)


def test_dtype_and_quantisation_are_found_under_text_config(config):
    text = GEMMA | {"torch_dtype": "float16", "quantization_config": {"quant_method": "awq", "bits": 4}}
    vision = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    folder = config({"model_type": "gemma3", "text_config": text, "vision_config": vision})
    options = load_workload(folder, options=Options()).options
    assert (options.dtype, options.quantize) == ("fp16", "int4")


def test_quantize_none_gives_the_plain_model_from_a_config_and_from_a_profile(config):
    folder = config(MIXTRAL | {"quantization_config": {"quant_method": "fp8"}})
    stored = runcast.profile(folder, seq=4)
    assert trace_of(stored).options.quantize == "fp8"
    for plain in (runcast.profile(folder, seq=4, quantize="none"), runcast.profile(stored, quantize="none")):
        assert (trace_of(plain).options.quantize, trace_of(plain).options.dtype) == (None, "bf16")


@pytest.mark.parametrize(("width", "dtype"), [(64, "fp32"), (8192, "bf16")])
def test_a_large_rotary_model_with_no_dtype_is_not_taken_as_fp32(config, width, dtype):
    folder = config(MIXTRAL | {"hidden_size": width, "intermediate_size": width})
    assert load_workload(folder, options=Options()).options.dtype == dtype


def test_a_scheme_that_cannot_be_read_is_refused(config):
    with pytest.raises(RuncastError, match="quantization cannot be read"):
        formats(config(MIXTRAL | {"quantization_config": {"quant_method": "fp8", "ignore": ["re:("]}}))


def test_a_saved_profile_keeps_formats_windows_and_the_context_limit(config, tmp_path):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 512}
    scheme = {"quant_method": "fp8", "kv_cache_quant_algo": "FP8"}
    figures = GEMMA | layers | {"max_position_embeddings": 4096, "quantization_config": scheme}
    runcast.profile(config(figures), seq=4).save(tmp_path / "run.json")
    trace = trace_of(runcast.profile(tmp_path / "run.json"))
    assert trace.windows == {"model.layers.0.self_attn": Window(512)}
    assert (trace.max_context, trace.checkpoint.kv_cache_dtype) == (4096, "fp8")
    assert sum(each.quantized == "fp8" for each in trace.parameters) == 2 * 7


@pytest.mark.parametrize(("model", "seq", "encoded"), [("whisper-tiny", None, 1500), ("t5-small", 40, 40)])
def test_an_encoder_decoders_cache_holds_both_kinds_of_keys(model, seq, encoded):
    layers, width = {"whisper-tiny": (4, 384), "t5-small": (6, 512)}[model]
    last = trace_of(runcast.profile(model, mode="generate", seq=seq, new_tokens=3)).segments[-1]
    kept = sum(each.size_bytes for each in last.storages if each.role == "kv_cache" and each.freed == len(last.ops))
    assert kept == layers * 2 * (encoded + 3) * width * 4
