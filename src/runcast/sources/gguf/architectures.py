"""The transformers config of each of llama.cpp's architectures.

Only what changes the cost is carried over. Where transformers and llama.cpp would run one file differently, as with
Phi-3's sliding window, which llama.cpp does not apply, the config follows llama.cpp.
"""

from collections.abc import Callable
from functools import partial
from statistics import NormalDist
from typing import Any

from gguf import MODEL_TENSOR as TENSOR
from gguf import Keys

from runcast.base.errors import RuncastError, did_you_mean
from runcast.sources.gguf.contents import Contents

Config = dict[str, Any]
Figures = Callable[[Contents], Config]

_LLM, _ATTENTION, _SSM = Keys.LLM, Keys.Attention, Keys.SSM
# llama.cpp has these in its code, and no key states them.
_LLAMA4_CHUNK_TOKENS = 8192
_LLAMA4_EXPERTS_WITHOUT_QK_NORM = 128


def figures_for(name: str, architecture: str) -> Callable[[Contents], Config]:
    """The function that makes the config of a file with this architecture."""
    if architecture not in ARCHITECTURES:
        raise RuncastError(
            f'{name} has the architecture "{architecture[:60]}", which runcast cannot build from a GGUF.'
            f"{did_you_mean(architecture[:60], ARCHITECTURES)} Give the original model's Hugging Face id or "
            "config.json, with --quantize for the file's type."
        )
    return partial(_config, *ARCHITECTURES[architecture])


def _config(model_type: str, parts: tuple[Figures, ...], file: Contents) -> Config:
    config: Config = {
        "model_type": model_type,
        "dtype": "bfloat16",  # whatever the file's types, so that all quantisations of a model share one trace
        "vocab_size": file.shape(TENSOR.TOKEN_EMBD)[0],
        "hidden_size": file.size(_LLM.EMBEDDING_LENGTH),
        "num_hidden_layers": file.layers,
        "max_position_embeddings": file.size(_LLM.CONTEXT_LENGTH),
        "tie_word_embeddings": file.find(TENSOR.OUTPUT) is None,
        "pad_token_id": None,  # a class's default may lie outside this vocabulary
    }
    for part in parts:
        config |= part(file)
    return config


def _head_dim(file: Contents) -> int:
    return file.size(_ATTENTION.KEY_LENGTH, file.size(_LLM.EMBEDDING_LENGTH) // file.size(_ATTENTION.HEAD_COUNT))


def _mlp_width(file: Contents) -> int:
    """Of the dense layers or, in a model that has none, of an expert."""
    width = file.inputs(TENSOR.FFN_DOWN) or file.inputs(TENSOR.FFN_DOWN_EXP)
    return width or file.size(_LLM.FEED_FORWARD_LENGTH)


def _decoder(file: Contents) -> Config:
    heads = file.size(_ATTENTION.HEAD_COUNT)
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": file.size(_ATTENTION.HEAD_COUNT_KV, heads),
        "head_dim": _head_dim(file),
        "intermediate_size": _mlp_width(file),
        "attention_bias": file.has_bias(TENSOR.ATTN_Q),
        "sliding_window": None,
    }


def _partial_rotary(file: Contents) -> Config:
    head_dim = max(_head_dim(file), 1)
    return {"partial_rotary_factor": file.size(Keys.Rope.DIMENSION_COUNT, head_dim) / head_dim}


def _sliding_layers(file: Contents, period: int) -> list[bool]:
    """The pattern has a flag for each layer, or says after how many layers one sees the whole context."""
    pattern = file.value(_ATTENTION.SLIDING_WINDOW_PATTERN)
    if not isinstance(pattern, list):
        period = file.size(_ATTENTION.SLIDING_WINDOW_PATTERN, period)
        return [(layer + 1) % period != 0 for layer in range(file.layers)]
    if len(pattern) < file.layers:
        raise RuncastError(f"{file.name} has {file.layers} layers, and a pattern of windows for {len(pattern)}.")
    return [bool(flag) for flag in pattern[: file.layers]]


def _windows(file: Contents, *, period: int, default_tokens: int = 0) -> Config:
    tokens = file.size(_ATTENTION.SLIDING_WINDOW, default_tokens)
    slides = _sliding_layers(file, period) if tokens else [False] * file.layers
    return {
        # The classes make the window's mask even where no layer uses it.
        "sliding_window": tokens or file.size(_LLM.CONTEXT_LENGTH),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
    }


