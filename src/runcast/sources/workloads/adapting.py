"""The options that change a module: dtype, attention, adapters, checkpointing and memory layout."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]
from torch.utils.checkpoint import checkpoint

from runcast.base.errors import RuncastError, describe
from runcast.sources.workloads.copying import copy_module
from runcast.sources.workloads.factories import REAL_BYTES
from runcast.sources.workloads.lora import add_adapters
from runcast.sources.workloads.tensors import DTYPES, own_dtype
from runcast.sources.workloads.weightless import LargeOnMeta, drop_weights
from runcast.sources.workloads.workload import Inputs, in_mode
from runcast.trace.workload_options import Options


def trainable_precision(module: nn.Module, options: Options, notes: list[str]) -> Options:
    """Where no dtype is asked for, the one in which people train this model."""
    if options.mode != "train" or options.dtype is not None:
        return options
    if (own := own_dtype(module.parameters())) not in ("fp16", "bf16"):
        return options
    if options.is_qlora:
        notes.append(f"As peft prepares QLoRA, all that is not quantised is kept in fp32, with autocast to {own}.")
    elif own == "fp16" and "adam" in options.optimizer and not options.lora_rank:
        notes.append("Adam underflows in pure fp16, so the weights are trained in fp32, with autocast to fp16.")
    else:
        return options
    return replace(options, dtype=f"amp-{own}")


def materialized(module: nn.Module, inputs: Inputs, *, weights: bool) -> nn.Module:
    """A copy whose lazy layers have learned their shapes from one call."""
    module = copy_module(module)
    try:
        with torch.no_grad(), in_mode(module, "forward"), nullcontext() if weights else LargeOnMeta(REAL_BYTES):
            module(*inputs[0], **inputs[1])
    except Exception as error:  # the model's code can fail in any way
        raise RuncastError(f"{type(module).__name__} failed to size its lazy layers: {describe(error)}") from error
    for part in module.modules():  # those that never ran hold nothing
        for table in (part._parameters, part._buffers):
            table.update({name: None for name, each in table.items() if isinstance(each, UninitializedTensorMixin)})
    return drop_weights(module) if any(each.is_meta for each in module.parameters()) else module


def adapt(module: nn.Module, options: Options, notes: list[str], *, borrowed: bool) -> nn.Module:
    """A borrowed module is changed on a copy that shares its weights, and comes back as it is if nothing changes."""
    cast = options.dtype is not None and own_dtype(module.parameters()) != options.storage_dtype
    checkpointing = options.checkpointing and options.mode == "train"
    if not (cast or checkpointing or options.attention or options.lora_rank or options.channels_last):
        return module
    if borrowed:
        module = copy_module(module)
    if cast:
        module.to(DTYPES[options.storage_dtype])
    if options.attention:
        _set_attention(module, options.attention)
    if checkpointing:
        _checkpoint(module, notes)
    if options.lora_rank:
        module = add_adapters(
            module,
            options.lora_rank,
            trained=options.mode == "train",
            targets=options.lora_targets or (),
            dropout=options.lora_dropout or 0,
        )
    if options.channels_last:
        for weight in module.parameters():
            if weight.ndim == 4:
                weight.data = weight.data.to(memory_format=torch.channels_last)
    return module


def own_attention(module: nn.Module) -> str | None:
    implementation = getattr(getattr(module, "config", None), "_attn_implementation", None)
    return implementation if implementation in ("sdpa", "eager") else None


def _outermost_with(module: nn.Module, method: str) -> list[Any]:
    if hasattr(type(module), method):
        return [module]
    return [found for child in module.children() for found in _outermost_with(child, method)]


def _set_attention(module: nn.Module, attention: str) -> None:
    for model in _outermost_with(module, "set_attn_implementation"):
        try:
            if own_attention(model) != attention:
                model.set_attn_implementation(attention)
        except ValueError as error:
            raise RuncastError(f"{type(model).__name__} has no {attention} attention: {describe(error)}") from error
        if own_attention(model) != attention:
            raise RuncastError(f"{type(model).__name__} cannot change attention once built. Build it with {attention}.")
    for part in module.modules():
        if hasattr(part, "fused_attn"):  # timm's switch
            part.fused_attn = attention == "sdpa"  # type: ignore[assignment]


def _checkpoint(module: nn.Module, notes: list[str]) -> None:
    """Use the model's own checkpointing if it has any, else recompute each of its repeated blocks."""
    models = [part for part in _outermost_with(module, "post_init") if part.supports_gradient_checkpointing]
    for model in models:
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    if models:
        return
    if getattr(module, "_supports_gradient_checkpointing", False):  # diffusers
        module.enable_gradient_checkpointing()  # type: ignore[operator]
        return
    blocks = _blocks(module, 2) or _blocks(module, 1)
    for block in blocks or [module]:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    if blocks:
        kinds = ", ".join(dict.fromkeys(type(block).__name__ for block in blocks))
        notes.append(f"The model has no checkpointing of its own, so {len(blocks)} blocks are recomputed: {kinds}.")
    else:
        notes.append("The model has no repeated blocks, so it is checkpointed whole, which saves little memory.")


def _blocks(module: nn.Module, matrices: int) -> list[nn.Module]:
    """The innermost members of lists that have layers inside them, with at least so many weight matrices."""
    found: list[nn.Module] = []
    for child in module.children():
        inner = _blocks(child, matrices)
        listed = isinstance(module, nn.Sequential | nn.ModuleList) and not isinstance(child, nn.ModuleList)
        if listed and not inner and any(True for _ in child.children()):
            inner = [child] if sum(weight.ndim > 1 for weight in child.parameters()) >= matrices else []
        found += inner
    return list(dict.fromkeys(found))
