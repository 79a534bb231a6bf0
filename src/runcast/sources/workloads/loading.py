"""Any kind of model becomes a workload."""

import inspect
import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from runcast.base import extras
from runcast.base.errors import NoGenerate, RuncastError, describe, did_you_mean
from runcast.base.host_memory import available_bytes
from runcast.base.options import positive
from runcast.base.units import format_bytes
from runcast.sources.workloads.adapting import adapt, materialized, own_attention, trainable_precision
from runcast.sources.workloads.alexnet import alexnet
from runcast.sources.workloads.checkpoint_notes import stand_in_notes, unread_notes
from runcast.sources.workloads.checkpoints import WeightFormat, checkpoint_of, scheme_of, stated, stored_formats
from runcast.sources.workloads.configs import is_timm_config
from runcast.sources.workloads.factories import call_factory
from runcast.sources.workloads.inferring import check_length, input_maker
from runcast.sources.workloads.losses import classification_loss, default_loss, named_loss
from runcast.sources.workloads.mlx_configs import mlx_notes, mlx_scheme
from runcast.sources.workloads.naming import Published, find_published, is_factory
from runcast.sources.workloads.pictures import pictures_for, takes_pictures
from runcast.sources.workloads.presets import ALEXNET
from runcast.sources.workloads.resizing import given_inputs
from runcast.sources.workloads.tensors import own_dtype, tensors_in
from runcast.sources.workloads.weightless import build_weightless
from runcast.sources.workloads.workload import Inputs, Loss, Workload
from runcast.trace.size_limits import check_size
from runcast.trace.trace import Checkpoint
from runcast.trace.workload_options import Options

Model = nn.Module | Published | str | os.PathLike[str]

_LARGE_PARAMETERS = 10**9


def load_workload(
    model: Model,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Options,
    loss: Loss | str | None = None,
    weights: bool = False,
) -> Workload:
    """With `weights`, a named model gets random weights, the same each time. Without, its parameters are on meta."""
    loss = named_loss(loss) if isinstance(loss, str) else loss
    if loss is not None and not callable(loss):
        raise RuncastError(f"loss must be a function of the model's output, not {type(loss).__name__}.")
    if weights and options.quantize not in (None, "none"):
        raise RuncastError("quantize is a what-if for predictions. To run a quantised model, give it as a factory.")
    check_size(options)
    if isinstance(model, str | os.PathLike) and not is_factory(name := os.fspath(model).strip()):
        model = find_published(name)
    inputs = _as_inputs(args, kwargs)
    sizes: dict[str, int] = {}
    notes: list[str] = []
    formats: dict[nn.Parameter, WeightFormat] = {}
    checkpoint = Checkpoint()
    with torch.random.fork_rng([]), torch.inference_mode(False):
        torch.default_generator.manual_seed(0)
        if isinstance(model, nn.Module):
            name, module = type(getattr(model, "_orig_mod", model)).__name__, model
        elif isinstance(model, Published) and model.is_pipeline:
            return _pipeline(model, inputs, options, loss, weights)
        elif isinstance(model, Published):
            name = model.name
            module, options, formats, checkpoint = _published(*model, options, weights=weights)
            notes += checkpoint.notes
        elif not isinstance(model, str | os.PathLike):
            raise RuncastError(f"a model is a torch.nn.Module, a name or a path, not {type(model).__name__}.")
        else:
            name = os.fspath(model).strip()
            (module, *made), sizes = call_factory(name, options, weights=weights)
            made_args, made_kwargs = _as_inputs(*made)
            inputs = (inputs[0] or made_args, made_kwargs | inputs[1])
        borrowed = module is model
        if options.task is not None and not isinstance(model, Published):
            raise RuncastError("task picks the head of a preset or a config, but this model is already built.")
        checkpoint = replace(checkpoint, lacks_generate=not callable(getattr(module, "generate", None)))
        if options.mode == "generate" and checkpoint.lacks_generate:
            raise NoGenerate(
                f'{name} ({type(module).__name__}) has no generate(). Use mode "forward", or a task such as causal-lm.'
            )
        # Only a loss can hold on to them.
        originals = dict(module.named_parameters()) if borrowed and loss else {}
        bare = Workload(name, module, *inputs, options, loss or default_loss, borrowed=borrowed)
        tables = (table for part in module.modules() for table in (part._parameters, part._buffers))
        if any(each is not None and nn.parameter.is_lazy(each) for table in tables for each in table.values()):
            fed = _with_inputs(replace(bare, options=replace(options, dtype=None)), sizes, weights)
            module = materialized(module, (fed.args, dict(fed.kwargs)), weights=weights)
        options = trainable_precision(module, options, notes)
        module = adapt(module, options, notes, borrowed=borrowed)
    named = dict(module.named_parameters()) if formats or originals else {}
    unadapted = {path.replace("base_layer.", ""): path for path in named} | {path: path for path in named}
    bare = replace(
        bare,
        module=module,
        options=options,
        notes=tuple(notes),
        formats={path: formats[each].name for path, each in named.items() if each in formats},
        checkpoint=checkpoint,
        originals={each: unadapted.get(path, path) for path, each in originals.items()},
    )
    return _with_inputs(bare, sizes, weights)