def _layer_types(file: Contents, marker: TENSOR, marked: str, others: str) -> list[str]:
    return [marked if file.find(marker, layer) else others for layer in range(file.layers)]


def _experts(file: Contents, count_key: str = "num_local_experts", used_key: str = "num_experts_per_tok") -> Config:
    count, used = file.size(_LLM.EXPERT_COUNT), file.size(_LLM.EXPERT_USED_COUNT)
    if used > count:
        raise RuncastError(f"{file.name} says that each token uses {used:,} of its {count:,} experts.")
    return {count_key: count, used_key: used}


def _expert_width(file: Contents) -> int:
    return file.shape(TENSOR.FFN_DOWN_EXP)[-1]


def _leading_dense_layers(file: Contents) -> int:
    return min(file.layers_with(TENSOR.FFN_DOWN_EXP), default=file.layers)


def _llama(file: Contents) -> Config:
    """Mistral's models are stored as Llama, and Mixtral is one with experts."""
    if file.size(_LLM.EXPERT_COUNT, 0):
        return {"model_type": "mixtral", **_experts(file)}
    return {"mlp_bias": file.has_bias(TENSOR.FFN_DOWN)}


def _llama4(file: Contents) -> Config:
    config: Config = {"intermediate_size_mlp": _mlp_width(file), "moe_layers": file.layers_with(TENSOR.FFN_DOWN_EXP)}
    if config["moe_layers"]:
        config |= _experts(file) | {"intermediate_size": _expert_width(file)}
    config["use_qk_norm"] = file.size(_LLM.EXPERT_COUNT, 0) != _LLAMA4_EXPERTS_WITHOUT_QK_NORM
    config["attention_chunk_size"] = _LLAMA4_CHUNK_TOKENS
    if file.value(_ATTENTION.SLIDING_WINDOW) == 0:
        config |= {"layer_types": ["full_attention"] * file.layers, "no_rope_layers": [1] * file.layers}
    return config


def _qwen_experts(file: Contents) -> Config:
    config = _experts(file, "num_experts") | {"moe_intermediate_size": _expert_width(file)}
    if shared_width := file.inputs(TENSOR.FFN_DOWN_SHEXP):
        config["shared_expert_intermediate_size"] = shared_width
    return config | {"norm_topk_prob": file.architecture != "qwen2moe"}


def _delta_nets(file: Contents) -> Config:
    value_heads = file.size(_SSM.TIME_STEP_RANK)
    return {
        "layer_types": _layer_types(file, TENSOR.SSM_CONV1D, "linear_attention", "full_attention"),
        "linear_conv_kernel_dim": file.size(_SSM.CONV_KERNEL),
        "linear_num_key_heads": file.size(_SSM.GROUP_COUNT),
        "linear_key_head_dim": file.size(_SSM.STATE_SIZE),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": file.size(_SSM.INNER_SIZE) // value_heads,
    }


def _gemma_per_layer(file: Contents) -> Config:
    """The small Gemmas have embeddings for each layer, and their last layers read the caches of earlier ones."""
    config = {
        "hidden_size_per_layer_input": file.size(_LLM.EMBD_LENGTH_PER_LAYER_INP, 0),
        "num_kv_shared_layers": file.size(_ATTENTION.SHARED_KV_LAYERS, 0),
    }
    if config["hidden_size_per_layer_input"]:
        config["vocab_size_per_layer_input"] = file.shape(TENSOR.PER_LAYER_TOKEN_EMBD)[0]
    return config


def _gemma3n(file: Contents) -> Config:
    config: Config = {
        "altup_num_inputs": file.size(_LLM.ALTUP_NUM_INPUTS),
        "laurel_rank": file.shape(TENSOR.LAUREL_L)[0],
    }
    if cutoffs := file.numbers(_LLM.ACTIVATION_SPARSITY_SCALE):  # in standard deviations
        config["activation_sparsity_pattern"] = [round(NormalDist().cdf(cutoff), 4) for cutoff in cutoffs]
    return config


