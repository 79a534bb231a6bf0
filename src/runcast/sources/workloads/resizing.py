"""The sizes of inputs that the user gave, and the same inputs at other sizes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from runcast.base.errors import RuncastError
from runcast.sources.workloads.inferring import exactly
from runcast.sources.workloads.tensors import DTYPES, like, map_tensors, tensors_in
from runcast.sources.workloads.weightless import SMALL_FLOATS
from runcast.sources.workloads.workload import Inputs
from runcast.trace.size_limits import check_size
from runcast.trace.workload_options import Options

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
    made_at: Mapping[str, int]  # the sizes that a factory made them for, whatever their shapes

    @property
    def sizes(self) -> dict[str, Any]:
        main, kwargs = self.main, self.inputs[1]
        sizes: dict[str, Any] = dict.fromkeys(("batch", "seq", "image_size"))
        if main is None:
            return sizes | {name: size for name, size in self.made_at.items() if name in sizes}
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
        # Tokens that a factory made one longer, for their labels, are counted as they are.
        return sizes | {
            name: size for name, size in self.made_at.items() if name == "batch" or sizes.get(name, 0) is None
        }

    def resolve(self, options: Options) -> Options:
        sizes = self.sizes
        for name, size in sizes.items():
            asked = None if name in self.made_at else getattr(options, name)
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


def given_inputs(
    module: nn.Module, inputs: Inputs, made_at: Mapping[str, int], *, cast: bool, weights: bool
) -> GivenInputs:
    args, kwargs = inputs
    weighted = (part for part in module.modules() if next(part.parameters(recurse=False), None) is not None)
    first = next(weighted, None)
    named = tensors_in([kwargs.get(name) for name in _MAIN_INPUTS])
    tensors = [*named, *tensors_in(inputs)]
    unusual = any(isinstance(value, PackedSequence) for value in (*args, *kwargs.values())) or any(
        each.is_nested or each.layout != torch.strided for each in tensors[:1]
    )
    tensors = [] if unusual else [each for each in tensors if each.layout == torch.strided and not each.is_nested]
    axes = {id(each): axis for each in tensors if (axis := _batch_axis(each, first, made_at.get("batch"))) is not None}
    batched = [each for each in tensors if id(each) in axes]
    if len(batched) == 1 and batched[0].ndim == 1 and batched[0].is_floating_point() and "batch" not in made_at:
        batched = []  # one vector
    # The batch is the size that most inputs lead with. A square mask has no say, and the largest input breaks a tie.
    voters = [each for each in batched if each.ndim != 2 or each.shape[0] != each.shape[1]]
    votes = Counter(each.shape[axes[id(each)]] for each in voters)

    def weight(tensor: torch.Tensor) -> tuple[bool, int, int, int]:
        size = tensor.shape[axes[id(tensor)]]
        return (
            any(tensor is each for each in named),
            votes[size] if size > 1 else min(votes[size], 1),
            tensor.ndim,
            tensor.numel(),
        )

    if (leader := max(batched, key=weight, default=None)) is None:
        return GivenInputs(inputs, None, None, None, cast, weights, made_at)
    alike = [each for each in batched if each.shape[axes[id(each)]] == leader.shape[axes[id(leader)]]]
    main = next((each for each in alike if each.ndim > 1 and any(each is one for one in voters)), leader)
    token_axis = 1 - axes[id(main)] if _has_tokens(main, first) else None
    return GivenInputs(inputs, main, axes[id(main)], token_axis, cast, weights, made_at)


def _has_tokens(tensor: torch.Tensor, first_layer: nn.Module | None) -> bool:
    return tensor.ndim == (3 if tensor.is_floating_point() else 2) and not isinstance(first_layer, nn.Conv1d)


def _batch_axis(tensor: torch.Tensor, first_layer: nn.Module | None, batch: int | None) -> int | None:
    if not tensor.ndim or (batch is None and isinstance(first_layer, nn.Conv2d) and tensor.ndim == 3):
        return None  # one image
    usual = int(_has_tokens(tensor, first_layer) and getattr(first_layer, "batch_first", True) is False)
    if batch is None:
        return usual
    return next((axis for axis in (usual, 1 - usual) if tensor.shape[axis : axis + 1] == (batch,)), None)
