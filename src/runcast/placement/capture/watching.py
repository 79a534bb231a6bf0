"""Noticing, at each call, that a model is no longer what was copied."""

import ctypes
import logging
import operator
import os
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import chain, starmap
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runcast.placement.capture.effects import Surroundings
from runcast.placement.capture.mapped_weights import read_into_memory
from runcast.placement.capture.snapshot import State, derived_names, reachable, same_tensor

_PLAIN_MODULE = vars(nn.Module()).keys()
_NOT_FOLLOWED = (nn.Module, Tensor, type, ModuleType, FunctionType, MethodType, BuiltinMethodType, logging.Logger)
_values = operator.methodcaller("values")
_is_flagged = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_memcmp = ctypes.CDLL("msvcrt" if os.name == "nt" else None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


def _same_bytes(tensor: Tensor, copy: Tensor) -> bool:
    if (tensor.device, tensor.dtype, tensor.is_nested) != (copy.device, copy.dtype, False):
        return False
    if tensor.is_cpu and _is_dense(tensor) and tensor.is_contiguous() and copy.is_contiguous():
        address = getattr(Tensor, "const_data_ptr", Tensor.data_ptr)
        return tensor.shape == copy.shape and not _memcmp(address(tensor), address(copy), tensor.nbytes)
    return same_tensor(tensor, copy)


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested


class WeightWatch:
    """Compares a tensor with its copy only if it may have been written to. `copies` are copies at hand, by id.

    A tensor's version misses a write through `.data`. But torch flags memory as copy-on-write when it is lazily cloned,
    and clears the flag at any write. The clone is dropped at once, so nothing is ever copied. Memory that is shared
    with NumPy or another process cannot be flagged, and is compared every time.
    """

    _flaggings = 0  # one watch may set a flag again before another has seen it cleared

    def __init__(self, tensors: Iterable[Tensor], copies: Mapping[int, Tensor] | None = None) -> None:
        self._pairs = [(t, copies[id(t)] if copies and id(t) in copies else t.detach().clone()) for t in tensors]
        read_into_memory(tensor for tensor, _ in self._pairs if _is_dense(tensor))
        self._flag()

    def _flag(self) -> None:
        self._flagged, self._unflagged = list[Tensor](), list[tuple[Tensor, Tensor]]()
        for tensor, copy in self._pairs:
            is_own = _is_dense(tensor) and tensor.untyped_storage().resizable()
            if is_own and not _is_flagged(tensor):
                with suppress(RuntimeError):
                    torch._lazy_clone(tensor.detach())
                    WeightWatch._flaggings += 1
            if is_own and _is_flagged(tensor):
                self._flagged.append(tensor)
            else:
                self._unflagged.append((tensor, copy))
        self._aliases, self._seen = [tensor.detach() for tensor in self._flagged], WeightWatch._flaggings

    def has_changed(self) -> bool:
        if (
            self._seen == WeightWatch._flaggings
            and all(map(Tensor.is_set_to, self._flagged, self._aliases))
            and all(map(_is_flagged, self._flagged))
        ):
            return not all(starmap(_same_bytes, self._unflagged))
        if not all(starmap(_same_bytes, self._pairs)):
            return True
        self._flag()
        return False


def is_config(name: str) -> bool:
    """Says whether an attribute, such as `generation_config`, is a config, which is never a layer's state."""
    return name.endswith("config")


class ModelWatch:
    """Follows a model's weights, layers, hooks and attributes with all that they hold, and the variables that its code
    reads. Of `stateful` layers, which change their own attributes and buffers as they run, it follows only the rest.

    It runs before each call, with caches that the last call has emptied, so its loops stay out of the interpreter.
    """

    def __init__(self, model: nn.Module, snapshot: nn.Module, stateful: Collection[str], around: Surroundings) -> None:
        tables: list[Any] = []
        self._owners: list[dict[str, Any]] = []
        self._names: list[str] = []
        for path, module in model.named_modules():
            tables += [module._parameters, module._modules, module._forward_hooks, module._forward_pre_hooks]
            own = vars(module).keys() - _PLAIN_MODULE - derived_names(module)
            if path in stateful:
                own = set(filter(is_config, own))
            else:
                tables.append(module._buffers)
            self._owners += [vars(module)] * len(own)
            self._names += own
        attributes = list(map(dict.get, self._owners, self._names))
        inside = [part for part in reachable(attributes, stop_at=_NOT_FOLLOWED) if part is not attributes]
        tables += [part for part in inside if isinstance(part, dict)]
        tables += [vars(part) for part in inside if type(getattr(part, "__dict__", None)) is dict]
        self._filled, self._empty = [table for table in tables if table], [table for table in tables if not table]
        self._sequences = [part for part in inside if isinstance(part, list | set | deque)]
        self._slots = [(part, name) for part in inside for name in _slots_of(part)]
        self._arrays = [part for part in inside if isinstance(part, np.ndarray)]
        self._held, self._array_contents = self._parts(), State(self._arrays)
        self._around, self._outside = around, around.state()
        copies = dict(snapshot.named_parameters())
        self._weights = WeightWatch(
            {id(part): part for part in self._held if isinstance(part, Tensor)}.values(),
            {id(weight): copies[name] for name, weight in model.named_parameters() if name in copies},
        )

    def _parts(self) -> list[Any]:
        return [
            *chain.from_iterable(map(_values, self._filled)),
            *map(dict.get, self._owners, self._names),
            *chain.from_iterable(self._sequences),
            *(getattr(part, name, None) for part, name in self._slots),
        ]

    def has_changed(self) -> bool:
        parts = self._parts()
        if len(parts) != len(self._held) or not all(map(operator.is_, parts, self._held)) or any(self._empty):
            return True
        if self._arrays and self._array_contents != State(self._arrays):
            return True
        return self._weights.has_changed() or self._outside != self._around.state()


def _slots_of(item: object) -> Iterable[str]:
    """Names the slots of a dataclass. Other classes may use theirs as caches."""
    return getattr(type(item), "__slots__", ()) if is_dataclass(item) else ()