def _gemma4(file: Contents) -> Config:
    """Layers that see the whole context have wider heads, may have fewer, and may use their keys as values."""
    slides = _sliding_layers(file, period=6)
    heads = file.numbers(_ATTENTION.HEAD_COUNT_KV)
    first_full = slides.index(False) if False in slides else 0
    widths = {tensor.shape[-1] for layer in range(file.layers) if (tensor := file.find(TENSOR.FFN_DOWN, layer))}
    config: Config = {
        "head_dim": file.size(_ATTENTION.KEY_LENGTH_SWA),
        "global_head_dim": file.size(_ATTENTION.KEY_LENGTH),
        "attention_k_eq_v": bool(file.find(TENSOR.ATTN_K, first_full) and not file.find(TENSOR.ATTN_V, first_full)),
        "use_double_wide_mlp": len(widths) > 1,
        "final_logit_softcapping": max(file.numbers(_LLM.FINAL_LOGIT_SOFTCAPPING), default=None),
    }
    if config["attention_k_eq_v"]:
        has_own_count = len(heads) > first_full
        config["num_global_key_value_heads"] = heads[first_full] if has_own_count else max(heads, default=None)
    if file.find(TENSOR.FFN_DOWN_EXP):
        config |= _experts(file, "num_experts", "top_k_experts")
        config |= {"enable_moe_block": True, "moe_intermediate_size": _expert_width(file)}
    return config


def _routed_experts(file: Contents) -> Config:
    """As DeepSeek and those that follow it name them. A file keeps a layer's shared experts as one."""
    return _experts(file, "n_routed_experts") | {
        "moe_intermediate_size": _expert_width(file),
        "n_shared_experts": file.inputs(TENSOR.FFN_DOWN_SHEXP) // _expert_width(file),
        "first_k_dense_replace": _leading_dense_layers(file),
        "n_group": file.size(_LLM.EXPERT_GROUP_COUNT, 1),
        "topk_group": file.size(_LLM.EXPERT_GROUP_USED_COUNT, 1),
        "norm_topk_prob": bool(file.value(_LLM.EXPERT_WEIGHTS_NORM)),
    }


def _latent_attention(file: Contents) -> Config:
    """Newer files state the attention as llama.cpp runs it, with one wide head, and the model's own under _mla."""
    rotary_dim = file.size(Keys.Rope.DIMENSION_COUNT)
    is_v3 = file.has_bias(TENSOR.FFN_EXP_PROBS_B) or file.value(_LLM.EXPERT_WEIGHTS_NORM)
    return {
        "model_type": "deepseek_v3" if is_v3 else "deepseek_v2",
        "num_key_value_heads": file.size(_ATTENTION.HEAD_COUNT),
        "head_dim": rotary_dim,
        "q_lora_rank": file.inputs(TENSOR.ATTN_Q_B) or None,
        "kv_lora_rank": file.size(_ATTENTION.KV_LORA_RANK),
        "qk_rope_head_dim": rotary_dim,
        "qk_nope_head_dim": (file.size(_ATTENTION.KEY_LENGTH_MLA, 0) or file.size(_ATTENTION.KEY_LENGTH)) - rotary_dim,
        "v_head_dim": file.size(_ATTENTION.VALUE_LENGTH_MLA, 0) or file.size(_ATTENTION.VALUE_LENGTH),
    }


def _qk_norm(file: Contents) -> Config:
    return {"use_qk_norm": file.find(TENSOR.ATTN_Q_NORM) is not None}


def _granite(file: Contents) -> Config:
    if not file.size(_LLM.EXPERT_COUNT, 0):
        return {"model_type": "granite"}
    if shared_width := file.inputs(TENSOR.FFN_DOWN_SHEXP):
        return {"model_type": "granitemoeshared", "shared_intermediate_size": shared_width, **_experts(file)}
    return {"model_type": "granitemoe", **_experts(file)}


def _expansion(file: Contents) -> int:
    return file.size(_SSM.INNER_SIZE) // file.size(_LLM.EMBEDDING_LENGTH)


def _mamba_head_dim(file: Contents) -> int:
    """Mamba-2 has no rank of the time step, and that key holds its number of heads."""
    return file.size(_SSM.INNER_SIZE) // file.size(_SSM.TIME_STEP_RANK)


