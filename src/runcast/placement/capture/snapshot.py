"""Copying a model, so that the user's own is never run, and noticing what a call changes in the copy."""

import copy
import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, fx, nn

Item = TypeVar("Item")

_NOT_ENTERED = (Tensor, type, ModuleType, FunctionType, MethodType, logging.Logger, fx.Graph)
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_SCALARS = (bool, int, float, complex, str, bytes, type(None))
# Hooks from these packages compute; they have no effect that a captured graph would lose.
_PURE_HOOK_PACKAGES = ("torch", "transformers")


def reachable(root: Any, *, stop_at: type | tuple[type, ...] = ()) -> Iterator[Any]:
    """The root and all that it holds, in a fixed order."""
    seen, stack = set(), [root]
    while stack:
        item = stack.pop()
        if isinstance(item, _SCALARS):
            yield item
        elif id(item) not in seen and not isinstance(item, stop_at):
            seen.add(id(item))
            yield item
            if isinstance(item, _CONTAINERS):
                stack += item.values() if isinstance(item, dict) else item
            if _is_callback(item):
                stack.append(item.__self__)
            elif not isinstance(item, _NOT_ENTERED):
                stack += getattr(item, "__dict__", {}).values()
                stack += [getattr(item, name, None) for name in getattr(type(item), "__slots__", ())]


def _is_callback(item: object) -> bool:
    """A method of some object outside the model."""
    return isinstance(item, MethodType | BuiltinMethodType) and not isinstance(item.__self__, nn.Module | ModuleType)


def reachable_tensors(item: Any) -> list[Tensor]:
    return [part for part in reachable(item) if isinstance(part, Tensor)]


def private_copy(item: Item, *, memo: dict[int, Any] | None = None) -> Item:
    """A deep copy that also copes with autograd history, and shares what cannot be copied, such as a lock."""
    memo = dict(memo or {})
    for part in reachable(item):
        if isinstance(part, Tensor):
            if not part.is_leaf or part.is_inference() or part.is_nested:
                clone = part.detach().clone()
                memo.setdefault(id(part), nn.Parameter(clone, False) if isinstance(part, nn.Parameter) else clone)
        elif not isinstance(part, (*_SCALARS, *_CONTAINERS, nn.Module)) and not _can_copy(part):
            memo[id(part)] = part
    return copy.deepcopy(item, memo)


def _can_copy(item: object) -> bool:
    try:
        copy.copy(item)
    except Exception:
        return False
    return True


def copy_model(model: nn.Module, *, share_with: nn.Module | None = None) -> nn.Module:
    """An inference copy. It reuses the parameters of `share_with`, an earlier copy, where they are still the same."""
    # A hook or a callback must go on reporting to the user's own object, not to a copy of it.
    memo: dict[int, Any] = {
        id(hook): hook
        for module in model.modules()
        for hook in (*user_hooks(module), *filter(_is_callback, vars(module).values()))
        if not isinstance(getattr(hook, "__self__", None), nn.Module)
    }
    earlier = dict(share_with.named_parameters()) if share_with is not None else {}
    for name, parameter in model.named_parameters():
        if name in earlier and same_tensor(parameter, earlier[name]):
            memo[id(parameter)] = earlier[name]
    snapshot = private_copy(model, memo=memo)
    snapshot.eval()
    for parameter in snapshot.parameters():
        parameter.requires_grad = False
    return snapshot


def user_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return [hook for hook in hooks if str(getattr(hook, "__module__", "")).split(".")[0] not in _PURE_HOOK_PACKAGES]


def same_tensor(first: Tensor, second: Tensor) -> bool:
    """Says whether two tensors are equal, NaNs included. Nested tensors, which it cannot compare, never are."""
    if first.layout != torch.strided and not first.is_nested and first.layout == second.layout:
        first, second = first.to_dense(), second.to_dense()
    if first.layout != second.layout or first.is_nested or (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def derived_names(module: nn.Module) -> set[str | None]:
    """Weight normalisation and pruning work a weight out again before each call."""
    hooks = module._forward_pre_hooks.values()
    return {getattr(hook, "name", None) or getattr(hook, "_tensor_name", None) for hook in hooks}


class State:
    """What some objects hold at one moment, modules inside them apart. Compare two with `==`."""

    def __init__(self, items: Iterable[Any]) -> None:
        # Holding on to the parts keeps their ids from being used again.
        self._parts = list(reachable(list(items), stop_at=nn.Module))
        self._marks = [_mark(part) for part in self._parts]

    @classmethod
    def of_module(cls, module: nn.Module) -> "State":
        derived = derived_names(module)
        return cls(part for name, part in vars(module).items() if name not in derived and "_hooks" not in name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, State) and self._marks == other._marks


def _mark(item: Any) -> object:
    if isinstance(item, Tensor):
        return (id(item), 0 if item.is_inference() else item._version)
    if isinstance(item, np.ndarray):
        return hash(item.tobytes())
    if isinstance(item, (*_SCALARS, np.generic, itertools.count)):
        return repr(item)
    return (type(item), len(item) if isinstance(item, _CONTAINERS) else None)
