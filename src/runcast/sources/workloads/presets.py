"""Built-in models: architecture figures from each model's published configuration. Listing them needs no torch."""

import re
from collections.abc import Mapping
from typing import Any

Config = Mapping[str, Any]


def _config(model_type: str, architecture: str, **figures: Any) -> Config:
    return {"model_type": model_type, "architectures": [architecture], **figures}


def _resnet(layer_type: str, depths: list[int]) -> Config:
    widths = [width * (4 if layer_type == "bottleneck" else 1) for width in (64, 128, 256, 512)]
    figures = {"layer_type": layer_type, "depths": depths, "hidden_sizes": widths, "num_labels": 1000}
    return _config("resnet", "ResNetForImageClassification", **figures)


def _encoder(layers: int, width: int, heads: int) -> Config:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "intermediate_size": 4 * width,
    }


def _gpt2(layers: int, width: int, heads: int) -> Config:
    return _config("gpt2", "GPT2LMHeadModel", n_layer=layers, n_embd=width, n_head=heads)


def _t5(layers: int, width: int, heads: int) -> Config:
    figures = {"num_layers": layers, "d_model": width, "num_heads": heads, "d_ff": 4 * width}
    return _config("t5", "T5ForConditionalGeneration", decoder_start_token_id=0, **figures)


def _whisper(layers: int, width: int, heads: int, **figures: Any) -> Config:
    for side in ("encoder", "decoder"):
        figures |= {f"{side}_layers": layers, f"{side}_attention_heads": heads, f"{side}_ffn_dim": 4 * width}
    return _config("whisper", "WhisperForConditionalGeneration", d_model=width, **figures)


def _experts(count: int, per_token: int, width: int, shared: int, dense_layers: int) -> Config:
    routed = {"n_routed_experts": count, "num_experts_per_tok": per_token, "moe_intermediate_size": width}
    return {**routed, "n_shared_experts": shared, "first_k_dense_replace": dense_layers}


def _indexer(heads: int, selected: int) -> Config:
    return {"index_n_heads": heads, "index_head_dim": 128, "index_topk": selected}


def _qwen3_5_moe(
    layers: int, width: int, heads: int, value_heads: int, experts: int, chosen: int, inner: int
) -> Config:
    routed = {"num_experts": experts, "num_experts_per_tok": chosen, "moe_intermediate_size": inner}
    figures = {**routed, "shared_expert_intermediate_size": inner, "linear_num_value_heads": value_heads}
    return _decoder(_QWEN3_5_MOE, layers, width, heads, 2, inner, **figures)


def _nemotron(
    layers: str, width: int, mamba_heads: int, experts: int, chosen: int, inner: int, **figures: Any
) -> Config:
    """In `layers`, M is Mamba-2, E is experts and * is attention."""
    figures |= {"n_routed_experts": experts, "num_experts_per_tok": chosen, "moe_intermediate_size": inner}
    figures |= {"moe_shared_expert_intermediate_size": 2 * inner, "mamba_num_heads": mamba_heads}
    return _decoder(_NEMOTRON, len(layers), width, 32, 2, inner, hybrid_override_pattern=layers, **figures)


def _decoder(family: Config, layers: int, width: int, heads: int, kv_heads: int, mlp: int, **figures: Any) -> Config:
    shape = {**_encoder(layers, width, heads), "num_key_value_heads": kv_heads, "intermediate_size": mlp}
    return {**family, **shape, "dtype": "bfloat16", **figures}