def _pipeline(model: Published, inputs: Inputs, options: Options, loss: Loss | None, weights: bool) -> Workload:
    from runcast.sources.workloads.pipeline_loading import pipeline_workload

    if inputs[0] or loss:
        raise RuncastError(f"{model.name} is a diffusion pipeline, which makes its own inputs and its own loss.")

    def build(builder: Callable[[], nn.Module]) -> nn.Module:
        module = _build(model.name, builder)
        return _build(model.name, builder, like=module) if weights else module

    return pipeline_workload(model, inputs[1], options, build, weights=weights)


def _with_inputs(workload: Workload, sizes: Mapping[str, int], weights: bool) -> Workload:
    if _has_inputs(workload):
        return _with_given_inputs(workload, sizes, weights)
    return _with_inferred_inputs(workload, weights)


def _has_inputs(workload: Workload) -> bool:
    """Keyword settings alone, such as num_beams, add to inferred inputs, unless the model needs nothing more."""
    if workload.args or tensors_in(workload.kwargs):
        return True
    inner = getattr(workload.module, "_orig_mod", workload.module)
    try:
        inspect.signature(inner.forward).bind(**workload.kwargs)
    except (TypeError, ValueError):
        return False
    return not hasattr(inner, "main_input_name")


def _as_inputs(args: Any, kwargs: Any) -> Inputs:
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise RuncastError(f"kwargs must be a dict of keyword inputs, not {type(kwargs).__name__}.")
    if args is None:
        args = ()
    positional = tuple(args) if type(args) in (tuple, list) else (args,)
    return positional, dict(kwargs or {})


def _builder(name: str, figures: Mapping[str, Any], options: Options) -> Callable[[], nn.Module]:
    if figures is not ALEXNET and not is_timm_config(figures):
        from runcast.sources.workloads.architectures import build_architecture

        return partial(build_architecture, name, figures, options)
    if options.task not in (None, "image-classification"):
        raise RuncastError(f'{name} has no head for the task "{options.task}". It classifies images.')
    if figures is ALEXNET:
        return alexnet
    return _timm_builder(figures["architecture"], options, num_classes=figures.get("num_classes"))


def _published(
    name: str, figures: Mapping[str, Any], options: Options, *, weights: bool
) -> tuple[nn.Module, Options, dict[nn.Parameter, WeightFormat], Checkpoint]:
    """The model with the dtype and the quantised weights that its checkpoint has, unless the options say otherwise."""
    scheme, for_mlx = scheme_of(figures), mlx_scheme(figures)
    notes = mlx_notes(for_mlx) if for_mlx else []
    module = _build(name, _builder(name, figures, options))
    if options.dtype is None and not stated(figures, "dtype", "torch_dtype"):
        # Configs from before 16-bit checkpoints name no dtype either. Those models are small, or have no rotary angles.
        rotary = any("Rotary" in type(part).__name__ for part in module.modules())
        if scheme or for_mlx or (rotary and sum(each.numel() for each in module.parameters()) > _LARGE_PARAMETERS):
            options = replace(options, dtype="bf16")
            module = _build(name, _builder(name, figures, options))
            notes.append("The config names no dtype, so bf16 is assumed.")
    if weights:
        module = _build(name, _builder(name, figures, options), like=module)
    if options.task is None and not options.trust_remote_code:
        notes += stand_in_notes(figures, module)
    applied = {} if weights or options.quantize == "none" else scheme
    formats = stored_formats(applied, module) if applied else {}
    notes += unread_notes(figures, applied, module)
    if scheme and options.quantize is None:
        sizes: Counter[str] = Counter()
        for weight, stored in formats.items():
            sizes[stored.name] += weight.numel()
        options = replace(options, quantize=max(sizes, key=sizes.__getitem__, default=None))
        notes.append(
            f"The config's quantization is taken as {' and '.join(sizes)}."
            if sizes
            else "The config's quantization is left out, so every weight has its full size."
        )
    return module, options, formats, replace(checkpoint_of(figures, applied, formats), notes=tuple(notes))


def _timm_builder(name: str, options: Options, **settings: Any) -> Callable[[], nn.Module]:
    extras.require("vision", "A timm model")
    import timm

    if not timm.is_model(name):
        raise RuncastError(f'timm has no model "{name}".{did_you_mean(name, timm.list_models())}')
    fixed = getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False)
    size = {"img_size": options.image_size} if fixed and options.image_size else {}
    return partial(timm.create_model, name, pretrained=False, **size, **settings)


