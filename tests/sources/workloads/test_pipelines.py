import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import runcast
from runcast import RuncastError

diffusers = pytest.importorskip("diffusers")


class Tokenizer:
    """Pads every prompt to the length asked for."""

    model_max_length, padding_side, added_tokens_encoder = 77, "right", {}

    tokenize = staticmethod(str.split)

    def __call__(self, prompt, max_length=77, **_):
        return SimpleNamespace(input_ids=torch.full((len(prompt) if isinstance(prompt, list) else 1, max_length), 3))


def clip(kind="CLIPTextModel"):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "projection_dim": 16, "num_attention_heads": 2}
    return getattr(transformers, kind)(transformers.CLIPTextConfig(num_hidden_layers=2, **sizes))


def t5():
    return transformers.T5EncoderModel(transformers.T5Config(d_model=32, d_ff=32, d_kv=8, num_heads=2, num_layers=1))


def parts_of(family):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = diffusers.AutoencoderKL(block_out_channels=[8, 8], norm_num_groups=4, shift_factor=0.1, **blocks)
    unet = {"block_out_channels": [8, 16], "norm_num_groups": 4, "attention_head_dim": 2, "sample_size": 8}
    unet |= {"down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"], "layers_per_block": 1}
    unet |= {"up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"]}
    joint = {"num_layers": 2, "attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 32}
    flow = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=family == "Flux")
    if family == "StableDiffusion":
        denoiser = diffusers.UNet2DConditionModel(cross_attention_dim=16, **unet)
        scheduler = diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1)
        return {"vae": vae, "text_encoder": clip(), "unet": denoiser, "scheduler": scheduler}
    if family == "StableDiffusionXL":
        added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
        denoiser = diffusers.UNet2DConditionModel(
            cross_attention_dim=32, projection_class_embeddings_input_dim=40, **added, **unet
        )
        encoders = {"text_encoder": clip(), "text_encoder_2": clip("CLIPTextModelWithProjection")}
        return {"vae": vae, **encoders, "unet": denoiser, "scheduler": diffusers.HeunDiscreteScheduler()}
    if family == "StableDiffusion3":
        sizes = {"in_channels": 4, "out_channels": 4, "caption_projection_dim": 16, "pooled_projection_dim": 32}
        encoders = {name: clip("CLIPTextModelWithProjection") for name in ("text_encoder", "text_encoder_2")}
        denoiser = diffusers.SD3Transformer2DModel(sample_size=8, **sizes, **joint)
        return {"vae": vae, **encoders, "text_encoder_3": t5(), "transformer": denoiser, "scheduler": flow}
    sizes = {"in_channels": 16, "num_single_layers": 1, "pooled_projection_dim": 16, "axes_dims_rope": [2, 2, 4]}
    denoiser = diffusers.FluxTransformer2DModel(guidance_embeds=True, **sizes, **joint)
    return {"vae": vae, "text_encoder": clip(), "text_encoder_2": t5(), "transformer": denoiser, "scheduler": flow}


def saved(family, folder):
    """The pipeline, whose configs are written as diffusers writes them."""
    parts = parts_of(family)
    tokenizers = {name.replace("text_encoder", "tokenizer"): Tokenizer() for name in parts if "text" in name}
    absent = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    pipeline = getattr(diffusers, f"{family}Pipeline")(
        **parts, **tokenizers, **absent if family == "StableDiffusion" else {}
    )
    pipeline.save_config(folder)
    for name, part in parts.items():
        (part.config.save_pretrained if "text" in name else part.save_config)(folder / name)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@pytest.fixture(scope="module")
