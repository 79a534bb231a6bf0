"""A copy of a module that can be changed freely without touching the original."""

import copy
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from runcast.base.errors import RuncastError, describe
from runcast.sources.workloads.tensors import like, tensors_in


def copy_module(module: nn.Module, data: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.detach) -> nn.Module:
    """New modules and tensor objects. `data` gives each tensor's contents; by default they are shared."""
    parts = list(module.modules())
    inside = {id(part) for part in parts}
    memo: dict[int, Any] = {}
    for part in parts:
        for name, value in vars(part).items():
            for tensor in tensors_in(value):
                if nn.parameter.is_lazy(tensor):  # torch cannot copy a lazy buffer
                    lazy: Any = type(tensor)
                    memo[id(tensor)] = lazy(tensor.requires_grad, tensor.device, tensor.dtype)
                elif id(tensor) not in memo:
                    memo[id(tensor)] = like(tensor, data(tensor))
            held = value.values() if name.endswith("_hooks") and isinstance(value, dict) else [value]
            memo |= {id(item): item for item in held if _is_foreign(item, inside)}
    try:
        return copy.deepcopy(module, memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise RuncastError(
            f"cannot copy {type(module).__name__} to leave the original untouched ({describe(error)}). "
            "Give it as file.py:factory."
        ) from error


def _is_foreign(value: Any, inside: set[int]) -> bool:
    """Tokenizers, loggers and the like are shared: they may be large, or refuse to be copied."""
    if isinstance(value, MethodType):
        return id(value.__self__) not in inside
    is_config = hasattr(type(value), "to_diff_dict")
    own = (nn.Module, torch.Tensor, dict, list, tuple, set, partial, RemovableHandle)
    return not is_config and not isinstance(value, own)
