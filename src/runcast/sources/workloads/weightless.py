"""Building a model without its weights.

Under `torch.device("meta")` alone, a constructor that reads a small tensor fails, and position buffers lose their
values. Here only large tensors go to the meta device.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from runcast.sources.workloads.tensors import like, map_tensors, tensors_in

SMALL_FLOATS = 2**14
SMALL_INTEGERS = 2**22

_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn}
_FILLS = {"normal_", "uniform_", "trunc_normal_", "kaiming_uniform_", "constant_", "fill_", "zero_", "erfinv_"}


class LargeOnMeta(TorchFunctionMode):
    """Large new tensors go to the meta device once `real_bytes` have been spent on real ones."""

    def __init__(self, real_bytes: int = 0) -> None:
        super().__init__()
        self._bytes_left = real_bytes
        self.used_meta = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES and "out" not in kwargs and self._is_too_large(func, args, kwargs):
            self.used_meta = True
            if func in (torch.rand, torch.randn):  # their meta kernels are slow Python
                func, kwargs = torch.empty, {name: value for name, value in kwargs.items() if name != "generator"}
            return func(*args, **{**kwargs, "device": "meta"})
        target = args[0] if args else kwargs.get("tensor")
        name = getattr(func, "__name__", "")
        if self.used_meta and isinstance(target, torch.Tensor) and target.is_meta:
            if name in _FILLS or name in ("cpu", "cuda"):
                return target
            if name == "to":
                return target.to(dtype=torch.empty(0, dtype=target.dtype).to(*args[1:], **kwargs).dtype)
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            if len({tensor.is_meta for tensor in tensors_in((args, kwargs))}) < 2 or name.endswith("_"):
                raise
        args, kwargs = map_tensors(lambda tensor: tensor.to("meta"), (tuple(args), kwargs))
        return func(*args, **kwargs)

    def _is_too_large(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
        shape = kwargs.get("size", args[0] if args and isinstance(args[0], Iterable) else args)
        if isinstance(shape, torch.Tensor) or not all(isinstance(length, int) for length in shape):
            return False
        whole = func is torch.full and isinstance(kwargs.get("fill_value", args[-1] if args else None), int)
        dtype = kwargs.get("dtype") or (torch.int64 if whole else torch.get_default_dtype())
        dtype = torch.empty(0, dtype=dtype).dtype  # Python's own types are allowed too
        elements = math.prod(shape)
        if elements <= (SMALL_FLOATS if dtype.is_floating_point else SMALL_INTEGERS):
            return False
        self._bytes_left -= elements * dtype.itemsize
        return self._bytes_left < 0


def drop_weights(module: nn.Module) -> nn.Module:
    """Move the parameters to the meta device, in place. Tied ones stay tied, and buffers keep their values."""
    dropped: dict[nn.Parameter, torch.Tensor] = {}
    for part in module.modules():
        for name, weight in list(part.named_parameters(recurse=False, remove_duplicate=False)):
            if not weight.is_meta and not nn.parameter.is_lazy(weight):
                if weight not in dropped:
                    dropped[weight] = like(weight, torch.empty_like(weight, device="meta"))
                setattr(part, name, dropped[weight])
    return module


@contextmanager
def autocast_as_on_cpu(*device_types: str, on_enable: Callable[[], None] = lambda: None) -> Iterator[None]:
    """A model may set or ask about autocast for its input's device. For the meta device, torch itself raises."""
    import_module("torch._dynamo")  # it notes these functions when imported, and must not find the stand-ins
    initialize, thread = torch.autocast.__init__, threading.get_ident()

    def on_the_cpu(
        self: Any, device_type: str, dtype: Any = None, enabled: bool = True, *rest: Any, **more: Any
    ) -> None:
        if device_type in ("meta", "cpu") and threading.get_ident() == thread:
            device_type = "cpu"
            if enabled:
                on_enable()
        initialize(self, device_type, dtype, enabled, *rest, **more)

    def redirected(ask: Callable[[str], Any]) -> Callable[..., Any]:
        return lambda device_type="cuda": ask(
            "cpu" if device_type in device_types and threading.get_ident() == thread else device_type
        )

    with (
        patch.object(torch.autocast, "__init__", on_the_cpu),
        patch.object(torch, "is_autocast_enabled", redirected(torch.is_autocast_enabled)),
        patch.object(torch, "get_autocast_dtype", redirected(torch.get_autocast_dtype)),
    ):
        yield


@autocast_as_on_cpu("meta")
def build_weightless(build: Callable[[], nn.Module]) -> nn.Module:
    try:
        with LargeOnMeta():
            module = build()
    except (RuntimeError, TypeError):
        # Libraries skip their own initialisers, which may read weights, only when they see the meta device.
        with torch.device("meta"):
            module = build()
    return drop_weights(module)
