"""Standing in for a module's `forward`: known calls go to a pipeline, and every other call to the original code."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from runcast.placement.capture.call_capture import Capture, call_flattener
from runcast.placement.capture.structure import OpaqueError, Structure, unflatten
from runcast.placement.runtime.pipeline import BackendError, Pipeline

_version = operator.attrgetter("_version")


@dataclass(frozen=True, slots=True)
class Route:
    capture: Capture
    pipeline: Pipeline | None  # None where the module's own code is the fastest


@dataclass
class Events:
    """What regions have to tell their owner."""

    on_new_input: Callable[[], None] = lambda: None
    on_failure: Callable[[str], None] = lambda reason: None
    failures: list[str] = field(default_factory=list)


class Region:
    def __init__(self, module: nn.Module, events: Events) -> None:
        self._forward = module.forward
        update_wrapper(self, self._forward, updated=())
        self._flatten = call_flattener(self._forward)
        self._events = events
        self._weights = [*module.parameters(), *module.buffers()]
        self._stamp = writes_to(self._weights)
        self._settings: list[dict[str, Any]] = []
        self._planned_settings: list[dict[str, Any]] = []
        self.routes: dict[Structure, Route] = {}

    def watch_settings(self, module: nn.Module) -> None:
        """Code round a part of a model may set that part's attributes, which its graph has baked in."""
        self._settings = [vars(inner) for inner in module.modules()]
        self._planned_settings = [dict(settings) for settings in self._settings]

    def serves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Says whether such a call would be placed, rather than run the module's own code."""
        route = self._find_route(args, kwargs, []) if self.routes else None
        return route is not None and route.pipeline is not None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors: list[Tensor] = []
        route = self._find_route(args, kwargs, tensors) if self.routes else None
        if route is None or route.pipeline is None or not self._is_as_planned(route.capture, tensors):
            return self._forward(*args, **kwargs)
        try:
            results = route.pipeline(tensors)
        except BackendError as error:
            reason = str(error)
        else:
            return _assemble(route.capture, tensors, results)
        output = self._forward(*args, **kwargs)  # if this raises too, the input is at fault and the plan stays
        self.routes = self.routes | {route.capture.input_layout: Route(route.capture, None)}
        self._events.failures.append(reason)
        self._events.on_failure(reason)
        return output

    def _find_route(self, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]) -> Route | None:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return None
        try:
            route = self.routes.get(self._flatten(args, kwargs, tensors))
        except (OpaqueError, TypeError):
            route = None
        if route is None:
            self._events.on_new_input()
        return route

    def _is_as_planned(self, capture: Capture, tensors: list[Tensor]) -> bool:
        if needs_own_code(tensors):
            return False
        if capture.overwritten and len({tensor.untyped_storage().data_ptr() for tensor in tensors}) < len(tensors):
            return False
        try:
            return self._stamp == writes_to(self._weights) and self._settings == self._planned_settings
        except (RuntimeError, ValueError):  # an attribute is now another tensor or array, and == has no one answer
            return False


def writes_to(weights: Iterable[Tensor]) -> int:
    return sum(map(_version, weights))


def needs_own_code(tensors: list[Tensor]) -> bool:
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        return True
    return (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)) or holds_nan(tensors)


def holds_nan(tensors: list[Tensor]) -> bool:
    """Other runtimes' ReLU and pooling turn a NaN into a number."""
    return any(tensor.is_cpu and tensor.is_floating_point() and math.isnan(tensor.detach().sum()) for tensor in tensors)


def _assemble(capture: Capture, inputs: list[Tensor], results: list[Tensor]) -> Any:
    count = len(capture.output_strides)
    restrided: dict[int, Tensor] = {}  # a tensor that is returned twice stays one tensor
    outputs = []
    for index, (tensor, strides) in enumerate(zip(results, capture.output_strides, strict=False)):
        if index in capture.passed_through:
            outputs.append(inputs[capture.passed_through[index]])
        else:
            if id(tensor) not in restrided:
                restrided[id(tensor)] = _with_strides(tensor, strides)
            outputs.append(restrided[id(tensor)])
    for index, contents in zip(capture.overwritten, results[count:], strict=True):
        inputs[index].copy_(contents)
    return unflatten(capture.output_layout, iter(outputs))


def _with_strides(tensor: Tensor, strides: tuple[int, ...] | None) -> Tensor:
    """The caller may go on to `view` the output, which works only for strides like eager's."""
    if strides is None:
        return tensor.contiguous()
    return tensor if tensor.stride() == strides else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def install(model: nn.Module, paths: Iterable[str], events: Events) -> dict[str, Region]:
    modules = {path: model.get_submodule(path) for path in paths}
    regions = {path: Region(module, events) for path, module in modules.items()}
    for path, module in modules.items():
        vars(module)["forward"] = regions[path]
    for path, module in modules.items():
        if path:
            regions[path].watch_settings(module)
    return regions


def by_path(routes: Iterable[Route]) -> Mapping[str, dict[Structure, Route]]:
    """Groups routes by module. Modules without a pipeline are left out, since they need no region at all."""
    tables: dict[str, dict[Structure, Route]] = {}
    for route in routes:
        tables.setdefault(route.capture.path, {})[route.capture.input_layout] = route
    return {path: table for path, table in tables.items() if any(route.pipeline for route in table.values())}
