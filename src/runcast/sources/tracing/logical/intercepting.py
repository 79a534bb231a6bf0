"""Seeing operators before torch takes them apart.

A dispatch mode sits below autograd, where attention or an LSTM has already become whatever this machine runs. A
kernel on a spare dispatch key sits above it. The key is switched on for the tracing thread alone, and autograd
carries that setting into the backward pass, so nothing else in the process is affected.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch


class Interceptor:
    def __init__(self, key_name: str) -> None:
        self._key_name = key_name
        key = torch._C._parse_dispatch_key(key_name)
        assert key is not None
        self._key = key
        self._keys = torch._C.DispatchKeySet(self._key)
        self._kernels = torch.library.Library("aten", "IMPL")
        self._fallback = torch.library.Library("_", "IMPL")
        self._fallback.fallback(torch.library.fallthrough_kernel, key_name)
        # Higher-order operators, such as cond and flex attention, have a dispatcher of their own.
        torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(self._key)
        for operator in torch._ops._higher_order_ops.values():
            operator.fallthrough(self._key)

    def kernel(self, names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """The function is called with the operator, then its arguments. Names that this torch lacks are passed over."""

        def register(function: Callable[..., Any]) -> Callable[..., Any]:
            for name in names.split():
                packet, _, overload = name.partition(".")
                operator = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
                if operator is not None:
                    self._kernels.impl(name, partial(self._call, function, operator), self._key_name)
            return function

        return register

    def _call(self, function: Callable[..., Any], operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(self._keys):
            return function(operator, *args, **kwargs)

    def switch(self, included: bool, excluded: bool = False) -> None:
        torch._C._dispatch_tls_set_dispatch_key_included(self._key, included)
        torch._C._dispatch_tls_set_dispatch_key_excluded(self._key, excluded)

    @contextmanager
    def active(self, on: bool = True) -> Iterator[None]:
        included = torch._C._dispatch_tls_is_dispatch_key_included(self._key)
        excluded = torch._C._dispatch_tls_is_dispatch_key_excluded(self._key)
        self.switch(on)
        try:
            yield
        finally:
            self.switch(included, excluded)