def _granite_hybrid(file: Contents) -> Config:
    has_experts = file.size(_LLM.EXPERT_COUNT, 0) > 0
    # The converter says with this key whether the attention has rotary positions.
    has_positions = file.value(Keys.Rope.SCALING_FINETUNED) is not False
    return {
        **(_experts(file) if has_experts else {"num_local_experts": 0, "num_experts_per_tok": 0}),
        "shared_intermediate_size": file.inputs(TENSOR.FFN_DOWN_SHEXP if has_experts else TENSOR.FFN_DOWN),
        "layer_types": _layer_types(file, TENSOR.SSM_IN, "mamba", "attention"),
        "position_embedding_type": "rope" if has_positions else "nope",
        "mamba_n_heads": file.size(_SSM.TIME_STEP_RANK),
        "mamba_d_head": _mamba_head_dim(file),
        "mamba_n_groups": file.size(_SSM.GROUP_COUNT),
        "mamba_d_state": file.size(_SSM.STATE_SIZE),
        "mamba_d_conv": file.size(_SSM.CONV_KERNEL),
        "mamba_expand": _expansion(file),
    }


def _nemotron_h(file: Contents) -> Config:
    """Each layer is one of Mamba-2, attention, experts or an MLP."""
    letters = {TENSOR.SSM_IN: "M", TENSOR.ATTN_OUT: "*", TENSOR.FFN_DOWN_EXP: "E"}
    pattern = [
        next((letter for marker, letter in letters.items() if file.find(marker, layer)), "-")
        for layer in range(file.layers)
    ]
    config: Config = {
        "hybrid_override_pattern": "".join(pattern),
        "mamba_num_heads": file.size(_SSM.TIME_STEP_RANK),
        "mamba_head_dim": _mamba_head_dim(file),
        "n_groups": file.size(_SSM.GROUP_COUNT),
        "ssm_state_size": file.size(_SSM.STATE_SIZE),
        "conv_kernel": file.size(_SSM.CONV_KERNEL),
    }
    if "E" in pattern:
        config |= _experts(file, "n_routed_experts") | {
            "moe_intermediate_size": _expert_width(file),
            "moe_shared_expert_intermediate_size": file.inputs(TENSOR.FFN_DOWN_SHEXP),
            "moe_latent_size": file.size(_LLM.MOE_LATENT_SIZE, 0) or None,
        }
    return config


def _mamba(file: Contents) -> Config:
    return {
        "state_size": file.size(_SSM.STATE_SIZE),
        "conv_kernel": file.size(_SSM.CONV_KERNEL),
        "time_step_rank": file.size(_SSM.TIME_STEP_RANK),
        "expand": _expansion(file),
    }


def _mamba2(file: Contents) -> Config:
    heads, groups = file.size(_SSM.TIME_STEP_RANK), file.size(_SSM.GROUP_COUNT)
    return {"num_heads": heads, "head_dim": _mamba_head_dim(file), "n_groups": groups}


def _lfm2(file: Contents) -> Config:
    return {
        "layer_types": _layer_types(file, TENSOR.SHORTCONV_CONV, "conv", "full_attention"),
        "conv_L_cache": file.size(Keys.ShortConv.L_CACHE),
        "block_auto_adjust_ff_dim": False,  # the file has the width after that rounding
    }


def _lfm2_experts(file: Contents) -> Config:
    widths = {"moe_intermediate_size": _expert_width(file), "num_dense_layers": _leading_dense_layers(file)}
    return _experts(file, "num_experts") | widths


def _olmo2(file: Contents) -> Config:
    """OLMo 3 is stored as OLMo 2 with a window."""
    return {"model_type": "olmo3", **_windows(file, period=4)} if file.size(_ATTENTION.SLIDING_WINDOW, 0) else {}


def _minimax(file: Contents) -> Config:
    return {"rotary_dim": file.size(Keys.Rope.DIMENSION_COUNT, _head_dim(file))}


def _ernie_experts(file: Contents) -> Config:
    return _experts(file, "moe_num_experts", "moe_k") | {
        "moe_intermediate_size": _expert_width(file),
        "moe_num_shared_experts": file.inputs(TENSOR.FFN_DOWN_SHEXP) // _expert_width(file),
        "moe_layer_start_index": _leading_dense_layers(file),
    }


