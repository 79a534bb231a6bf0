"""A model's inputs and outputs as JSON, so that they need none of its classes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from runcast.base.errors import RuncastError

_MAX_DEPTH = 16


class Fields(dict[str, Any]):
    """Stands for an object of the model's own class. Read it by attribute, by name or by position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


class NamedItems(tuple[Any, ...]):
    """Stands for a named tuple."""


def outline(item: Any, tensors: list[Tensor], numbers: Mapping[int, int] | None = None, depth: int = 0) -> Any:
    """Appends the item's tensors. With `numbers`, by id, it is the outline of an output, which `build` can fill."""

    def inner(part: Any) -> Any:
        return outline(part, tensors, numbers, depth + 1)

    if isinstance(item, Tensor):
        tensors.append(item)
        return {"tensor": str(item.dtype).removeprefix("torch.") if numbers is None else numbers[id(item)]}
    if item is None or type(item) in (bool, int, str):
        return {type(item).__name__: item}
    if type(item) is float:
        return {"float": repr(item)}
    if depth < _MAX_DEPTH:
        if hasattr(item, "_fields") and numbers is not None:
            return {"named tuple": {name: inner(part) for name, part in zip(item._fields, item, strict=True)}}
        if type(item) in (tuple, list):
            return {type(item).__name__: [inner(part) for part in item]}
        if isinstance(item, dict) and all(type(name) is str for name in item):
            # Pairs, since the order of the entries is the order of the tensors.
            return {"dict" if type(item) is dict else "object": [[name, inner(part)] for name, part in item.items()]}
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return {"object": [[each.name, inner(getattr(item, each.name))] for each in dataclasses.fields(item)]}
    hint = " Pass use_cache=False." if "Cache" in type(item).__name__ else ""
    raise RuncastError(f"a saved module cannot take or return a {type(item).__name__}, which needs its code.{hint}")


def build(shape: Mapping[str, Any], tensors: Sequence[Tensor]) -> Any:
    ((kind, content),) = shape.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "float":
        return float(content)
    if kind in ("tuple", "list"):
        return (tuple if kind == "tuple" else list)(build(part, tensors) for part in content)
    if kind in ("dict", "object"):
        return (dict if kind == "dict" else Fields)((name, build(part, tensors)) for name, part in content)
    if kind == "named tuple":
        parts = {name: build(part, tensors) for name, part in content.items()}
        items = NamedItems(parts.values())
        vars(items).update(parts)
        return items
    return content
