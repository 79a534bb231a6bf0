"""The workload of a diffusers pipeline, from its configurations."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from runcast.base import extras
from runcast.base.errors import NoGenerate, RuncastError
from runcast.base.options import positive
from runcast.sources.workloads.adapting import adapt, trainable_precision
from runcast.sources.workloads.architectures import build_architecture
from runcast.sources.workloads.diffusion import FAMILIES, Diffusion
from runcast.sources.workloads.losses import default_loss
from runcast.sources.workloads.naming import Published
from runcast.sources.workloads.tensors import DTYPES
from runcast.sources.workloads.workload import Inputs, Repeat, Workload
from runcast.trace.size_limits import check_size
from runcast.trace.workload_options import Options

MAX_STEPS = 1000
MAX_TEXT_TOKENS = 4096

# The pipeline's own keywords. Their defaults are read from its class.
_SETTINGS = ("num_inference_steps", "guidance_scale", "max_sequence_length")

Build = Callable[[Callable[[], nn.Module]], nn.Module]


def pipeline_workload(
    model: Published, given: Mapping[str, Any], options: Options, build: Build, *, weights: bool
) -> Workload:
    extras.require("diffusion", "A diffusers pipeline")
    import diffusers

    name, figures = model
    if figures["pipeline"] not in FAMILIES:
        raise RuncastError(
            f"{name} is a {figures['pipeline']}, and runcast knows {', '.join(FAMILIES)}. "
            "Give its denoiser as file.py:factory."
        )
    family = FAMILIES[figures["pipeline"]]
    defaults = inspect.signature(getattr(diffusers, figures["pipeline"]).__call__).parameters
    settings = _settings(name, {key: defaults[key].default for key in _SETTINGS if key in defaults}, given, options)
    notes = []
    if options.dtype is None:
        notes.append(f"The pipeline is taken to be loaded in {family.usual_dtype}.")
    stored = replace(options, dtype=options.dtype or family.usual_dtype)
    module: Any = build(partial(_assembled, model, family, stored))
    options = trainable_precision(module.denoiser, options, notes)
    options = replace(options, dtype=options.dtype or stored.dtype, batch=options.batch or 1)
    _adapt(module, options, notes)

    scale = 2 ** (len(module.autoencoder.config.block_out_channels) - 1)
    options = replace(options, image_size=(side := options.image_size or module.latent_side * scale))
    if side % (scale * module.patch):
        raise RuncastError(f"image_size must be a multiple of {scale * module.patch} for {name}, not {side}.")
    check_size(options)
    repeat = None
    if options.mode == "train":
        notes.append("Each step encodes its images and prompts with the frozen VAE and text encoders.")
    else:
        calls = _denoiser_calls(figures["scheduler"], settings["num_inference_steps"])
        module.guided = module.takes_guidance and settings["guidance_scale"] > 1
        module.calls = calls if weights else 1
        repeat = None if weights else Repeat((family.denoiser_name, "guidance", "scheduler"), calls)
        doubled = ", each on the prompt and on the empty one" * module.guided
        notes.append(f"{settings['num_inference_steps']} steps make {calls} calls of the denoiser{doubled}.")
    if model.is_quantized or any(Published("", part[1]).is_quantized for part in _parts(figures).values()):
        notes.append("The pipeline's own quantization is left out, so every weight has its full size.")
    make_inputs = partial(_inputs, module, scale, settings.get("max_sequence_length"), weights)
    args, kwargs = make_inputs(options)
    return Workload(
        name,
        module,
        args,
        kwargs,
        options,
        default_loss,
        borrowed=False,
        notes=tuple(notes),
        make_inputs=make_inputs,
        repeat=repeat,
    )


def _settings(name: str, defaults: dict[str, Any], given: Mapping[str, Any], options: Options) -> dict[str, Any]:
    if options.mode == "generate":
        raise NoGenerate(f'{name} makes its images in mode "forward". The mode "generate" is for tokens.')
    unused = [key for key in ("seq", "task") if getattr(options, key)]
    if options.attention == "eager":
        unused.append("attention")
    if unused:
        raise RuncastError(f"{unused[0]} does not apply to a diffusion pipeline. Leave it out.")
    if unknown := given.keys() - defaults.keys():
        raise RuncastError(f"{name} takes no {min(unknown)}. It takes {', '.join(defaults)}.")
    if options.mode == "train" and given.keys() - {"max_sequence_length"}:
        raise RuncastError("a training step calls the denoiser once, without guidance. Leave steps and guidance out.")
    settings = defaults | dict(given)
    for key, limit in (("num_inference_steps", MAX_STEPS), ("max_sequence_length", MAX_TEXT_TOKENS)):
        if positive(key, settings.get(key, 1)) > limit:
            raise RuncastError(f"{key} is over the limit of {limit:,}.")
    if type(settings["guidance_scale"]) not in (int, float) or not settings["guidance_scale"] >= 0:
        raise RuncastError(f"guidance_scale must be a number of at least 0, not {settings['guidance_scale']!r}.")
    return settings


def _parts(figures: Mapping[str, Any]) -> dict[str, Any]:
    return {name: part for name, part in figures.items() if isinstance(part, tuple | list) and name != "scheduler"}


def _diffusers_class(name: str, base: str) -> Any:
    import diffusers

    kind = getattr(diffusers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, getattr(diffusers, base))):
        raise RuncastError(f"diffusers {diffusers.__version__} has no {name}. A newer release may have it.")
    return kind


def _assembled(model: Published, family: type[Diffusion], options: Options) -> Diffusion:
    parts = {}
    for name, (kind, config) in _parts(model.figures).items():
        if name.startswith("text_encoder"):
            figures = {**config, "architectures": [kind]}
            parts[name] = build_architecture(f"{model.name}/{name}", figures, Options(dtype=options.dtype))
        else:
            parts[name] = _cast(_diffusers_class(kind, "ModelMixin").from_config(config), options.storage_dtype)
    if missing := [name for name in ("text_encoder", family.denoiser_name, "vae") if name not in parts]:
        raise RuncastError(f"{model.name} has no {missing[0]}, so it does not make images from text.")
    return family(parts, model.figures).eval()


def _cast(module: nn.Module, dtype: str) -> nn.Module:
    """A diffusers model's own `to` prints a warning about layers to keep in fp32, even if it has none."""
    return nn.Module.to(module, DTYPES[dtype])