def sdxl(tmp_path_factory):
    saved("StableDiffusionXL", folder := tmp_path_factory.mktemp("sdxl"))
    return folder


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("StableDiffusion", {}),
        ("StableDiffusionXL", {}),
        ("StableDiffusionXL", {"guidance_scale": 0}),
        ("StableDiffusion3", {}),
        ("Flux", {}),
    ],
)
def test_macs_are_those_of_the_real_pipeline(family, settings, tmp_path):
    pipeline, settings = saved(family, tmp_path), {"num_inference_steps": 3, **settings}
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        pipeline(["a", "b"], height=16, width=16, output_type="pt", **settings)
    profile = runcast.profile(tmp_path, kwargs=settings, batch=2, image_size=16, dtype="fp32")
    assert 2 * profile.macs == counter.get_total_flops()
    assert profile.params == sum(
        weight.numel() for part in pipeline.components.values() for weight in getattr(part, "parameters", list)()
    )


def test_steps_that_are_derived_equal_steps_that_run(sdxl):
    derived, run = (
        runcast.profile(sdxl, kwargs={"num_inference_steps": 2}, dtype="fp32", weight_free=free)
        for free in (True, False)
    )
    assert (derived.macs, derived.bytes_moved) == (run.macs, run.bytes_moved)
    ours, theirs = (runcast.predict(each, on="l4") for each in (derived, run))
    assert ours.seconds == pytest.approx(theirs.seconds, rel=0.02)
    assert ours.peak_memory_bytes == pytest.approx(theirs.peak_memory_bytes, rel=0.01)


def test_only_the_denoiser_is_trained(sdxl):
    whole = runcast.profile(sdxl, mode="train", batch=2)
    assert whole.trainable_params == whole.modules["unet"].params
    assert "autocast" in " ".join(whole.notes)
    adapted = runcast.profile(sdxl, mode="train", batch=2, lora_rank=2, checkpointing=True)
    assert 0 < adapted.trainable_params == adapted.params - whole.params < whole.trainable_params
    assert adapted.recomputed_macs > 0


def test_command_line_sets_the_steps(cli, sdxl):
    few, many = (
        json.loads(cli("predict", sdxl, "--on", "l4", "--steps", steps, "--batch", 2, "--json").stdout)[0]
        for steps in (2, 20)
    )
    assert 5 < many["seconds"] / few["seconds"] < 13
    assert "for diffusion pipelines" in cli("profile", "distilgpt2", "--steps", 2).stderr


def test_preset_has_the_published_parameters():
    modules = runcast.profile("FLUX.1 dev", batch=2).modules
    assert (modules["transformer"].params, modules["text_encoder_2"].params) == (11_901_408_320, 4_762_310_656)


def test_pipeline_is_fetched_by_its_id_without_weights(sdxl, monkeypatch):
    import huggingface_hub as hub

    def metadata(url, **_):
        if url.endswith("main/config.json"):
            raise type("Missing", (Exception,), {"response": SimpleNamespace(status_code=404)})

    fetched = []
    monkeypatch.setattr(hub, "get_hf_file_metadata", metadata)
    monkeypatch.setattr(hub, "hf_hub_download", lambda _, file: fetched.append(file) or sdxl / file)
    assert runcast.profile("org/pipeline", batch=2).macs == runcast.profile(sdxl, batch=2).macs
    assert len(fetched) == 6
    assert all(file.endswith(".json") for file in fetched)


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ({"unet": ["my_unet", "Unet"]}, {}, "code that comes with it"),
        ({"unet": ["diffusers", "DiffusionPipeline"]}, {}, "has no DiffusionPipeline"),
        ({"_class_name": "WanPipeline"}, {}, "runcast knows StableDiffusionPipeline"),
        ({}, {"image_size": 15}, "multiple of 2"),
        ({}, {"mode": "generate"}, 'mode "forward"'),
        ({}, {"kwargs": {"num_inference_steps": 10**6}}, "limit of 1,000"),
    ],
)
def test_what_cannot_be_built_is_refused(sdxl, tmp_path, change, options, cause):
    index = shutil.copytree(sdxl, tmp_path / "copy") / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    with pytest.raises(RuncastError, match=cause):
        runcast.profile(index.parent, **options)


def test_users_own_diffusers_model_keeps_its_config():
    vae = parts_of("Flux")["vae"]
    before = dict(vae.config)
    assert runcast.profile(vae, torch.ones(2, 3, 16, 16)).macs > 0
    assert dict(vae.config) == before
