"""A model's GGUF must trace as its config does. The files are made here as llama.cpp's converter makes them."""

import re
from math import inf

import gguf
import pytest
import torch
import transformers

import runcast
from runcast.sources.gguf.architectures import ARCHITECTURES
from runcast.sources.gguf.source import UNQUANTISED_NOTE
from runcast.sources.workloads.naming import Published
from runcast.sources.workloads.presets import PRESETS
from runcast.trace.summary import trace_of


def published(model_type, width, heads, kv_heads, mlp, **figures):
    shape = {"hidden_size": width, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": model_type, "intermediate_size": mlp, **shape, **figures}


def preset(name, **changes):
    left_out = ("quantization_config", "num_hidden_layers", "architectures")
    return {key: value for key, value in PRESETS[name].items() if key not in left_out} | changes


def windows(*slides):
    kinds = ["sliding_attention" if each else "full_attention" for each in slides]
    return {"layer_types": kinds, "num_hidden_layers": len(kinds)}


GRANITE_4 = {
    **{"layer_types": ["mamba", "attention"], "position_embedding_type": "nope", "tie_word_embeddings": True},
    **{"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128},
}
# Published widths, with two layers unless it takes more to show the pattern.
MODELS = {
    "llama-3.2": ("llama", preset("llama-3.2-1b")),
    "mistral-small": ("llama", published("mistral", 5120, 32, 8, 32768, head_dim=128, sliding_window=None)),
    "mixtral": ("llama", preset("mixtral-8x7b")),
    "ministral-3": ("mistral3", published("ministral3", 5120, 32, 8, 16384)),
    "llama-4-scout": ("llama4", {"model_type": "llama4_text", "num_hidden_layers": 4}),
    "llama-4-maverick": (
        "llama4",
        {"model_type": "llama4_text", "num_local_experts": 128, "interleave_moe_layer_step": 2, "use_qk_norm": False},
    ),
    "qwen2.5": ("qwen2", preset("qwen2.5-0.5b")),
    "qwen2.5-vl": ("qwen2vl", preset("qwen2.5-7b")),
    "qwen1.5-moe": ("qwen2moe", {"model_type": "qwen2_moe"}),
    "qwen3": ("qwen3", preset("qwen3-32b")),
    "qwen3-vl": ("qwen3vl", preset("qwen3-8b")),
    "qwen3-moe": ("qwen3moe", preset("qwen3-30b-a3b")),
    "qwen3-vl-moe": ("qwen3vlmoe", preset("qwen3-235b-a22b")),
    "qwen3-next": ("qwen3next", preset("qwen3-next-80b-a3b", num_hidden_layers=4)),
    "qwen3.5": ("qwen35", preset("qwen3.5-27b", num_hidden_layers=4)),
    "qwen3.5-moe": ("qwen35moe", preset("qwen3.5-122b-a10b", num_hidden_layers=4)),
    "gemma": ("gemma", published("gemma", 2048, 8, 1, 16384)),
    "gemma-2": ("gemma2", published("gemma2", 3584, 16, 8, 14336)),
    "gemma-3": ("gemma3", published("gemma3_text", 2560, 8, 4, 10240, sliding_window=1024, num_hidden_layers=7)),
    "gemma-3n": (
        "gemma3n",
        published("gemma3n_text", 2048, 8, 2, 8192, num_kv_shared_layers=2, **windows(1, 0, 1, 0))
        | {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0], "vocab_size": 262144},
    ),
    "gemma-4-e2b": (
        "gemma4",
        published("gemma4_text", 1536, 8, 1, 6144, num_kv_shared_layers=2, **windows(1, 0, 1, 0))
        | {"use_double_wide_mlp": True, "global_head_dim": 512},
    ),
    "gemma-4-moe": ("gemma4", preset("gemma-4-26b-a4b", **windows(1, 1, 0))),
    "phi-2": ("phi2", published("phi", 2560, 32, 32, 10240, partial_rotary_factor=0.4)),
    "phi-4-mini": ("phi3", published("phi3", 3072, 24, 8, 8192, partial_rotary_factor=0.75)),
    "gpt-oss": ("gpt-oss", preset("gpt-oss-20b")),
    "deepseek-v2-lite": ("deepseek2", preset("deepseek-v2-lite")),
    "deepseek-v3": ("deepseek2", preset("deepseek-v3", num_hidden_layers=4)),
    "kimi-k2": ("deepseek2", preset("kimi-k2")),
    "glm-4.7-flash": ("deepseek2", {"model_type": "glm4_moe_lite", "first_k_dense_replace": 1}),
    "mistral-small-4": ("mistral4", {"model_type": "mistral4", "architectures": ["Mistral4ForCausalLM"]}),
    "glm-4": ("glm4", {"model_type": "glm4"}),
    "glm-4.6": ("glm4moe", preset("glm-4.6", num_hidden_layers=4)),
    "granite-3": ("granite", published("granite", 2048, 32, 8, 8192)),
    "granite-3-moe": ("granitemoe", published("granitemoe", 1536, 24, 8, 512, num_local_experts=40)),
    "granite-shared": ("granitemoe", published("granitemoeshared", 1536, 12, 4, 512, shared_intermediate_size=1024)),
    "granite-4-tiny": ("granitehybrid", published("granitemoehybrid", 1536, 12, 4, 512, **GRANITE_4)),
    "granite-4-dense": (
        "granitehybrid",
        published("granitemoehybrid", 1536, 12, 4, 4096, num_local_experts=0, num_experts_per_tok=0, **GRANITE_4)
        | {"shared_intermediate_size": 4096},
    ),
    "nemotron-h": (
        "nemotron_h",
        {"model_type": "nemotron_h", "hybrid_override_pattern": "M-*", "num_hidden_layers": 3},
    ),
    "nemotron-3": (
        "nemotron_h_moe",
        preset("nemotron-3-super-120b-a12b", hybrid_override_pattern="ME*", num_hidden_layers=3),
    ),
    "lfm2": ("lfm2", published("lfm2", 2048, 32, 8, 12288, layer_types=["conv", "full_attention"])),
    "lfm2-moe": (
        "lfm2moe",
        {"model_type": "lfm2_moe", "layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    ),
    "olmo-2": ("olmo2", {"model_type": "olmo2"}),
    "olmo-3": ("olmo2", {"model_type": "olmo3", "num_hidden_layers": 4}),
    "olmoe": ("olmoe", published("olmoe", 2048, 16, 16, 1024)),
    "smollm3": ("smollm3", {"model_type": "smollm3", "num_hidden_layers": 4}),
    "minimax-m2": ("minimax-m2", preset("minimax-m2.5")),
    "command-r": ("command-r", published("cohere", 12288, 96, 8, 33792, use_qk_norm=True)),
    "command-r7b": ("cohere2", published("cohere2", 4096, 32, 8, 14336, num_hidden_layers=4)),
    "starcoder2": ("starcoder2", {"model_type": "starcoder2"}),
    "seed-oss": ("seed_oss", published("seed_oss", 5120, 80, 8, 27648)),
    "ernie-4.5": ("ernie4_5", {"model_type": "ernie4_5"}),
    "ernie-4.5-moe": ("ernie4_5-moe", {"model_type": "ernie4_5_moe"}),
    "hunyuan": ("hunyuan-dense", published("hunyuan_v1_dense", 2048, 16, 4, 6144, head_dim=128)),
    "mamba": ("mamba", {"model_type": "mamba"}),
    "mamba-2": ("mamba2", {"model_type": "mamba2"}),
    "gpt2": ("gpt2", {"model_type": "gpt2"}),
}

# Each key of a GGUF, with the attributes that transformers' configs have for it.
ATTRIBUTES = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "context_length": "max_position_embeddings",
    "vocab_size": "vocab_size",
    "feed_forward_length": "intermediate_size_mlp intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "expert_count": "num_local_experts num_experts n_routed_experts moe_num_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts moe_k",
    "expert_feed_forward_length": "moe_intermediate_size intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_shared_feed_forward_length": (
        "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size"
    ),
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_norm": "norm_topk_prob",
    "leading_dense_block_count": "first_k_dense_replace num_dense_layers moe_layer_start_index",
    "interleave_moe_layer_step": "interleave_moe_layer_step moe_layer_interval",
    "moe_latent_size": "moe_latent_size",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "altup.num_inputs": "altup_num_inputs",
    "final_logit_softcapping": "final_logit_softcapping",
    "logit_scale": "logit_scale logits_scaling",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "conv_kernel mamba_d_conv linear_conv_kernel_dim",
    "ssm.state_size": "state_size ssm_state_size mamba_d_state linear_key_head_dim",
    "ssm.group_count": "n_groups mamba_n_groups linear_num_key_heads",
    "ssm.time_step_rank": "mamba_num_heads mamba_n_heads linear_num_value_heads num_heads time_step_rank",
}
# The converter's own renaming, before it looks a name up.
RENAMES = {
    r"(shared_mlp)\.input_linear": r"mlp.shared_expert.gate_up_proj",
    r"(shared_mlp)\.output_linear": r"mlp.shared_expert.down_proj",
    r"\.(block_sparse_moe|feed_forward|mixer)\.experts\.": ".mlp.experts.",
    r"block_sparse_moe\.router": "mlp.gate",
    r"(\d)\.experts\.": r"\1.mlp.experts.",
    r"_proj_bias$": "_proj.bias",
    r"\.dt_bias$": ".dt_proj.bias",
    r"(moe_statics\.)?e_score_correction_bias$": "e_score_correction.bias",
    r"feed_forward\.expert_bias$": "mlp.gate.e_score_correction.bias",
    r"altup_(unembed_)?projections\.0": r"altup_\1projections",
    r"router\.scale$": "router.proj.scale",
    r"router\.per_expert_scale$": "mlp.experts.down_proj.scale",
}


def keys_of(architecture, config):
    stated = config.to_dict() | {name: getattr(config, name, None) for name in config.attribute_map}
    keys = {
        key: next((stated[name] for name in names.split() if stated.get(name) is not None), None)
        for key, names in ATTRIBUTES.items()
    }
    keys["block_count"] = config.num_hidden_layers
    keys["context_length"] = keys["context_length"] or 2**20
    if not keys["expert_count"] or architecture == "nemotron_h":
        keys = {key: value for key, value in keys.items() if not key.startswith("expert_")}
    if keys["attention.head_count"]:
        head_dim = keys["attention.key_length"] or config.hidden_size // keys["attention.head_count"]
        keys["rope.dimension_count"] = int(head_dim * stated.get("rope_parameters", {}).get("partial_rotary_factor", 1))
    if keys["ssm.state_size"]:
        head_dim = next((stated[each] for each in ("linear_value_head_dim", "mamba_head_dim") if each in stated), 0)
        keys["ssm.inner_size"] = keys["ssm.time_step_rank"] * head_dim or 2 * config.hidden_size
    if config.model_type == "deepseek_v2":  # as in files from before llama.cpp absorbed the projections
        keys |= {"attention.key_length": 192, "attention.value_length": 128, "attention.q_lora_rank": 0}
    elif "kv_lora_rank" in stated:
        keys |= {"attention.head_count_kv": 1, "attention.value_length": config.kv_lora_rank}
        keys |= {"attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim}
        keys |= {"attention.key_length_mla": config.qk_head_dim, "attention.value_length_mla": config.v_head_dim}
        keys["rope.dimension_count"] = config.qk_rope_head_dim
    if architecture in ("gemma3n", "gemma4"):
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config.layer_types]
    if architecture == "gemma3n":
        keys["activation_sparsity_scale"] = [1.644853 if each else -inf for each in config.activation_sparsity_pattern]
    if architecture == "granitehybrid":
        keys["rope.scaling.finetuned"] = False
    if architecture == "ernie4_5-moe":
        keys["expert_shared_feed_forward_length"] = config.moe_num_shared_experts * config.moe_intermediate_size
    if architecture == "minimax-m2":
        keys["rope.dimension_count"] = 64
    return keys


def shapes_of(architecture, model):
    config = model.config
    (member,) = (member for member, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(member, config.num_hidden_layers)
    shapes = {}
    for name, shape in _converted(architecture, model):
        if stored_name := names.get_name(name, try_suffixes=(".weight", ".bias", ".scale")):
            is_bare = not stored_name.endswith((".weight", ".bias", ".scale", "ssm_a", "ssm_d"))
            shapes[stored_name + ".weight" * is_bare] = shape
        else:
            assert len(shape) == 1, f"no name for {name}"
    return shapes


def _converted(architecture, model):
    """Each tensor's name and shape after the converter has split, stacked, squeezed or transposed it."""
    config = model.config
    tied = {"lm_head.weight"} if config.tie_word_embeddings else set()
    for name, tensor in model.state_dict().items():
        shape = tuple(size for size in tensor.shape if size > 1) or (1,)
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if name in tied or re.search(r"altup_\w*projections\.\d", name):
            continue
        if architecture.startswith("nemotron"):
            name = name if ".experts." in name else name.replace("model.", "backbone.")
        if architecture == "granitehybrid" and not config.num_local_experts:
            name = name.replace("shared_expert.", "")
        is_transposed = (architecture == "gpt2" and ".c_" in name) or (
            architecture in ("llama4", "gpt-oss") and len(shape) == 3
        )
        if is_transposed and len(shape) > 1:
            shape = (*shape[:-2], shape[-1], shape[-2])
        if "n_groups" in vars(config) or "mamba_n_groups" in vars(config):
            groups = getattr(config, "n_groups", None) or config.mamba_n_groups
            if name.endswith(("mixer.norm.weight", "mamba.norm.weight")):
                shape = (groups, shape[0] // groups)
            elif name.endswith((".A_log", ".D")):
                shape = (*shape, 1)
        if re.search(r"altup_\w*projections", name):
            yield name, (config.altup_num_inputs - 1, *shape)
        elif "gate_up_proj" in name and architecture not in ("phi3", "glm4", "gemma4"):
            halved = (
                (*shape[:-1], shape[-1] // 2) if name.endswith("bias") else (*shape[:-2], shape[-2] // 2, shape[-1])
            )
            yield from ((name.replace("gate_up", half), halved) for half in ("gate", "up"))
        elif "kv_b_proj" in name and config.model_type != "deepseek_v2":
            yield name.replace("kv_b", "k_b"), (config.num_attention_heads, shape[1], config.qk_nope_head_dim)
            yield name.replace("kv_b", "v_b"), (config.num_attention_heads, config.v_head_dim, shape[1])
        else:
            yield name, shape


def convert(architecture, figures):
    config = transformers.AutoConfig.for_model(**figures)
    with torch.device("meta"):
        named = getattr(transformers, config.architectures[0]) if config.architectures else None
        model = named(config) if named else transformers.AutoModelForCausalLM.from_config(config)
    shapes = shapes_of(architecture, model)
    layers = range(config.num_hidden_layers)
    keys = keys_of(architecture, config)
    if architecture == "gemma3n":  # a file keeps the projections of the layers that share a cache
        shared = layers[-config.num_kv_shared_layers :]
        for name in ("attn_k", "attn_v", "attn_k_norm"):
            shapes |= {f"blk.{layer}.{name}.weight": shapes[f"blk.0.{name}.weight"] for layer in shared}
    if architecture == "gemma4":
        shapes["rope_freqs.weight"] = (256,)
        keys |= {f"attention.{part}_length_swa": 256 for part in ("key", "value")}
        keys |= {f"attention.{part}_length": 512 for part in ("key", "value")}
        keys |= {"rope.dimension_count": 512, "rope.dimension_count_swa": 256}
        heads = {True: figures["num_key_value_heads"], False: figures.get("num_global_key_value_heads", 1)}
        keys["attention.head_count_kv"] = [heads[slides] for slides in keys["attention.sliding_window_pattern"]]
    if architecture in ("gemma3n", "gemma4", "gpt2", "lfm2", "nemotron_h", "nemotron_h_moe"):
        down = [
            shapes.get(f"blk.{each}.ffn_down.weight") or shapes.get(f"blk.{each}.ffn_down_exps.weight")
            for each in layers
        ]
        keys["feed_forward_length"] = [shape[-1] if shape else 0 for shape in down]
    if architecture.startswith(("lfm2", "nemotron", "granitehybrid")):
        attends = [f"blk.{layer}.attn_q.weight" in shapes for layer in layers]
        keys["attention.head_count_kv"] = [config.num_key_value_heads if each else 0 for each in attends]
    return keys, shapes


def work_of(model):
    profile = runcast.profile(model, mode="generate", batch=2, seq=8, new_tokens=3)
    trace = trace_of(profile)
    cache_bytes = sum(each.size_bytes for each in trace.segments[-1].storages if each.role == "kv_cache")
    work = {"macs": profile.macs, "params": profile.params, "cache": cache_bytes, "windows": trace.windows}
    return work, profile.flops, set(profile.notes)


@pytest.mark.parametrize("name", MODELS)
def test_gguf_traces_as_the_config_that_it_was_made_from(name, write_gguf, tmp_path):
    architecture, figures = MODELS[name]
    figures = {"num_hidden_layers": 2, **figures, "dtype": "bfloat16"}
    path = write_gguf(tmp_path / "model.gguf", architecture, *convert(architecture, figures))
    work, flops, notes = work_of(path)
    expected_work, expected_flops, expected_notes = work_of(Published(name, figures))
    assert work == expected_work
    assert flops == pytest.approx(expected_flops, rel=1e-4)
    assert notes - expected_notes == {UNQUANTISED_NOTE}


def test_every_architecture_is_tried_under_a_name_that_llama_cpp_has():
    assert {architecture for architecture, _ in MODELS.values()} == set(ARCHITECTURES)
    assert set(ARCHITECTURES) <= set(gguf.MODEL_ARCH_NAMES.values())
