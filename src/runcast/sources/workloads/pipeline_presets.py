"""Built-in diffusion pipelines: architecture figures from each one's published configurations."""

from typing import Any

Part = tuple[str, dict[str, Any]]  # a class of diffusers or transformers, and its config


def _clip(kind: str, layers: int, width: int, activation: str) -> Part:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "projection_dim": width}
    figures = {"num_hidden_layers": layers, "num_attention_heads": width // 64, "hidden_act": activation, **sizes}
    return kind, {"model_type": "clip_text_model", **figures}


def _vae(latent_channels: int, **figures: Any) -> Part:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    sizes = {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "latent_channels": latent_channels}
    return "AutoencoderKL", blocks | sizes | figures


_CLIP_L = _clip("CLIPTextModel", 12, 768, "quick_gelu")
_T5_XXL = {
    **{"model_type": "t5", "d_model": 4096, "d_ff": 10240, "d_kv": 64, "num_heads": 64, "num_layers": 24},
    **{"feed_forward_proj": "gated-gelu", "vocab_size": 32128, "dtype": "bfloat16"},
}
_SDXL_UNET = {
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    **{"block_out_channels": [320, 640, 1280], "attention_head_dim": [5, 10, 20]},
    **{"transformer_layers_per_block": [1, 2, 10], "cross_attention_dim": 2048, "use_linear_projection": True},
    **{"addition_embed_type": "text_time", "addition_time_embed_dim": 256, "sample_size": 128},
    "projection_class_embeddings_input_dim": 2816,
}

PIPELINES: dict[str, dict[str, Any]] = {
    "sd-1.5": {
        "pipeline": "StableDiffusionPipeline",
        "text_encoder": _CLIP_L,
        "unet": ("UNet2DConditionModel", {"cross_attention_dim": 768, "sample_size": 64}),
        "vae": _vae(4),
        "scheduler": ("PNDMScheduler", {"skip_prk_steps": True}),
    },
    "sdxl": {
        "pipeline": "StableDiffusionXLPipeline",
        "text_encoder": _CLIP_L,
        "text_encoder_2": _clip("CLIPTextModelWithProjection", 32, 1280, "gelu"),
        "unet": ("UNet2DConditionModel", _SDXL_UNET),
        "vae": _vae(4),
        "scheduler": ("EulerDiscreteScheduler", {}),
    },
    "flux.1-dev": {
        "pipeline": "FluxPipeline",
        "text_encoder": _CLIP_L,
        "text_encoder_2": ("T5EncoderModel", _T5_XXL),
        "transformer": ("FluxTransformer2DModel", {"guidance_embeds": True}),
        "vae": _vae(16, use_quant_conv=False, use_post_quant_conv=False),
        "scheduler": ("FlowMatchEulerDiscreteScheduler", {}),
    },
}
