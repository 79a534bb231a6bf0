"""The settings and tensors that llama.cpp's loader expects of each architecture, from a Hugging Face config.

Nothing here comes from runcast, and llama.cpp refuses a file whose tensors have other names or shapes.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

Config = Mapping[str, Any]
Shapes = dict[str, tuple[int, ...]]  # by name, without ".weight"


class Architecture(NamedTuple):
    name: str
    settings: dict[str, Any]  # by GGUF's keys, without the architecture
    layer: Callable[[int], Shapes]
    outer: Shapes = {}  # noqa: RUF012


def architecture_of(config: Config) -> Architecture:
    own = _BUILDERS[config["model_type"]](config)
    settings = {
        "context_length": config["max_position_embeddings"],
        "vocab_size": config["vocab_size"],
        "block_count": config["num_hidden_layers"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config.get("intermediate_size", 0),
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config.get("head_dim"),
        "attention.value_length": config.get("head_dim"),
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    return own._replace(settings=settings | own.settings)


def tensor_shapes(config: Config) -> Iterator[tuple[str, tuple[int, ...]]]:
    architecture, table = architecture_of(config), (config["vocab_size"], config["hidden_size"])
    shapes = {"token_embd": table, "output_norm": table[1:], **architecture.outer}
    if not config["tie_word_embeddings"]:
        shapes["output"] = table
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in architecture.layer(index).items()}
    for name, shape in shapes.items():
        yield name if name.endswith((".bias", "ssm_a")) else f"{name}.weight", shape


def _norms(config: Config, *names: str) -> Shapes:
    return dict.fromkeys(("attn_norm", *names), (config["hidden_size"],))


def _attention(config: Config, *, normed: bool = False, gated: bool = False) -> Shapes:
    hidden, head_dim = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    shapes: Shapes = {
        "attn_q": (2 * queries if gated else queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_output": (hidden, queries),
    }
    if normed:
        shapes |= {"attn_q_norm": (head_dim,), "attn_k_norm": (head_dim,)}
    return shapes


def _ffn(config: Config, inner: int, ending: str = "", stack: tuple[int, ...] = ()) -> Shapes:
    hidden = config["hidden_size"]
    return {
        f"ffn_gate{ending}": (*stack, inner, hidden),
        f"ffn_up{ending}": (*stack, inner, hidden),
        f"ffn_down{ending}": (*stack, hidden, inner),
    }


def _experts(config: Config, count: int, inner: int) -> tuple[Shapes, dict[str, Any]]:
    shapes = {"ffn_gate_inp": (count, config["hidden_size"]), **_ffn(config, inner, "_exps", (count,))}
    used = config["num_experts_per_tok"]
    return shapes, {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": inner}


def _llama(config: Config) -> Architecture:
    shapes = _norms(config, "ffn_norm") | _attention(config) | _ffn(config, config["intermediate_size"])
    return Architecture("llama", {}, lambda _: shapes)


def _mixtral(config: Config) -> Architecture:
    experts, settings = _experts(config, config["num_local_experts"], config["intermediate_size"])
    return Architecture("llama", settings, lambda _: _norms(config, "ffn_norm") | _attention(config) | experts)


def _qwen3(config: Config) -> Architecture:
    shapes = _norms(config, "ffn_norm") | _attention(config, normed=True) | _ffn(config, config["intermediate_size"])
    return Architecture("qwen3", {}, lambda _: shapes)


def _phi3(config: Config) -> Architecture:
    hidden, inner, split = config["hidden_size"], config["intermediate_size"], _attention(config)
    shapes = _norms(config, "ffn_norm") | {
        "attn_qkv": (split["attn_q"][0] + 2 * split["attn_k"][0], hidden),
        "attn_output": split["attn_output"],
        "ffn_up": (2 * inner, hidden),
        "ffn_down": (hidden, inner),
    }
    return Architecture("phi3", {}, lambda _: shapes)


def _qwen3_moe(config: Config) -> Architecture:
    experts, settings = _experts(config, config["num_experts"], config["moe_intermediate_size"])
    shapes = _norms(config, "ffn_norm") | _attention(config, normed=True) | experts
    return Architecture("qwen3moe", settings, lambda _: shapes)


def _gemma3(config: Config) -> Architecture:
    norms = _norms(config, "ffn_norm", "post_attention_norm", "post_ffw_norm")
    shapes = norms | _attention(config, normed=True) | _ffn(config, config["intermediate_size"])
    return Architecture("gemma3", {"attention.sliding_window": config["sliding_window"]}, lambda _: shapes)


def _gemma4(config: Config) -> Architecture:
    """With embeddings for each layer, and last layers that read the caches of earlier ones."""
    hidden, width, count = config["hidden_size"], config["hidden_size_per_layer_input"], config["num_hidden_layers"]
    slides = [each == "sliding_attention" for each in config["layer_types"]]
    settings = {
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": config["num_kv_shared_layers"],
        "attention.key_length": config["global_head_dim"],
        "attention.value_length": config["global_head_dim"],
        "attention.key_length_swa": config["head_dim"],
        "attention.value_length_swa": config["head_dim"],
        "embedding_length_per_layer_input": width,
        "final_logit_softcapping": 30.0,
    }
    outer: Shapes = {
        "per_layer_token_embd": (config["vocab_size"], width * count),
        "per_layer_model_proj": (width * count, hidden),
        "per_layer_proj_norm": (width,),
        "rope_freqs": (config["global_head_dim"] // 2,),
    }

    def layer(index: int) -> Shapes:
        own = config if slides[index] else {**config, "head_dim": config["global_head_dim"]}
        shapes = _norms(config, "ffn_norm", "post_attention_norm", "post_ffw_norm", "post_norm")
        shapes |= _attention(own, normed=True) | _ffn(config, config["intermediate_size"])
        if index >= count - config["num_kv_shared_layers"]:
            del shapes["attn_k"], shapes["attn_v"], shapes["attn_k_norm"]
        return shapes | {"inp_gate": (width, hidden), "proj": (hidden, width), "layer_output_scale": (1,)}

    return Architecture("gemma4", settings, layer, outer)


def _gpt_oss(config: Config) -> Architecture:
    experts, settings = _experts(config, config["num_local_experts"], config["intermediate_size"])
    matrices = _attention(config) | experts
    biases = {f"{name}.bias": shape[:-1] for name, shape in matrices.items()}
    shapes = _norms(config, "post_attention_norm") | matrices | biases
    shapes["attn_sinks"] = (config["num_attention_heads"],)
    return Architecture("gpt-oss", settings | {"attention.sliding_window": config["sliding_window"]}, lambda _: shapes)


def _qwen3_5(config: Config) -> Architecture:
    """Three gated delta nets to each layer of attention, with a dense network or with experts."""
    hidden, heads, head_dim = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * head_dim
    settings = {
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.group_count": config["linear_num_key_heads"],
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * head_dim,
        "full_attention_interval": 4,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
    }
    delta_net: Shapes = {
        **{"attn_qkv": (channels, hidden), "attn_gate": (heads * head_dim, hidden)},
        **{"ssm_conv1d": (channels, config["linear_conv_kernel_dim"]), "ssm_dt.bias": (heads,), "ssm_a": (heads,)},
        **{"ssm_alpha": (heads, hidden), "ssm_beta": (heads, hidden), "ssm_norm": (head_dim,)},
        "ssm_out": (hidden, heads * head_dim),
    }
    if "num_experts" in config:
        name, shared = "qwen35moe", config["shared_expert_intermediate_size"]
        ffn, expert_settings = _experts(config, config["num_experts"], config["moe_intermediate_size"])
        ffn |= _ffn(config, shared, "_shexp") | {"ffn_gate_inp_shexp": (hidden,)}
        settings |= expert_settings | {"expert_shared_feed_forward_length": shared}
    else:
        name, ffn = "qwen35", _ffn(config, config["intermediate_size"])
    attention, rest = _attention(config, normed=True, gated=True), _norms(config, "post_attention_norm") | ffn
    return Architecture(name, settings, lambda index: (attention if index % 4 == 3 else delta_net) | rest)


def _deepseek(config: Config) -> Architecture:
    hidden, heads, inner = config["hidden_size"], config["num_attention_heads"], config["moe_intermediate_size"]
    query_rank, rank, value_dim = config["q_lora_rank"], config["kv_lora_rank"], config["v_head_dim"]
    plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    experts, settings = _experts(config, config["n_routed_experts"], inner)
    experts |= _ffn(config, inner * config["n_shared_experts"], "_shexp")
    settings |= {
        **{"attention.head_count_kv": 1, "attention.key_length": rank + rotary, "attention.value_length": rank},
        **{"attention.key_length_mla": plain + rotary, "attention.value_length_mla": value_dim},
        **{"attention.q_lora_rank": query_rank, "attention.kv_lora_rank": rank, "rope.dimension_count": rotary},
        "leading_dense_block_count": config["first_k_dense_replace"],
        "expert_shared_count": config["n_shared_experts"],
        "expert_weights_scale": 1.0,
    }
    shapes = _norms(config, "ffn_norm") | {
        **{"attn_q_a": (query_rank, hidden), "attn_q_a_norm": (query_rank,)},
        **{"attn_q_b": (heads * (plain + rotary), query_rank), "attn_output": (hidden, heads * value_dim)},
        **{"attn_kv_a_mqa": (rank + rotary, hidden), "attn_kv_a_norm": (rank,)},
        **{"attn_k_b": (heads, rank, plain), "attn_v_b": (heads, value_dim, rank)},
    }
    dense, first = _ffn(config, config["intermediate_size"]), config["first_k_dense_replace"]
    return Architecture("deepseek2", settings, lambda index: shapes | (dense if index < first else experts))


_BUILDERS: dict[str, Callable[[Config], Architecture]] = {
    **{"llama": _llama, "mixtral": _mixtral, "phi3": _phi3, "qwen3": _qwen3, "qwen3_moe": _qwen3_moe},
    **{"gemma3_text": _gemma3, "gemma4_text": _gemma4, "gpt_oss": _gpt_oss, "deepseek_v3": _deepseek},
    **{"qwen3_5_text": _qwen3_5, "qwen3_5_moe_text": _qwen3_5},
}
