"""The sizes of inputs that the user gave, and the same inputs at other sizes."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from runcast.errors import RuncastError
from runcast.ops.options import Options
from runcast.workloads.inferring import check_size, exactly
from runcast.workloads.tensors import DTYPES, like, map_tensors, tensors_in
from runcast.workloads.weightless import SMALL_FLOATS
from runcast.workloads.workload import Inputs

_MAIN_INPUTS = ("input_ids", "inputs", "inputs_embeds", "pixel_values", "input_features", "input_values")


@dataclass(frozen=True, slots=True)
class GivenInputs:
    """Sizes are read off the main input. Another tensor is resized with it where its own size there is the same."""

    inputs: Inputs
    main: torch.Tensor | None
    batch_axis: int | None
    token_axis: int | None
    cast: bool
    weights: bool

    @property
    def sizes(self) -> dict[str, Any]:
        main, kwargs = self.main, self.inputs[1]
        sizes: dict[str, Any] = dict.fromkeys(("batch", "seq", "image_size"))
        if main is None:
            return sizes
        if self.batch_axis is not None:
            sizes["batch"] = main.shape[self.batch_axis] or None
        if self.token_axis is not None:
            sizes["seq"] = main.shape[self.token_axis] or None
            mask = kwargs.get("attention_mask")
            if isinstance(mask, torch.Tensor) and not mask.is_meta and mask.shape == main.shape[:2]:
                lengths = tuple(mask.ne(0).sum(1).tolist())
                if lengths and 0 < min(lengths) < sizes["seq"]:
                    sizes["seq"] = lengths
        elif main.ndim == 4 and main.is_floating_point() and main.shape[2] == main.shape[3]:
            sizes["image_size"] = main.shape[3] or None
        return sizes

    def resolve(self, options: Options) -> Options:
        sizes = self.sizes
        for name, size in sizes.items():
            asked = getattr(options, name)
            if asked not in (None, size) and (size is None or tuple in (type(asked), type(size))):
                raise RuncastError(
                    f"cannot set {name} on the inputs that were given. Leave {name} out and give inputs of that size."
                )
            sizes[name] = asked or size
        if isinstance(lengths := sizes["seq"], tuple):
            sizes["seq"] = tuple(lengths[request % len(lengths)] for request in range(sizes["batch"]))
        if options.mode == "generate":
            sizes["new_tokens"] = options.new_tokens or self.inputs[1].get("max_new_tokens")
        resolved = replace(options, **sizes)
        if (resolved.batch, resolved.seq) != (self.sizes["batch"], self.sizes["seq"]):
            check_size(resolved)
        return resolved

    def __call__(self, options: Options) -> Inputs:
        sizes = self.sizes
        axes = {"batch": (self.batch_axis,), "seq": (self.token_axis,), "image_size": (2, 3)}
        changes = [
            (axis, sizes[name], getattr(options, name))
            for name in axes
            for axis in axes[name]
            if isinstance(sizes[name], int) and sizes[name] != getattr(options, name) and axis is not None
        ]

        def fit(tensor: torch.Tensor) -> torch.Tensor:
            result = tensor
            for axis, old, new in changes:
                if axis < result.ndim and result.shape[axis] == old:
                    result = self._repeated(result.detach(), axis, new)
            if self.cast and result.is_floating_point():
                result = result.to(DTYPES[options.storage_dtype])
            if options.channels_last and result.ndim == 4 and result.is_floating_point():
                result = result.contiguous(memory_format=torch.channels_last)
            return tensor if result is tensor else like(tensor, result)

        args, kwargs = map_tensors(fit, self.inputs)
        if options.new_tokens not in (None, kwargs.get("max_new_tokens")):
            kwargs = {name: value for name, value in kwargs.items() if name != "max_length"} | exactly(options)
        return args, kwargs

    def _repeated(self, tensor: torch.Tensor, axis: int, length: int) -> torch.Tensor:
        shape = torch.Size((*tensor.shape[:axis], length, *tensor.shape[axis + 1 :]))
        if tensor.is_meta or (not self.weights and tensor.is_floating_point() and shape.numel() > 256 * SMALL_FLOATS):
            return tensor.new_empty(shape, device="meta")
        return tensor.index_select(axis, torch.arange(length, device=tensor.device) % tensor.shape[axis])


def given_inputs(module: nn.Module, inputs: Inputs, *, cast: bool, weights: bool) -> GivenInputs:
    args, kwargs = inputs
    main = next(iter(tensors_in((args, [kwargs.get(name) for name in _MAIN_INPUTS], kwargs))), None)
    packed = any(isinstance(value, PackedSequence) for value in (*args, *kwargs.values()))
    if main is None or packed or main.is_nested or main.layout != torch.strided or main.ndim < 2:
        return GivenInputs(inputs, None, None, None, cast, weights)
    weighted = (part for part in module.modules() if next(part.parameters(recurse=False), None) is not None)
    first = next(weighted, None)
    if isinstance(first, nn.Conv2d) and main.ndim == 3:  # one image, with no batch axis
        return GivenInputs(inputs, None, None, None, cast, weights)
    has_tokens = main.ndim == (3 if main.is_floating_point() else 2) and not isinstance(first, nn.Conv1d)
    if has_tokens and getattr(first, "batch_first", True) is False:
        return GivenInputs(inputs, main, 1, 0, cast, weights)
    return GivenInputs(inputs, main, 0, 1 if has_tokens else None, cast, weights)
