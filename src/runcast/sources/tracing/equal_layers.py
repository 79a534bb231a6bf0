"""A forward pass through many equal layers, of which only four are traced.

The others are passed over only where that gives the very trace that running them would:

- They are a library's own classes, with equal settings and weights of equal shapes, and hold no values.
- The model's own loop still calls each of them, and hands each the same arguments.
- A layer uses its number for nothing but its place in the key-value cache.
- Those that did run repeat each other op for op (`trace.repeating`).
"""

import copy
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import nn

from runcast.base.collector import collector_paused
from runcast.base.errors import RuncastError
from runcast.sources.tracing.workload_trace import trace_workload
from runcast.sources.workloads.tensors import tensors_in
from runcast.sources.workloads.windows import attention_windows
from runcast.sources.workloads.workload import Workload
from runcast.trace.repeating import with_repeats
from runcast.trace.trace import Trace

_FEWEST_LAYERS = 12  # with fewer, a doubt would cost more than is saved
_LIBRARIES = ("transformers.", "torch.nn.")
_PLAIN = {bool, int, float, str, type(None), torch.dtype}
_TABLES = {OrderedDict, dict, set}


@collector_paused()
def trace_equal_layers(workload: Workload) -> Trace | None:
    """The workload's trace, or None if it has no long run of equal layers or if anything is in doubt."""
    root = workload.module
    if workload.options.mode != "forward" or not type(root).__module__.startswith("transformers."):
        return None
    path, layers, run = _longest_run(root)
    if len(run) < _FEWEST_LAYERS:
        return None
    watch, shortened = _Watch(), _copied(layers)
    ran, skipped = [*run[:3], run[-1]], run[3:-1]
    for index in ran:
        shortened[index] = watch.watched(layers[index], numbered=index == ran[2])
    for index in skipped:
        shortened[index] = _Skipped(layers[index], watch)
    try:
        trace = trace_workload(replace(workload, module=_replaced(root, path, shortened)), weight_free=True)
    except RuncastError:
        return None
    # Guesses are counted by module, and need not be the same in each.
    if not watch.is_regular(len(run)) or any("were guessed" in note for note in trace.notes):
        return None
    paths = [f"{path}.{index}" for index in skipped]
    modules = {name: kind for name, kind in trace.modules.items() if kind != _Skipped.__name__}
    whole = with_repeats(replace(trace, modules=modules), [f"{path}.{index}" for index in ran], paths)
    if whole is None:
        return None
    if workload.formats:
        stored = tuple(each._replace(quantized=workload.formats.get(each.name, "")) for each in whole.parameters)
        whole = replace(whole, parameters=stored)
    return replace(whole, windows=attention_windows(root))


def _longest_run(root: nn.Module) -> tuple[str, nn.ModuleList, list[int]]:
    best: tuple[str, nn.ModuleList, list[int]] = ("", nn.ModuleList(), [])
    for path, layers, config in _lists(root, "", None):
        # The model's loop, and its cache, may look a layer up in a list of the config's.
        tables = [each for each in vars(config).values() if isinstance(each, list | tuple) and len(each) == len(layers)]
        seen: set[int] = set()
        kinds = [(_settings(layer, seen), [table[at] for table in tables]) for at, layer in enumerate(layers)]
        for (settings, _), run in groupby(range(len(layers)), kinds.__getitem__):
            if settings is not None and len(members := list(run)) > len(best[2]):
                best = path, layers, members
    return best


def _lists(module: nn.Module, path: str, config: Any) -> list[tuple[str, nn.ModuleList, Any]]:
    """The outermost lists that only a library's own code leads to."""
    if not type(module).__module__.startswith(_LIBRARIES) or "forward" in vars(module):
        return []
    if isinstance(module, nn.ModuleList):
        return [(path, module, config)] if len(module) >= _FEWEST_LAYERS and hasattr(config, "__dict__") else []
    config = vars(module).get("config", config)
    return [
        each for name, part in module.named_children() for each in _lists(part, f"{path}.{name}".lstrip("."), config)
    ]


