"""A text-to-image pipeline as one module: its text encoders, its denoiser's steps and its decoder."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

Conditions = dict[str, Any]  # keyword inputs of the denoiser


class Diffusion(nn.Module):
    """Stable Diffusion. It makes images from noise or, given images to train on, the loss of one denoising step."""

    denoiser_name = "unet"
    usual_dtype = "fp16"
    upcasts_vae = False
    patch = 1  # latent pixels to a side of what the denoiser takes as one

    def __init__(self, parts: Mapping[str, nn.Module], index: Mapping[str, Any]) -> None:
        super().__init__()
        for name, part in parts.items():
            self.add_module(name, part)
        self.guidance, self.scheduler = _Doubling(), _EulerStep()
        self.index = index
        self.calls, self.guided = 1, False

    @property
    def denoiser(self) -> Any:
        return self._modules[self.denoiser_name]

    @property
    def encoders(self) -> list[Any]:
        return [part for name, part in self._modules.items() if name.startswith("text_encoder")]

    @property
    def autoencoder(self) -> Any:
        return self._modules["vae"]

    @property
    def latent_side(self) -> int:
        """The side of the latents that the denoiser takes by default."""
        side = self.denoiser.config.sample_size
        return side if isinstance(side, int) else side[0]

    @property
    def takes_guidance(self) -> bool:
        """Whether a guidance scale makes the denoiser run on the empty prompt too."""
        return getattr(self.denoiser.config, "time_cond_proj_dim", None) is None

    def train(self, mode: bool = True) -> "Diffusion":
        super().train(False)
        self.training = mode
        self.denoiser.train(mode)
        return self

    def forward(self, noise: torch.Tensor, *prompts: torch.Tensor, images: torch.Tensor | None = None) -> Any:
        vae = self.autoencoder
        with torch.no_grad():
            conditions = self.encode(prompts)
            if images is not None:
                noisy = vae.encode(images.to(vae.dtype)).latent_dist.mean.to(noise.dtype) + noise
        if images is not None:
            return nn.functional.mse_loss(self.denoise(noisy, conditions).float(), noise.float())
        if self.guided:
            conditions = {
                name: torch.cat([each, conditions[name]]) for name, each in self.empty(prompts, conditions).items()
            }
        for _ in range(self.calls):
            noise = self.scheduler(noise, self.denoise(self.guidance(noise) if self.guided else noise, conditions))
        return vae.decode(noise.to(vae.dtype), return_dict=False)[0]

    def encode(self, prompts: tuple[torch.Tensor, ...]) -> Conditions:
        return {"text": self.encoders[0](prompts[0])[0]}

    def empty(self, prompts: tuple[torch.Tensor, ...], conditions: Conditions) -> Conditions:
        """The conditions of the empty prompt, which is padded to the same length."""
        return self.encode(prompts)

    def denoise(self, latents: torch.Tensor, conditions: Conditions) -> torch.Tensor:
        width = self.denoiser.config.time_cond_proj_dim
        more = {"timestep_cond": latents.new_ones(len(latents), width)} if width else {}
        if "pooled" in conditions:
            more["added_cond_kwargs"] = {
                "text_embeds": conditions["pooled"],
                "time_ids": latents.new_ones(len(latents), 6),
            }  # type: ignore[assignment]
        return self.denoiser(latents, _times(latents), conditions["text"], return_dict=False, **more)[0]


class DiffusionXL(Diffusion):
    upcasts_vae = True

    def encode(self, prompts: tuple[torch.Tensor, ...]) -> Conditions:
        outputs = [part(each, output_hidden_states=True) for part, each in zip(self.encoders, prompts, strict=True)]
        return {"text": torch.cat([each.hidden_states[-2] for each in outputs], -1), "pooled": outputs[-1][0]}

    def empty(self, prompts: tuple[torch.Tensor, ...], conditions: Conditions) -> Conditions:
        if self.index.get("force_zeros_for_empty_prompt", True):
            return {name: torch.zeros_like(each) for name, each in conditions.items()}
        return self.encode(prompts)


class Diffusion3(Diffusion):
    denoiser_name = "transformer"
    patch = 2

    def encode(self, prompts: tuple[torch.Tensor, ...]) -> Conditions:
        clips = [part(each, output_hidden_states=True) for part, each in zip(self.encoders[:2], prompts, strict=False)]
        long = self.encoders[2](prompts[2])[0]
        short = torch.cat([each.hidden_states[-2] for each in clips], -1)
        text = torch.cat([nn.functional.pad(short, (0, long.shape[-1] - short.shape[-1])), long], -2)
        return {"encoder_hidden_states": text, "pooled_projections": torch.cat([each[0] for each in clips], -1)}

    def denoise(self, latents: torch.Tensor, conditions: Conditions) -> torch.Tensor:
        return self.denoiser(latents, timestep=_times(latents), return_dict=False, **conditions)[0]


class Flux(Diffusion):
    denoiser_name = "transformer"
    usual_dtype = "bf16"
    patch = 2
    latent_side = 128
    takes_guidance = False  # the scale is an input of the denoiser

    def encode(self, prompts: tuple[torch.Tensor, ...]) -> Conditions:
        clip, t5 = self.encoders
        return {"pooled_projections": clip(prompts[0]).pooler_output, "encoder_hidden_states": t5(prompts[1])[0]}

    def denoise(self, latents: torch.Tensor, conditions: Conditions) -> torch.Tensor:
        patches = nn.functional.pixel_unshuffle(latents, self.patch)
        tokens = patches.flatten(2).transpose(1, 2).contiguous()
        predicted = self.denoiser(
            tokens,
            timestep=_times(latents),
            guidance=_times(latents) if self.denoiser.config.guidance_embeds else None,
            img_ids=latents.new_zeros(tokens.shape[1], 3),
            txt_ids=latents.new_zeros(conditions["encoder_hidden_states"].shape[1], 3),
            return_dict=False,
            **conditions,
        )[0]
        return nn.functional.pixel_shuffle(predicted.transpose(1, 2).reshape(patches.shape), self.patch)


FAMILIES: dict[str, type[Diffusion]] = {
    "StableDiffusionPipeline": Diffusion,
    "LatentConsistencyModelPipeline": Diffusion,
    "StableDiffusionXLPipeline": DiffusionXL,
    "StableDiffusion3Pipeline": Diffusion3,
    "FluxPipeline": Flux,
}


def _times(latents: torch.Tensor) -> torch.Tensor:
    return torch.ones_like(latents[:, 0, 0, 0])


class _Doubling(nn.Module):
    def forward(self, latents: torch.Tensor) -> torch.Tensor:
        return torch.cat([latents, latents])


class _EulerStep(nn.Module):
    """A stand-in for any scheduler, whose arithmetic is a few passes over the latents."""

    def forward(self, latents: torch.Tensor, predicted: torch.Tensor) -> torch.Tensor:
        if len(predicted) != len(latents):
            unguided, guided = predicted.chunk(2)
            predicted = torch.lerp(unguided, guided, 5.0)
        return latents.add(predicted, alpha=-0.01)