def _build(name: str, build: Callable[[], nn.Module], like: nn.Module | None = None) -> nn.Module:
    """Builds a model without weights or, given the model so built as `like`, with random ones."""
    try:
        if like is None:
            return build_weightless(build)
        size, free = sum(weight.nbytes for weight in like.parameters()), available_bytes()
        if size > free:
            raise RuncastError(
                f"running {name} needs {format_bytes(size)} for its weights, and this machine has "
                f"{format_bytes(free)} free. Choose a smaller model, or predict it, which needs no weights."
            )
        return build()
    except RuncastError:
        raise
    except Exception as error:  # a config can fail a constructor in any way
        raise RuncastError(f"cannot build {name} from its configuration: {describe(error)}") from error


def _weights_or_inputs(workload: Workload) -> list[torch.Tensor]:
    weights = [each for name, each in workload.module.named_parameters() if "lora_" not in name]
    return list(weights) or tensors_in((workload.args, workload.kwargs))


def _settled(workload: Workload, options: Options) -> Options:
    dtype = options.dtype or own_dtype(_weights_or_inputs(workload))
    attends = any("Attention" in type(part).__name__ for part in workload.module.modules())
    attention = options.attention or (own_attention(workload.module) if attends else None)
    quantize = None if options.quantize == "none" else options.quantize
    return replace(options, dtype=dtype, attention=attention, quantize=quantize)


def _with_given_inputs(workload: Workload, sizes: Mapping[str, int], weights: bool) -> Workload:
    module, asked = workload.module, workload.options
    given = given_inputs(
        module, (workload.args, dict(workload.kwargs)), sizes, cast=asked.dtype is not None, weights=weights
    )
    options = _settled(workload, given.resolve(asked))
    resized = [name for name, size in given.sizes.items() if size != getattr(options, name)]
    # Rotary models do run past their stated limit, so inputs made by their user are taken as they are.
    has_table = not getattr(getattr(module, "config", None), "rope_parameters", None)
    if getattr(module, "main_input_name", None) == "input_ids" and (has_table or "seq" in resized):
        check_length(workload.name, module, options)
    notes = [f"The given inputs were repeated or cut to {name} {getattr(options, name)}." for name in resized]
    args, kwargs = given(options)
    return replace(
        workload,
        args=args,
        kwargs=kwargs,
        options=options,
        notes=(*workload.notes, *notes),
        make_inputs=given if given.batch_axis is not None else None,
    )


def _with_inferred_inputs(workload: Workload, weights: bool) -> Workload:
    settings, notes = dict(workload.kwargs), list(workload.notes)
    options = workload.options
    if options.mode == "generate":
        given = settings.pop("max_new_tokens", None)
        options = replace(options, new_tokens=options.new_tokens or given)
    if "num_inference_steps" in settings or ("guidance_scale" in settings and options.mode != "generate"):
        raise RuncastError(f"steps and guidance are for diffusion pipelines, and {workload.name} is not one.")
    maker = input_maker(workload.module, options, weights=weights)
    if (images := settings.pop("images", None)) is not None or (options.image_size and takes_pictures(maker.module)):
        if not takes_pictures(maker.module):
            raise RuncastError(f"images is for language models that take images, and {workload.name} is not one.")
        pictures = pictures_for(maker.module, positive("images", 1 if images is None else images), options.image_size)
        maker = replace(maker, pictures=pictures)
        workload = replace(workload, checkpoint=replace(workload.checkpoint, image_tokens=pictures.tokens_each))
        noun = "images" if pictures.count > 1 else "image"
        notes.append(
            f"Each prompt holds {pictures.count} {noun} of {pictures.tokens_each:,} tokens, "
            "as one tile each. A processor that cuts an image into tiles makes more."
        )
    options = _settled(workload, maker.resolve(options))
    if maker.main == "input_ids" or maker.has_decoder:
        check_length(workload.name, maker.module, options)

    def make_inputs(options: Options) -> Inputs:
        with torch.device("cpu"):  # where their generator is, whatever the caller's default device
            args, kwargs = maker(options)
        return args, kwargs | settings

    args, kwargs = make_inputs(options)
    loss = workload.loss
    if maker.config is None and maker.main == "pixel_values" and loss is default_loss:
        loss = classification_loss
    unfed = sorted(maker.accepted & {"pixel_values", "input_features", "input_values"} - set(kwargs))
    if options.mode == "generate" and not kwargs.get("use_cache", getattr(maker.config, "use_cache", True)):
        notes.append("use_cache is off, so each new token runs the whole sequence again.")
    if maker.config is not None and unfed:
        can_add_image = "pixel_values" in unfed and takes_pictures(maker.module)
        hint = " Give image_size to add an image." if can_add_image else ""
        notes.append(
            f"The inferred inputs leave out {' and '.join(unfed)}, so that part of the model does not run.{hint}"
        )
    return replace(
        workload,
        args=args,
        kwargs=kwargs,
        options=options,
        loss=loss,
        notes=tuple(notes),
        make_inputs=make_inputs,
    )