def _settings(module: nn.Module | None, seen: set[int]) -> list[Any] | None:
    """All that a layer holds but its number. None if it holds values or hooks, or shares a part."""
    if module is None:
        return []
    own = vars(module)
    if id(module) in seen or not type(module).__module__.startswith(_LIBRARIES) or "forward" in own:
        return None
    seen.add(id(module))
    found: list[Any] = [type(module)]
    for name, value in own.items():
        if (kind := type(value)) in _TABLES and not value:
            continue
        if kind in _PLAIN:
            found.append((name, kind, None if name == "layer_idx" else value))
        elif name == "_parameters":
            if not all(_is_own_and_weightless(weight, seen) for weight in value.values() if weight is not None):
                return None
            found += [(key, _form(weight)) for key, weight in value.items()]
        elif name == "_modules":
            for key, part in value.items():
                if (inner := _settings(part, seen)) is None:
                    return None
                found.append((key, inner))
        elif name.endswith("_hooks") or (isinstance(value, torch.Tensor | dict | list | tuple) and tensors_in(value)):
            return None
        else:
            found.append((name, _held(value)))
    return found


def _is_own_and_weightless(weight: torch.Tensor, seen: set[int]) -> bool:
    """Whether a weight has no values, no attributes and no earlier owner. It is added to those that were seen."""
    is_shared = id(weight) in seen
    seen.add(id(weight))
    return not is_shared and weight.is_meta and vars(weight).keys() <= {"_is_hf_initialized"}


def _form(weight: torch.Tensor | None) -> tuple[Any, ...] | None:
    return None if weight is None else (weight.shape, weight.stride(), weight.dtype, weight.requires_grad)


def _held(value: Any) -> Any:
    """A value to compare. It is equal for what is shared, and for each layer's own wrapper of one function."""
    if isinstance(value, dict):
        return {name: _held(each) for name, each in value.items()}
    if isinstance(value, nn.Module):
        return type(value), _identity([(name, each or None) for name, each in vars(value).items()])
    return _identity(value)


def _copied(module: Any) -> Any:
    """The same parts, in tables of its own."""
    copied = copy.copy(module)
    vars(copied).update({name: value.copy() for name, value in vars(module).items() if isinstance(value, dict)})
    return copied


def _replaced(module: nn.Module, path: str, part: nn.Module) -> nn.Module:
    name, _, rest = path.partition(".")
    copied: nn.Module = _copied(module)
    copied._modules[name] = _replaced(module.get_submodule(name), rest, part) if rest else part
    return copied


class _Watch:
    """What the layers are called with. It keeps no tensor, which would lengthen that one's life."""

    def __init__(self) -> None:
        self.calls: list[Any] = []
        self.in_doubt = False
        self._handed_on: int | None = None

    def is_regular(self, layers: int) -> bool:
        return not self.in_doubt and len(self.calls) == layers and all(each == self.calls[1] for each in self.calls[1:])

    def enter(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.in_doubt |= not args or self._handed_on not in (None, id(args[0]))
        self.calls.append(_identity((args[1:], *kwargs.items())))

    def leave(self, _: object, args: tuple[Any, ...], output: Any) -> None:
        self.in_doubt |= not isinstance(output, torch.Tensor)
        self._handed_on = id(output)

    def watched(self, layer: nn.Module, *, numbered: bool) -> nn.Module:
        copied = self._numbered(layer) if numbered else _copied(layer)
        copied.register_forward_pre_hook(self.enter, with_kwargs=True)
        copied.register_forward_hook(self.leave)
        return copied

    def _numbered(self, module: nn.Module) -> nn.Module:
        copied: nn.Module = _copied(module)
        copied._modules.update({name: part and self._numbered(part) for name, part in module._modules.items()})
        if isinstance(number := vars(module).get("layer_idx"), int):
            vars(copied)["layer_idx"] = _Number(number, self)
        return copied


def _identity(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_identity(each) for each in value]
    return value if type(value) in _PLAIN else id(value)


class _Skipped(nn.Module):
    """A layer's stand-in, which hands its input on. The model's loop may still read the layer's settings."""

    def __init__(self, layer: nn.Module, watch: _Watch) -> None:
        super().__init__()
        vars(self).update(_layer=layer, _watch=watch)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_layer"], name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._watch.enter(self, args, kwargs)
        return args[0]


def _watching(function: Any) -> Callable[..., Any]:
    def method(self: "_Number", *others: Any) -> Any:
        self.watch.in_doubt |= sys._getframe(1).f_globals.get("__name__") != "transformers.cache_utils"
        return function(self.value, *others)

    return method


class _Number:
    """A layer's number, which raises a doubt when anything but the cache looks at it. Any other use of it fails."""

    def __init__(self, value: int, watch: _Watch) -> None:
        self.value, self.watch = value, watch

    __index__, __bool__, __hash__, __eq__ = map(_watching, (int, bool, hash, operator.eq))
    __lt__, __le__, __gt__, __ge__ = map(_watching, (operator.lt, operator.le, operator.gt, operator.ge))