_LLAMA = _config("llama", "LlamaForCausalLM", vocab_size=128256, max_position_embeddings=131072)
_QWEN2 = _config("qwen2", "Qwen2ForCausalLM", vocab_size=152064, max_position_embeddings=131072)
_QWEN3 = _config("qwen3", "Qwen3ForCausalLM", vocab_size=151936, max_position_embeddings=40960, head_dim=128)
_QWEN3_MOE = {**_QWEN3, **_config("qwen3_moe", "Qwen3MoeForCausalLM", num_experts=128, num_experts_per_tok=8)}
_MISTRAL = _config("mistral", "MistralForCausalLM", max_position_embeddings=32768, sliding_window=None)
_MIXTRAL = {**_MISTRAL, **_config("mixtral", "MixtralForCausalLM", num_local_experts=8, num_experts_per_tok=2)}
_GPT_OSS = _config(
    "gpt_oss",
    "GptOssForCausalLM",
    vocab_size=201088,
    max_position_embeddings=131072,
    head_dim=64,
    sliding_window=128,
    num_experts_per_tok=4,
    quantization_config={"quant_method": "mxfp4"},
)
_FP8: Config = {
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
}
_MINIMAX = _config("minimax_m2", "MiniMaxM2ForCausalLM", vocab_size=200064, max_position_embeddings=196608, **_FP8)
_LATENT: Config = {"max_position_embeddings": 163840, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "v_head_dim": 128}
_DEEPSEEK_V2 = _config("deepseek_v2", "DeepseekV2ForCausalLM", vocab_size=102400, q_lora_rank=None, **_LATENT)
_DEEPSEEK_V3 = _config("deepseek_v3", "DeepseekV3ForCausalLM", vocab_size=129280, q_lora_rank=1536, **_LATENT, **_FP8)
_DEEPSEEK_V3 = {**_DEEPSEEK_V3, "num_nextn_predict_layers": 1}
_DEEPSEEK_V32 = {**_DEEPSEEK_V3, **_config("deepseek_v32", "DeepseekV32ForCausalLM", **_indexer(64, 2048))}
_KIMI_K2 = {**_DEEPSEEK_V3, "vocab_size": 163840, "max_position_embeddings": 131072, "num_nextn_predict_layers": 0}
_KIMI_K2 = {**_KIMI_K2, "n_group": 1, "topk_group": 1}
_DEEPSEEK_V4 = _config(
    "deepseek_v4",
    "DeepseekV4ForCausalLM",
    vocab_size=129280,
    max_position_embeddings=2**20,
    head_dim=512,
    sliding_window=128,
    num_experts_per_tok=6,
    num_hash_layers=3,
    num_nextn_predict_layers=1,
    expert_dtype="fp4",
    **_FP8,
)
_V4_FLASH = {**_DEEPSEEK_V4, **_indexer(64, 512), "compress_ratios": [0, 0, *[4, 128] * 20, 4]}
_V4_PRO = {**_DEEPSEEK_V4, **_indexer(64, 1024), "compress_ratios": [128, 128, *[4, 128] * 29, 4]}
_V4_PRO = {**_V4_PRO, "n_routed_experts": 384, "moe_intermediate_size": 3072, "q_lora_rank": 1536, "o_groups": 16}
_GLM: Config = {"max_position_embeddings": 202752, "num_nextn_predict_layers": 1}
_GLM_4 = _config("glm4_moe", "Glm4MoeForCausalLM", head_dim=128, attention_bias=True, use_qk_norm=True, **_GLM)
_GLM_5 = _config("glm_moe_dsa", "GlmMoeDsaForCausalLM", q_lora_rank=2048, **_indexer(32, 2048), **_GLM)
# Three of every four layers are gated delta nets.
_DELTA_NETS: Config = {"max_position_embeddings": 262144, "head_dim": 256, "full_attention_interval": 4}
_QWEN3_NEXT = _config("qwen3_next", "Qwen3NextForCausalLM", num_experts=512, num_experts_per_tok=10, **_DELTA_NETS)
_QWEN3_5 = _config("qwen3_5_text", "Qwen3_5ForCausalLM", vocab_size=248320, mtp_num_hidden_layers=1, **_DELTA_NETS)
_QWEN3_5_MOE = {**_QWEN3_5, **_config("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM")}
_NEMOTRON = _config("nemotron_h", "NemotronHForCausalLM", vocab_size=131072, max_position_embeddings=262144)
_NANO_LAYERS = "MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4
_SUPER_LAYERS = "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*E" + "ME" * 4
_GEMMA_4 = _config(
    "gemma4_text",
    "Gemma4ForCausalLM",
    max_position_embeddings=262144,
    sliding_window=1024,
    global_head_dim=512,
    attention_k_eq_v=True,
    hidden_size_per_layer_input=0,
    final_logit_softcapping=30.0,
)
_GEMMA_4_MOE = {
    **_GEMMA_4,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
_LLAMA_1 = {**_LLAMA, "vocab_size": 32000, "max_position_embeddings": 2048}
_TIED: Config = {"tie_word_embeddings": True}

# transformers has no AlexNet, so that one names a class of ours.
ALEXNET: Config = {"model_type": "alexnet"}

PRESETS: Mapping[str, Config] = {
    "alexnet": ALEXNET,
    "resnet-18": _resnet("basic", [2, 2, 2, 2]),
    "resnet-50": _resnet("bottleneck", [3, 4, 6, 3]),
    "resnet-101": _resnet("bottleneck", [3, 4, 23, 3]),
    "mobilenet-v2": _config("mobilenet_v2", "MobileNetV2ForImageClassification", num_labels=1000, tf_padding=False),
    "vit-b-16": _config("vit", "ViTForImageClassification", num_labels=1000),
    "vit-l-16": _config("vit", "ViTForImageClassification", num_labels=1000, **_encoder(24, 1024, 16)),
    "bert-base": _config("bert", "BertForMaskedLM"),
    "bert-large": _config("bert", "BertForMaskedLM", **_encoder(24, 1024, 16)),
    "distilbert": _config("distilbert", "DistilBertForMaskedLM"),
    "distilgpt2": _gpt2(6, 768, 12),
    "gpt2": _gpt2(12, 768, 12),
    "gpt2-medium": _gpt2(24, 1024, 16),
    "gpt2-large": _gpt2(36, 1280, 20),
    "gpt2-xl": _gpt2(48, 1600, 25),
    "t5-small": _t5(6, 512, 8),
    "t5-base": _t5(12, 768, 12),
    "t5-large": _t5(24, 1024, 16),
    "whisper-tiny": _whisper(4, 384, 6),
    "whisper-base": _whisper(6, 512, 8),
    "whisper-small": _whisper(12, 768, 12),
    "whisper-large-v3": _whisper(32, 1280, 20, num_mel_bins=128, vocab_size=51866, dtype="float16"),
    "llama-7b": _decoder(_LLAMA_1, 32, 4096, 32, 32, 11008, dtype="float16"),
    "llama-13b": _decoder(_LLAMA_1, 40, 5120, 40, 40, 13824, dtype="float16"),
    "llama-3.2-1b": _decoder(_LLAMA, 16, 2048, 32, 8, 8192, **_TIED),
    "llama-3.2-3b": _decoder(_LLAMA, 28, 3072, 24, 8, 8192, **_TIED),
    "llama-3.1-8b": _decoder(_LLAMA, 32, 4096, 32, 8, 14336),
    "llama-3.1-70b": _decoder(_LLAMA, 80, 8192, 64, 8, 28672),
    "llama-3.1-405b": _decoder(_LLAMA, 126, 16384, 128, 8, 53248),
    "llama-3.3-70b": _decoder(_LLAMA, 80, 8192, 64, 8, 28672),
    "mistral-7b": _decoder(_MISTRAL, 32, 4096, 32, 8, 14336, vocab_size=32768),
    "mixtral-8x7b": _decoder(_MIXTRAL, 32, 4096, 32, 8, 14336),
    "qwen2.5-0.5b": _decoder(_QWEN2, 24, 896, 14, 2, 4864, vocab_size=151936, max_position_embeddings=32768, **_TIED),
    "qwen2.5-7b": _decoder(_QWEN2, 28, 3584, 28, 4, 18944),
    "qwen2.5-14b": _decoder(_QWEN2, 48, 5120, 40, 8, 13824),
    "qwen2.5-72b": _decoder(_QWEN2, 80, 8192, 64, 8, 29568),
    "qwen3-8b": _decoder(_QWEN3, 36, 4096, 32, 8, 12288),
    "qwen3-14b": _decoder(_QWEN3, 40, 5120, 40, 8, 17408),
    "qwen3-32b": _decoder(_QWEN3, 64, 5120, 64, 8, 25600),
    "qwen3-30b-a3b": _decoder(_QWEN3_MOE, 48, 2048, 32, 4, 6144, moe_intermediate_size=768, norm_topk_prob=True),
    "qwen3-235b-a22b": _decoder(_QWEN3_MOE, 94, 4096, 64, 4, 12288, moe_intermediate_size=1536, norm_topk_prob=True),
    "qwen3-next-80b-a3b": _decoder(_QWEN3_NEXT, 48, 2048, 16, 2, 5120, moe_intermediate_size=512),
    "qwen3.5-27b": _decoder(_QWEN3_5, 64, 5120, 24, 4, 17408, linear_num_value_heads=48),
    "qwen3.5-35b-a3b": _qwen3_5_moe(40, 2048, 16, 32, 256, 8, 512),
    "qwen3.5-122b-a10b": _qwen3_5_moe(48, 3072, 32, 64, 256, 8, 1024),
    "qwen3.5-397b-a17b": _qwen3_5_moe(60, 4096, 32, 64, 512, 10, 1024),
    "nemotron-3-nano-30b-a3b": _nemotron(_NANO_LAYERS, 2688, 64, 128, 6, 1856),
    "nemotron-3-super-120b-a12b": _nemotron(
        _SUPER_LAYERS, 4096, 128, 512, 22, 2688, moe_latent_size=1024, num_nextn_predict_layers=1
    ),
    "gemma-4-26b-a4b": _decoder(_GEMMA_4_MOE, 30, 2816, 16, 8, 2112, num_global_key_value_heads=2),
    "gemma-4-31b": _decoder(_GEMMA_4, 60, 5376, 32, 16, 21504, num_global_key_value_heads=4),
    "glm-4.6": _decoder(_GLM_4, 92, 5120, 96, 8, 12288, **_experts(160, 8, 1536, 1, 3)),
    "glm-5": _decoder(_GLM_5, 78, 6144, 64, 64, 12288, **_experts(256, 8, 2048, 1, 3)),
    "gpt-oss-20b": _decoder(_GPT_OSS, 24, 2880, 64, 8, 2880, num_local_experts=32),
    "gpt-oss-120b": _decoder(_GPT_OSS, 36, 2880, 64, 8, 2880, num_local_experts=128),
    "minimax-m2.5": _decoder(_MINIMAX, 62, 3072, 48, 8, 1536, head_dim=128, num_local_experts=256, rotary_dim=64),
    "deepseek-v2-lite": _decoder(_DEEPSEEK_V2, 27, 2048, 16, 16, 10944, **_experts(64, 6, 1408, 2, 1)),
    "deepseek-v3": _decoder(_DEEPSEEK_V3, 61, 7168, 128, 128, 18432, **_experts(256, 8, 2048, 1, 3)),
    "deepseek-v3.2": _decoder(_DEEPSEEK_V32, 61, 7168, 128, 128, 18432, **_experts(256, 8, 2048, 1, 3)),
    "deepseek-v4-flash": _decoder(_V4_FLASH, 43, 4096, 64, 1, 2048, n_routed_experts=256, moe_intermediate_size=2048),
    "deepseek-v4-pro": _decoder(_V4_PRO, 61, 7168, 128, 1, 3072),
    "kimi-k2": _decoder(_KIMI_K2, 61, 7168, 64, 64, 18432, **_experts(384, 8, 2048, 1, 1)),
}

# Where an engine finds a language model's weights on the Hugging Face Hub.
CHECKPOINTS = {
    "gpt2": "openai-community/gpt2",
    **{f"gpt2-{size}": f"openai-community/gpt2-{size}" for size in ("medium", "large", "xl")},
    "distilgpt2": "distilbert/distilgpt2",
    **{f"llama-{size}b": f"huggyllama/llama-{size}b" for size in (7, 13)},
    **{
        f"llama-{name}b": f"meta-llama/Llama-{name}B-Instruct"
        for name in ("3.2-1", "3.2-3", "3.1-8", "3.1-70", "3.1-405", "3.3-70")
    },
    "mistral-7b": "mistralai/Mistral-7B-Instruct-v0.3",
    "mixtral-8x7b": "mistralai/Mixtral-8x7B-Instruct-v0.1",
    **{f"qwen2.5-{size}b": f"Qwen/Qwen2.5-{size}B-Instruct" for size in (0.5, 7, 14, 72)},
    **{f"qwen3-{size}": f"Qwen/Qwen3-{size.upper()}" for size in ("8b", "14b", "32b", "30b-a3b", "235b-a22b")},
    **{f"gpt-oss-{size}b": f"openai/gpt-oss-{size}b" for size in (20, 120)},
    "minimax-m2.5": "MiniMaxAI/MiniMax-M2.5",
    "deepseek-v2-lite": "deepseek-ai/DeepSeek-V2-Lite-Chat",
    "deepseek-v3": "deepseek-ai/DeepSeek-V3",
    "deepseek-v3.2": "deepseek-ai/DeepSeek-V3.2",
    **{f"deepseek-v4-{size}": f"deepseek-ai/DeepSeek-V4-{size.title()}" for size in ("flash", "pro")},
    "kimi-k2": "moonshotai/Kimi-K2-Instruct",
    "qwen3-next-80b-a3b": "Qwen/Qwen3-Next-80B-A3B-Instruct",
    **{f"qwen3.5-{size}": f"Qwen/Qwen3.5-{size.upper()}" for size in ("27b", "35b-a3b", "122b-a10b", "397b-a17b")},
    "nemotron-3-nano-30b-a3b": "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "nemotron-3-super-120b-a12b": "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16",
    "gemma-4-26b-a4b": "google/gemma-4-26B-A4B-it",
    "gemma-4-31b": "google/gemma-4-31B-it",
    "glm-4.6": "zai-org/GLM-4.6",
    "glm-5": "zai-org/GLM-5",
}
# The context and the rotary base of the checkpoints that reach their preset's context only when YaRN is turned on.
UNSTRETCHED = {f"qwen2.5-{size}b": (32768, 1e6) for size in (7, 14, 72)}

_OTHER_NAMES = {
    "bert": "bert-base",
    "bert-base-uncased": "bert-base",
    "vit": "vit-b-16",
    "vit-base": "vit-b-16",
    "t5": "t5-small",
    "whisper": "whisper-small",
    "mistral": "mistral-7b",
    "mixtral": "mixtral-8x7b",
    "qwen": "qwen2.5-7b",
}


def _folded(name: str) -> str:
    return re.sub(r"[-_ /]", "", name.casefold())


_BY_FOLDED = {_folded(name): preset for name, preset in ({name: name for name in PRESETS} | _OTHER_NAMES).items()}


def preset_name(name: str) -> str | None:
    """The preset that `name` spells, whatever its case and separators: ResNet50 and ViT-B/16 both work."""
    return _BY_FOLDED.get(_folded(name))
