"""Tensors inside nested inputs and outputs, and their types."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map, tree_map_only

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    if isinstance(value, Mapping):
        return tensors_in(list(value.values()))
    return tensors_in([getattr(value, field.name) for field in fields(value)]) if is_dataclass(value) else []


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """A tensor that appears twice stays one tensor: attention layers test `query is key`."""
    changed: dict[int, torch.Tensor] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, PackedSequence):  # its batch sizes must stay on the CPU
            return PackedSequence(visit(item.data), item.batch_sizes, *map(visit, item[2:]))
        if isinstance(item, torch.Tensor) and id(item) not in changed:
            changed[id(item)] = change(item)
        return changed.get(id(item), item)

    return tree_map(visit, value, is_leaf=lambda item: isinstance(item, PackedSequence))


# For an operator's arguments: each occurrence of a tensor is changed by itself.
map_arguments = partial(tree_map_only, torch.Tensor)


def like(source: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """`data` as a leaf that plays the part of `source`."""
    if isinstance(source, nn.Parameter):
        return nn.Parameter(data.detach(), source.requires_grad)
    return data.detach().requires_grad_(source.requires_grad)


def own_dtype(tensors: Iterable[torch.Tensor]) -> str | None:
    """The type of most of their values. None if no shorthand names it."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        if tensor.is_floating_point() and not nn.parameter.is_lazy(tensor):
            sizes[tensor.dtype] += tensor.numel()
    commonest = sizes.most_common(1)[0][0] if sizes else torch.float32
    return next((name for name, dtype in DTYPES.items() if dtype == commonest), None)