def _gpt2(file: Contents) -> Config:
    return {"n_head": file.size(_ATTENTION.HEAD_COUNT), "n_inner": _mlp_width(file)}


# By llama.cpp's name: transformers' model type, and what makes its figures. A later part overrides an earlier one.
ARCHITECTURES: dict[str, tuple[str, tuple[Figures, ...]]] = {
    "llama": ("llama", (_decoder, _llama)),
    "mistral3": ("mistral", (_decoder, _llama)),
    "llama4": ("llama4_text", (_decoder, _llama4)),
    "qwen2": ("qwen2", (_decoder,)),
    "qwen2vl": ("qwen2", (_decoder,)),
    "qwen2moe": ("qwen2_moe", (_decoder, _qwen_experts)),
    "qwen3": ("qwen3", (_decoder,)),
    "qwen3vl": ("qwen3", (_decoder,)),
    "qwen3moe": ("qwen3_moe", (_decoder, _qwen_experts)),
    "qwen3vlmoe": ("qwen3_moe", (_decoder, _qwen_experts)),
    "qwen3next": ("qwen3_next", (_decoder, _partial_rotary, _delta_nets, _qwen_experts)),
    "qwen35": ("qwen3_5_text", (_decoder, _partial_rotary, _delta_nets)),
    "qwen35moe": ("qwen3_5_moe_text", (_decoder, _partial_rotary, _delta_nets, _qwen_experts)),
    "gemma": ("gemma", (_decoder,)),
    "gemma2": ("gemma2", (_decoder, partial(_windows, period=2, default_tokens=4096))),
    "gemma3": ("gemma3_text", (_decoder, partial(_windows, period=6))),
    "gemma3n": ("gemma3n_text", (_decoder, partial(_windows, period=5), _gemma_per_layer, _gemma3n)),
    "gemma4": ("gemma4_text", (_decoder, partial(_windows, period=6), _gemma_per_layer, _gemma4)),
    "phi2": ("phi", (_decoder, _partial_rotary)),
    "phi3": ("phi3", (_decoder, _partial_rotary)),
    "gpt-oss": ("gpt_oss", (_decoder, partial(_windows, period=2), _experts)),
    "deepseek2": ("deepseek_v2", (_decoder, _routed_experts, _latent_attention)),
    "mistral4": ("deepseek_v2", (_decoder, _routed_experts, _latent_attention)),
    "glm4": ("glm4", (_decoder, _partial_rotary)),
    "glm4moe": ("glm4_moe", (_decoder, _partial_rotary, _routed_experts, _qk_norm)),
    "granite": ("granite", (_decoder, _granite)),
    "granitemoe": ("granitemoe", (_decoder, _granite)),
    "granitehybrid": ("granitemoehybrid", (_decoder, _granite_hybrid)),
    "nemotron_h": ("nemotron_h", (_decoder, _nemotron_h)),
    "nemotron_h_moe": ("nemotron_h", (_decoder, _nemotron_h)),
    "lfm2": ("lfm2", (_decoder, _lfm2)),
    "lfm2moe": ("lfm2_moe", (_decoder, _lfm2, _lfm2_experts)),
    "olmo2": ("olmo2", (_decoder, _olmo2)),
    "olmoe": ("olmoe", (_decoder, partial(_experts, count_key="num_experts"))),
    "smollm3": ("smollm3", (_decoder,)),
    "minimax-m2": ("minimax_m2", (_decoder, _partial_rotary, _experts, _minimax)),
    "command-r": ("cohere", (_decoder, _qk_norm)),
    "cohere2": ("cohere2", (_decoder, partial(_windows, period=4))),
    "starcoder2": ("starcoder2", (_decoder,)),
    "seed_oss": ("seed_oss", (_decoder,)),
    "ernie4_5": ("ernie4_5", (_decoder,)),
    "ernie4_5-moe": ("ernie4_5_moe", (_decoder, _ernie_experts)),
    "hunyuan-dense": ("hunyuan_v1_dense", (_decoder,)),
    "mamba": ("mamba", (_mamba,)),
    "mamba2": ("mamba2", (_mamba, _mamba2)),
    "gpt2": ("gpt2", (_gpt2,)),
}