def _adapt(module: Diffusion, options: Options, notes: list[str]) -> None:
    """As in diffusers' training scripts, only the denoiser learns, and the rest is held in the type that it runs in."""
    frozen = options.compute_dtype if options.autocast else options.storage_dtype
    for part in (*module.encoders, module.autoencoder):
        _cast(part, frozen).requires_grad_(False)
    if module.upcasts_vae and frozen == "fp16" and module.autoencoder.config.force_upcast:
        _cast(module.autoencoder, "fp32")
        notes.append("The VAE overflows in fp16, so it runs in fp32, as in diffusers.")
    denoiser = _cast(module.denoiser, options.storage_dtype)
    module.add_module(module.denoiser_name, adapt(denoiser, replace(options, attention=None), notes, borrowed=False))


def _denoiser_calls(scheduler: tuple[str, dict[str, Any]], steps: int) -> int:
    """Some schedulers call it twice in a step, or once more in all."""
    kind, config = scheduler
    try:
        built = _diffusers_class(kind, "SchedulerMixin").from_config(config)
        built.set_timesteps(steps, **{"mu": 1.0} if config.get("use_dynamic_shifting") else {})
    except (ValueError, TypeError, NotImplementedError) as error:
        raise RuncastError(f"the pipeline's scheduler cannot take {steps} steps: {error}") from error
    return len(built.timesteps)


def _inputs(module: Diffusion, scale: int, text_tokens: int | None, weights: bool, options: Options) -> Inputs:
    """Prompts are padded to each encoder's full length."""
    batch, side = options.batch or 1, options.image_size or 0
    dtype = DTYPES[options.compute_dtype if options.autocast else options.storage_dtype]

    def floats(*shape: int) -> torch.Tensor:
        values = torch.empty(shape, dtype=dtype, device="cpu" if weights else "meta")
        return values.normal_(generator=torch.Generator().manual_seed(0)) if weights else values

    lengths = [getattr(part.config, "max_position_embeddings", None) or text_tokens for part in module.encoders]
    prompts = [torch.full((batch, length or 1), 3, device="cpu") for length in lengths]
    noise = floats(batch, module.autoencoder.config.latent_channels, side // scale, side // scale)
    return (noise, *prompts), {"images": floats(batch, 3, side, side)} if options.mode == "train" else {}
