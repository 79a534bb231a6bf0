"""The real configs of today's models: their weights and their cache, against sums over the configs' own figures."""

import json
import shutil
from math import prod

import pytest

import runcast
from runcast.base.errors import RuncastError
from runcast.jobs.simulate import parse_serving_jobs
from runcast.sources.workloads.loading import load_workload
from runcast.sources.workloads.windows import attention_windows
from runcast.step.serving import serving_of
from runcast.trace.workload_options import Options

BF16, FP8, INT4, MXFP4, NVFP4 = 2, 1, 0.5 + 2 / 32, 0.5 + 1 / 32, 0.5 + 1 / 16
# The bytes of a weight in the routed experts, or in a dense model's MLP.
STORED = {
    "MiniMaxAI--MiniMax-M2.5": FP8,
    "Qwen--Qwen3-Next-80B-A3B": BF16,
    "Qwen--Qwen3.5-122B-A10B": BF16,
    "Qwen--Qwen3.5-27B": BF16,
    "Qwen--Qwen3.5-35B-A3B": BF16,
    "Qwen--Qwen3.5-397B-A17B": BF16,
    "deepseek-ai--DeepSeek-V3.2": FP8,
    "deepseek-ai--DeepSeek-V4-Flash": MXFP4,
    "deepseek-ai--DeepSeek-V4-Pro": MXFP4,
    "google--gemma-4-26B-A4B": BF16,
    "moonshotai--Kimi-K2-Instruct": FP8,
    "moonshotai--Kimi-K2.5": INT4,
    "nvidia--DeepSeek-V3.2-NVFP4": NVFP4,
    "nvidia--DeepSeek-V4-Flash-NVFP4": NVFP4,
    "nvidia--GLM-5-NVFP4": NVFP4,
    "nvidia--Gemma-4-31B-IT-NVFP4": NVFP4,
    "nvidia--Kimi-K2.5-NVFP4": NVFP4,
    "nvidia--Llama-3.1-70B-Instruct-FP8": FP8,
    "nvidia--MiniMax-M2.5-NVFP4": NVFP4,
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": BF16,
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4": NVFP4,
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8": FP8,
    "nvidia--NVIDIA-Nemotron-3-Ultra-550B-A55B-NVFP4": NVFP4,
    "nvidia--Qwen3.5-397B-A17B-NVFP4": NVFP4,
    "nvidia--Qwen3.6-27B-NVFP4": NVFP4,
    "nvidia--Qwen3.6-35B-A3B-NVFP4": NVFP4,
    "zai-org--GLM-5": BF16,
    "zai-org--GLM-5-FP8": FP8,
    "zai-org--GLM-5.2": BF16,
    "zai-org--GLM-5.3-Flash": FP8,
}
NOT_IN_TRANSFORMERS = {"MiniMaxAI--MiniMax-M3": "has no model type", "moonshotai--Kimi-K3": "trust-remote-code"}
PRESETS = {
    "qwen3-next-80b-a3b": "Qwen--Qwen3-Next-80B-A3B",
    "qwen3.5-27b": "Qwen--Qwen3.5-27B",
    "qwen3.5-35b-a3b": "Qwen--Qwen3.5-35B-A3B",
    "qwen3.5-122b-a10b": "Qwen--Qwen3.5-122B-A10B",
    "qwen3.5-397b-a17b": "Qwen--Qwen3.5-397B-A17B",
    "nemotron-3-nano-30b-a3b": "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "nemotron-3-super-120b-a12b": "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8",
    "gemma-4-26b-a4b": "google--gemma-4-26B-A4B",
    "gemma-4-31b": "nvidia--Gemma-4-31B-IT-NVFP4",
    "glm-5": "zai-org--GLM-5",
    "deepseek-v3.2": "deepseek-ai--DeepSeek-V3.2",
    "deepseek-v4-flash": "deepseek-ai--DeepSeek-V4-Flash",
    "deepseek-v4-pro": "deepseek-ai--DeepSeek-V4-Pro",
    "kimi-k2": "moonshotai--Kimi-K2-Instruct",
}
LAYERS = {"gemma4_text": 6, "nemotron_h": 8}  # that it takes to meet each kind, where four do not


def first_layers(source, folder):
    """Writes the config with few layers. Returns the figures of its language model."""
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    config = json.loads((source / "config.json").read_text())
    text = config.get("text_config", config)
    layers, kept = text.get("num_hidden_layers") or len(text["layers_block_type"]), LAYERS.get(text["model_type"], 4)
    for key, value in text.items():
        if (isinstance(value, list) or key.endswith("pattern")) and value and len(value) >= layers:
            text[key] = value[:kept]
    text["num_hidden_layers"] = kept
    (folder / "config.json").write_text(json.dumps(config))
    return text


