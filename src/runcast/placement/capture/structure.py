"""Taking nested inputs and outputs apart into tensors and a shape, and putting them back together.

torch's pytrees know only registered classes; models also return plain objects, such as a key-value cache.
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from enum import Enum
from types import BuiltinFunctionType, FunctionType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

# Plain tuples, since one is built and hashed at every call. The first item says which of these it is:
#   ("tensor", shape, dtype, device)       ("sequence", type, *parts)
#   ("constant", type or text, value)      ("object", type, entries, attributes), each of (name, part) pairs
Structure = tuple[Any, ...]

_SIMPLE = (NoneType, bool, int, str, bytes, torch.dtype, torch.device, torch.Size, FunctionType, BuiltinFunctionType)
_PLAIN_TENSORS = (Tensor, nn.Parameter, FakeTensor)  # the last is what a model sees during export
_MAX_DEPTH = 32


class OpaqueError(Exception):
    """Holds something whose effect on a model cannot be told from its shape."""


def flatten(item: Any, tensors: list[Tensor], depth: int = 0) -> Structure:
    """Appends the item's tensors. Equal layouts mean equal items, but for the numbers inside those tensors."""
    kind = type(item)
    if kind in _PLAIN_TENSORS and item.layout is torch.strided and not item.is_nested:
        tensors.append(item)
        return ("tensor", item.shape, item.dtype, item.device)
    if isinstance(item, Tensor):
        raise OpaqueError("a sparse, nested or subclassed tensor")
    if kind in _SIMPLE or isinstance(item, Enum | type):
        return ("constant", kind, item)
    if kind is float or isinstance(item, np.number | np.bool_):
        return ("constant", repr(item), item)  # the text tells 0.0 from -0.0
    if depth > _MAX_DEPTH:
        raise OpaqueError(f"objects nested deeper than {_MAX_DEPTH} levels")
    if kind is list or (isinstance(item, tuple) and not hasattr(item, "__dict__")):
        return ("sequence", kind, *[flatten(part, tensors, depth + 1) for part in item])
    entries = _flatten_entries(item, tensors, depth) if isinstance(item, dict) else ()
    return ("object", kind, entries, _flatten_entries(_attributes(item), tensors, depth))


def _flatten_entries(entries: dict[Hashable, Any], tensors: list[Tensor], depth: int) -> Structure:
    return tuple([(name, flatten(part, tensors, depth + 1)) for name, part in entries.items()])


def _attributes(item: Any) -> dict[Hashable, Any]:
    kind = type(item)
    if kind is dict:
        return {}
    if dataclasses.is_dataclass(item) and not hasattr(item, "__dict__"):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    # A class with its own allocator or slots keeps state that `vars` does not show.
    is_plain = kind.__new__ in (object.__new__, dict.__new__) or kind.__name__ == "SimpleNamespace"
    hides_state = getattr(kind, "__slots__", None) or hasattr(item, "default_factory") or callable(item)
    if not is_plain or hides_state or not hasattr(item, "__dict__"):
        raise OpaqueError(f"a {kind.__name__}")
    return vars(item)


def unflatten(layout: Structure, tensors: Iterator[Tensor]) -> Any:
    """Builds the item that `flatten` took apart, round other tensors."""
    tag, kind, *contents = layout
    if tag == "tensor":
        return next(tensors)
    if tag == "constant":
        (constant,) = contents
        return constant
    if tag == "sequence":
        parts = [unflatten(part, tensors) for part in contents]
        return kind._make(parts) if hasattr(kind, "_make") else kind(parts)
    entries, attributes = contents
    # Constructors and setters are passed over: they have already had their say on the original.
    item = kind.__new__(kind)
    for name, part in entries:
        (OrderedDict if isinstance(item, OrderedDict) else dict).__setitem__(item, name, unflatten(part, tensors))
    for name, part in attributes:
        if hasattr(item, "__dict__"):
            vars(item)[name] = unflatten(part, tensors)
        else:
            object.__setattr__(item, name, unflatten(part, tensors))
    return item
