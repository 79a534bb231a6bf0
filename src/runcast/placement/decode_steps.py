"""The steps of a Hugging Face model's `generate()`, each of which adds a token to a key-value cache.

A step is recast as a module from tensors to tensors, which is placed like any other, for a range of cache lengths.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import update_wrapper, wraps
from typing import Any

import torch
from torch import Tensor, nn

from runcast.base.errors import RuncastError, describe
from runcast.placement.capture.call_capture import Arguments
from runcast.placement.capture.effects import Surroundings
from runcast.placement.capture.exporting import CaptureError, hushed
from runcast.placement.capture.snapshot import State, copy_model, private_copy
from runcast.placement.capture.structure import OpaqueError, Structure, flatten, unflatten
from runcast.placement.placer import Settings, place_copy, plain_torch
from runcast.placement.planning.decisions import PlacementReport
from runcast.placement.ranges.range_planner import RangeRequest
from runcast.placement.ranges.shape_range import without_sizes
from runcast.placement.runtime.regions import Events

_MASK = "attention_mask"
_NEW_TOKENS = 3  # the prompt, and two steps, whose difference shows the axes that grow

Keywords = dict[str, Any]


def _cache_name(kwargs: Keywords) -> str | None:
    """Finds the keyword that passes the cache, if that holds nothing but every key and value so far."""
    from transformers.cache_utils import DynamicCache, DynamicLayer

    for name, cache in kwargs.items():
        if type(cache) is DynamicCache and cache.layers and all(type(each) is DynamicLayer for each in cache.layers):
            return name if cache.get_seq_length() else None
    return None


def _kind_and_tensors(kwargs: Keywords, cache_name: str) -> tuple[Structure, list[Tensor]]:
    """The mask is one longer than the cache. It goes first, in two parts, so that only one length varies."""
    cache, mask = kwargs[cache_name], kwargs.get(_MASK)
    tensors: list[Tensor] = []
    if mask is None:
        tensors.append(torch.ones(cache.layers[0].keys.shape[0], cache.get_seq_length() + 1, dtype=torch.long))
    elif type(mask) is Tensor and mask.dim() == 2:
        tensors.append(mask)
    else:
        raise OpaqueError("a mask that is not a matrix")
    layout = flatten({name: part for name, part in kwargs.items() if name != _MASK}, tensors)
    return layout, [tensors[0][:, :-1], tensors[0][:, -1:], *tensors[1:]]


class _DecodeStep(nn.Module):
    """Returns the logits, and then each layer's keys and values."""

    def __init__(self, model: nn.Module, layout: Structure, cache_name: str) -> None:
        super().__init__()
        self.model, self.layout, self.cache_name = model, layout, cache_name

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        kwargs = unflatten(self.layout, iter(tensors[2:]))
        logits = self.model.forward(**kwargs, **{_MASK: torch.cat(tensors[:2], 1)}).logits
        return [logits, *(part for layer in kwargs[self.cache_name].layers for part in (layer.keys, layer.values))]


class _StepRegion:
    """Takes the place of the model's `forward`, and passes on every call that is not a step like the planned one."""

    def __init__(self, model: nn.Module, step: nn.Module, layout: Structure, wrap: Callable[..., Any]) -> None:
        update_wrapper(self, model.forward, updated=())
        self._forward, self._step, self._kind, self._wrap = model.forward, step, without_sizes(layout), wrap
        vars(model)["forward"] = self
        self._settings = [table for each in model.modules() for table in (vars(each), each._buffers)]
        self._planned_settings = [dict(table) for table in self._settings]

    def _is_as_planned(self) -> bool:
        """The prompt's pass may leave something on the model for the steps, which run on a copy."""
        try:
            return self._settings == self._planned_settings
        except (RuntimeError, ValueError):  # an attribute is now another tensor or array, and == has no one answer
            return False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = None if args or torch.compiler.is_compiling() or torch.jit.is_tracing() else _cache_name(kwargs)
        try:
            layout, tensors = _kind_and_tensors(kwargs, name) if name else ((), [])
        except OpaqueError:
            name = None
        # Several new tokens at once, as in assisted generation, are no such step.
        is_step = name and without_sizes(layout) == self._kind and tensors[0].shape[1] == kwargs[name].get_seq_length()
        if not name or not is_step or not self._is_as_planned():
            return self._forward(*args, **kwargs)
        logits, *held = self._step(*tensors)
        for layer, keys, values in zip(kwargs[name].layers, held[::2], held[1::2], strict=True):
            layer.keys, layer.values = keys, values
        return self._wrap(logits, kwargs[name])