def layer_kinds(text):
    letters = {"M": "mamba", "E": "moe", "*": "full_attention"}
    kinds = text.get("layer_types") or text.get("layers_block_type") or text.get("hybrid_override_pattern")
    if not kinds and "full_attention_interval" in text:
        kinds = ["linear_attention"] * 3 + ["full_attention"]
    return [letters.get(kind, kind) for kind in kinds or ["full_attention"] * text["num_hidden_layers"]]


def token_bytes(text, layer, kind):
    """That the layer keeps in bf16 for each token of a long context."""
    index_bytes = text["index_head_dim"] + 4 if "index_head_dim" in text else 0
    if "compress_ratios" in text:
        ratio = text["compress_ratios"][layer]
        return (2 * text["head_dim"] + (index_bytes if ratio == 4 else 0)) / ratio if ratio else 0
    if kind in ("linear_attention", "sliding_attention", "mamba", "moe"):
        return 0
    if "kv_lora_rank" in text:
        is_shared = "indexer_types" in text and text["indexer_types"][layer] == "shared"
        own_index_bytes = 0 if is_shared else index_bytes / text.get("index_kpool", 1)
        return 2 * (text["kv_lora_rank"] + text["qk_rope_head_dim"]) + own_index_bytes
    heads = text.get("num_global_key_value_heads") or text["num_key_value_heads"]
    return 2 * 2 * heads * (text.get("global_head_dim") or text.get("head_dim") or 128)


def state_bytes(text, kind):
    """An fp32 state, and the last four inputs of the convolution in bf16."""
    if kind == "mamba":
        inner = text["mamba_num_heads"] * text["mamba_head_dim"]
        return 4 * inner * text["ssm_state_size"] + 8 * (inner + 2 * text["n_groups"] * text["ssm_state_size"])
    if kind != "linear_attention":
        return 0
    if "linear_attn_config" in text:
        inner = text["linear_attn_config"]["num_heads"] * 128
        return 4 * inner * 128 + 8 * 3 * inner
    values, keys = text["linear_num_value_heads"] * 128, text["linear_num_key_heads"] * 128
    return 4 * values * 128 + 8 * (values + 2 * keys)


def routed_weights(text, kinds):
    experts = text.get("n_routed_experts") or text.get("num_experts") or text.get("num_local_experts") or 0
    width = text.get("moe_intermediate_size") or text["intermediate_size"]
    if "moe" in kinds:  # Nemotron's have no gate
        return kinds.count("moe") * experts * 2 * width * (text.get("moe_latent_size") or text["hidden_size"])
    return (len(kinds) - text.get("first_k_dense_replace", 0)) * experts * 3 * width * text["hidden_size"]


@pytest.mark.parametrize("name", STORED)
def test_a_config_gives_the_weights_and_the_cache_of_its_figures(shared_data, tmp_path, name):
    text = first_layers(shared_data / "configs" / name, tmp_path / "model")
    profile = runcast.profile(tmp_path / "model", mode="generate", batch=2, seq=8, new_tokens=2)
    (job,), _ = parse_serving_jobs(profile, "b200", {"concurrency": 1})
    model, kinds = serving_of(job).model, layer_kinds(text)
    assert not model.reference_layers
    cached_bytes = sum(block.cached_bytes(1) for block in model.blocks if not block.kept_tokens)
    assert cached_bytes == sum(token_bytes(text, layer, kind) for layer, kind in enumerate(kinds)) > 0
    assert model.state_bytes == sum(state_bytes(text, kind) for kind in kinds)

    # A token's activations are some dozens of hidden states. No cast of a weight, or copy of a state, is among them.
    assert model.activation_bytes < 50 * 2 * text["hidden_size"]

    routed = routed_weights(text, kinds)
    experts_bytes = sum(block.experts_bytes for block in model.blocks)
    assert experts_bytes == pytest.approx(routed * STORED[name], rel=0.002)
    # Embeddings keep 16 bits. What is left is stored like the experts or wider, and a few vectors are in fp32.
    embeddings = text["vocab_size"] * text["hidden_size"]
    others = profile.params - routed - embeddings
    others_bytes = sum(block.weights_bytes for block in model.blocks) - experts_bytes - 2 * embeddings
    assert 0.999 * STORED[name] * others <= others_bytes <= 2.02 * others


@pytest.mark.parametrize("name", NOT_IN_TRANSFORMERS)
def test_a_config_that_transformers_cannot_build_is_refused(shared_data, name):
    with pytest.raises(RuncastError, match=NOT_IN_TRANSFORMERS[name]):
        runcast.profile(shared_data / "configs" / name)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_is_the_published_language_model(shared_data, preset):
    def described(model):
        decoder = load_workload(model, options=Options(), weights=False).module.get_decoder()
        shapes = {name: prod(each.shape) for name, each in decoder.named_parameters()}
        chosen = [vars(part)["top_k"] for part in decoder.modules() if "top_k" in vars(part)]
        return shapes, chosen, attention_windows(decoder), decoder.config.max_position_embeddings

    assert described(preset) == described(shared_data / "configs" / PRESETS[preset])