def check_generates(model: nn.Module, request: RangeRequest) -> None:
    if not callable(getattr(model, "generate", None)):
        raise RuncastError(f"generate=True needs a Hugging Face model with generate(), not a {type(model).__name__}.")
    if request.lengths is None or request.examples:
        raise RuncastError("generate=True takes one example, and the cache's lengths, such as lengths=(8, 512).")


def place_steps(
    model: nn.Module, snapshot: nn.Module, call: Arguments, settings: Settings, request: RangeRequest, events: Events
) -> tuple[PlacementReport, Sequence[Surroundings]]:
    """Installs the steps in `snapshot`. Raises `CaptureError` if they have to stay on eager."""
    if settings.bypass or set(settings.pin or ()) - {"*"}:
        raise CaptureError("a pin or a bypass keeps it from running whole on one backend")
    with plain_torch():
        scratch = copy_model(model, share_with=snapshot)
        steps, wrap = _record_steps(scratch, call)
        name = _cache_name(steps[0])
        if name is None:
            raise CaptureError("its cache is not a plain DynamicCache")
        try:
            (layout, first), (later_layout, second) = (_kind_and_tensors(step, name) for step in steps)
        except OpaqueError as error:
            raise CaptureError(f"a step takes {error}") from error
        if without_sizes(layout) != without_sizes(later_layout):
            raise CaptureError("its steps differ in more than their tensors")
    request = replace(request, examples=[(tuple(second), {})])
    step, report, parts, ranges = place_copy(
        _DecodeStep(scratch, layout, name).eval(),
        [(tuple(first), {})],
        settings,
        events,
        is_checked=False,
        request=request,
    )
    if ranges.refusals:
        raise CaptureError(ranges.refusals[0])
    if any(winner for plan in ranges.plans for winner in plan.winners.values()):
        _StepRegion(snapshot, step, layout, wrap)
    return report, parts.surroundings


def _record_steps(model: Any, call: Arguments) -> tuple[list[Keywords], Callable[[Tensor, Any], Any]]:
    """The keywords of two steps, and a function that makes a step's output from its logits and cache."""
    forward, seen = model.forward, list[tuple[Keywords, Any, Any]]()

    @wraps(forward)
    def record(**kwargs: Any) -> Any:
        before, output = private_copy(kwargs), forward(**kwargs)
        seen.append((before, output, kwargs.get(_cache_name(kwargs) or "")))
        return output

    args, kwargs = private_copy(call)
    own = {"forward": forward} if "forward" in vars(model) else {}
    vars(model)["forward"] = record
    state = [State.of_module(module) for module in model.modules()]
    try:
        with hushed():
            model.generate(*args, **kwargs, max_new_tokens=_NEW_TOKENS, min_new_tokens=_NEW_TOKENS)
    except Exception as error:
        raise RuncastError(f"generate() fails on the example inputs: {describe(error)}") from error
    if state != [State.of_module(module) for module in model.modules()]:
        raise CaptureError("it keeps state outside its cache")
    del vars(model)["forward"]
    vars(model).update(own)
    _, output, cache = seen[-1]
    fields = [name for name, part in output.items() if part is cache] if isinstance(output, dict) else []
    if len(seen) != _NEW_TOKENS or cache is None:
        raise CaptureError("it does not add one token at a time to a plain DynamicCache")
    if len(fields) != 1 or set(output) != {"logits", *fields}:
        raise CaptureError("a step returns more than logits and the cache")
    kind = type(output)
    return [before for before, *_ in seen[1:]], lambda logits, cache: kind(logits=logits, **{fields[0]: cache})
