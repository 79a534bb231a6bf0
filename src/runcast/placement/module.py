"""The module that `runcast.place` returns."""

import inspect
import math
import operator
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from runcast.base.errors import RuncastError
from runcast.base.files.writing import StrPath
from runcast.placement.capture.call_capture import Arguments
from runcast.placement.capture.effects import Surroundings
from runcast.placement.capture.exporting import CaptureError
from runcast.placement.capture.snapshot import copy_model, private_copy, reachable_tensors
from runcast.placement.capture.watching import ModelWatch, is_config
from runcast.placement.decode_steps import check_generates, place_steps
from runcast.placement.placer import Settings, place_copy, plain_torch
from runcast.placement.planning.decisions import PlacementReport
from runcast.placement.ranges.range_planner import RangeRequest, kinds_of_call
from runcast.placement.ranges.range_report import with_steps
from runcast.placement.ranges.region import RangeRegion
from runcast.placement.ranges.saved_module import save_module
from runcast.placement.runtime.regions import Events, Region

SETTLING_CALLS = 10

_TABLES = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
_is_training = operator.attrgetter("training")
_NEW_INPUT = (
    "runcast: inputs with other shapes, types or settings than the examples run on eager. "
    "Call add_example() on the placed module to plan for them too."
)


class PlacedModule(nn.Module):
    """Takes and returns what the model does, for inference. It runs a snapshot, which it renews when the model changes.

    Its parameters, buffers and layers are the model's own, so whatever is loaded into it reaches the model.
    """

    def __init__(
        self,
        model: nn.Module,
        call: Arguments,
        settings: Settings,
        request: RangeRequest,
        notes: Sequence[str] = (),
        *,
        generate: bool = False,
    ) -> None:
        super().__init__()
        self.training = False
        vars(self).update(_source=model, _settings=replace(settings, replan=False), _notes=tuple(notes))
        vars(self).update(_lock=threading.RLock())
        if generate:
            check_generates(model, request)
        vars(self).update(_for_steps=replace(request, frees_axes=False) if generate else None)
        request = RangeRequest(frees_axes=False) if generate else request
        first, *others = map(_own_copy, [call, *request.examples])
        # The first example of each kind is planned layer by layer, which also finds the model's state and effects.
        calls = [kind[0].call for kind in kinds_of_call(model, [first, *others])]
        rest = [other for other in others if not any(other is each for each in calls)]
        vars(self).update(_request=replace(request, examples=rest))
        self._place(calls, settings)
        if any(_changes_in_training(module) for module in model.modules()):
            warnings.warn("runcast: the model is in training mode, but its placed copy is in eval mode.", stacklevel=3)

        def forward(*args: Any, **kwargs: Any) -> Any:
            if not self._gains_nothing(args, kwargs):
                return self._current(calls=1)(*args, **kwargs)
            if not torch.is_grad_enabled():  # switching it off again would cost a small model a tenth of its time
                return model(*args, **kwargs)
            with torch.no_grad():
                return model(*args, **kwargs)

        forward.__signature__ = _signature(self._snapshot)  # type: ignore[attr-defined]
        vars(self).update(forward=forward)
        if not isinstance(model, torch.jit.ScriptModule):
            vars(self).update({name: getattr(model, name) for name in _TABLES})

    @property
    def report(self) -> PlacementReport:
        """What runs where, and why. Print it, or take `to_dict()`."""
        dropped = (f"Part of the plan fell back to eager at run time: {reason}." for reason in self._events.failures)
        return replace(self._report, notes=(*dropped, *self._notes, *self._report.notes))

    def refresh(self) -> Self:
        """Compile the model as it is now, without waiting for it to settle. The saved plan is checked and reused."""
        with self._lock:
            self._place(self._calls, self._settings)
        return self

    def add_example(self, args: Any = None, kwargs: Mapping[str, Any] | None = None) -> Self:
        """Plan for another shape or another branch as well."""
        with self._lock:
            self._place([*self._calls, _own_copy(as_call(args, kwargs, self._source))], self._settings)
        return self

    def save(self, path: StrPath) -> None:
        """Write the model's graphs and weights to one file, which `runcast.load_placed` runs without its code."""
        source = self._source
        if self._for_steps:
            raise RuncastError("cannot save a module placed with generate=True: generate() is the model's own code.")
        if source._forward_hooks or source._forward_pre_hooks or type(source).__call__ is not nn.Module.__call__:
            raise RuncastError("cannot save the placed module: a hook or a __call__ of its own would be lost.")
        with self._lock:
            snapshot = self._current()
            kinds = kinds_of_call(source, self._calls)
            if not isinstance(snapshot.forward, RangeRegion) or len(self._ranges.plans) < len(kinds):
                vars(self).update(_request=replace(self._request, for_saving=True))
                self.refresh()
            ranges, report = self._ranges, self.report
        if ranges.refusals:
            raise RuncastError(f"cannot save the placed module, which needs the model's code: {ranges.refusals[0]}.")
        if len(ranges.plans) < len(ranges.summaries) or not all(plan.savable for plan in ranges.plans):
            reasons = [f"{c.name}: {c.reason}" for each in ranges.summaries for c in each.contenders if c.reason]
            why = "; ".join(reasons) or "neither is among the backends"
            raise RuncastError(f"cannot save the placed module: it must run whole on onnxruntime or openvino ({why}).")
        save_module(path, inspect.signature(source.forward), ranges.plans, report)

    def _place(self, calls: list[Arguments], settings: Settings) -> None:
        _check_placeable(self._source)
        events = Events(on_new_input=_warn_once(_NEW_INPUT), on_failure=_warn_of_failure)
        # Prompts of other shapes are meant to run on eager.
        own = replace(events, on_new_input=lambda: None) if self._for_steps else events
        snapshot, report, parts, ranges = place_copy(self._source, calls, settings, own, request=self._request)
        if self._for_steps:
            try:
                steps, surroundings = place_steps(self._source, snapshot, calls[0], settings, self._for_steps, events)
            except CaptureError as error:
                report = replace(report, notes=(*report.notes, f"generate() runs on eager: {error}."))
            else:
                report = with_steps(report, steps)
                parts.surroundings += surroundings
        vars(self).update(_calls=calls, _events=events, _report=report, _parts=parts, _ranges=ranges)
        self._adopt(snapshot, calls_until_placed=math.inf)

    def _adopt(self, snapshot: nn.Module, calls_until_placed: float) -> None:
        with plain_torch():
            watch = ModelWatch(
                self._source, snapshot, self._parts.stateful, Surroundings.joined(self._parts.surroundings)
            )
        vars(self).update(_snapshot=snapshot, _watch=watch, _calls_until_placed=calls_until_placed)
        vars(self).update(_layers=list(self._source.modules()))
        root, *inner = map(_region_of, snapshot.modules())
        vars(self).update(_root=root, _has_placed_parts=any(inner))

    @torch.compiler.disable
    def _gains_nothing(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the snapshot would only do what the model does. The model itself needs no check for changes."""
        if self._calls_until_placed < math.inf or self._has_placed_parts or self._for_steps or self._parts.stateful:
            return False
        if self._root is not None and self._root.serves(args, kwargs):
            return False
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in reachable_tensors([args, kwargs])):
            return False
        return not any(map(_is_training, self._layers))

    @torch.compiler.disable
    def _current(self, calls: int = 0) -> nn.Module:
        """A changed model runs on eager until it has settled, since compiling it again takes dozens of calls' time."""
        with self._lock:
            if self._watch.has_changed():
                with plain_torch():
                    self._adopt(copy_model(self._source), SETTLING_CALLS)
            elif calls and self._calls_until_placed <= 0:
                vars(self)["_calls_until_placed"] = math.inf
                try:
                    self.refresh()
                except RuncastError as error:  # the examples may not suit the model any more
                    _warn_of_failure(str(error))
            vars(self)["_calls_until_placed"] -= calls
            return self._snapshot

    def __getattr__(self, name: str) -> Any:
        if "_snapshot" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        # What a layer keeps between calls is in the snapshot, which is what runs.
        is_state = any(
            path.partition(".")[0] in (name, "" if name in self._buffers else name) for path in self._parts.stateful
        )
        is_shared = name in self._parameters or name in self._buffers or name in self._modules
        if (is_shared and not is_state) or (is_config(name) and hasattr(self._source, name)):
            return getattr(self._source, name)
        return getattr(self._current(name == "generate"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self) and hasattr(vars(self).get("_snapshot"), name):
            raise RuncastError(f"a placed module follows its model. Set {name} on the model.")
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        report = self._report
        return f"{report.model} on {report.winner}, {report.speedup:.2f}x eager"

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise RuncastError("a placed module is for inference only. Train the model itself.")
        return self

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._source.load_state_dict(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for dtype, device in {(tensor.dtype, tensor.device) for tensor in (*self.parameters(), *self.buffers())}:
            moved = fn(torch.zeros((), dtype=dtype, device=device))
            if (moved.dtype, moved.device) != (dtype, device):
                raise RuncastError("a placed module cannot change type or device. Convert the model, then place it.")
        return self

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise RuncastError("a placed module cannot be copied or pickled. Use save(), or place the model again.")


def _region_of(module: nn.Module) -> Region | RangeRegion | None:
    forward = vars(module).get("forward")
    return forward if isinstance(forward, Region | RangeRegion) else None


def _are_keywords(args: Any, model: nn.Module | None) -> bool:
    """Whether `args` is a mapping, such as a tokenizer's output, that names the model's arguments."""
    if not isinstance(args, Mapping) or not args or not all(isinstance(name, str) for name in args):
        return False
    if model is None or (signature := _signature(model)) is None:
        return not isinstance(args, dict)
    parameters = signature.parameters.values()
    named = {each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    if not any(each.kind == each.VAR_KEYWORD for each in parameters):
        return named >= args.keys()
    return not named.isdisjoint(args) if named else not isinstance(args, dict)


def as_call(args: Any, kwargs: Mapping[str, Any] | None, model: nn.Module | None = None) -> Arguments:
    """Anything but a plain tuple or list, or a mapping of the model's keywords, is the one positional input."""
    if not isinstance(kwargs, Mapping | None):
        raise RuncastError(f"kwargs must be a dict of keyword inputs, not {type(kwargs).__name__}.")
    if _are_keywords(args, model):
        return (), {**args, **(kwargs or {})}
    return () if args is None else tuple(args) if type(args) in (tuple, list) else (args,), dict(kwargs or {})


def _check_placeable(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, PlacedModule) or "_orig_mod" in module._modules:
            raise RuncastError("the model, or a part of it, is already placed or compiled. Give the original module.")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise RuncastError(f"place runs the model, but {name} has no values yet. Load or initialise its weights.")


def _own_copy(call: Arguments) -> Arguments:
    with plain_torch():
        return private_copy(call)


def _signature(module: nn.Module) -> inspect.Signature | None:
    try:
        return inspect.signature(module.forward)
    except ValueError:  # TorchScript methods have none
        return None


def _changes_in_training(module: nn.Module) -> bool:
    return module.training and isinstance(module, nn.modules.dropout._DropoutNd | nn.modules.batchnorm._BatchNorm)


def _warn_once(message: str) -> Callable[[], None]:
    pending = [message]

    def warn() -> None:
        if pending:
            pending.clear()
            warnings.warn(message, stacklevel=2)

    return warn


def _warn_of_failure(reason: str) -> None:
    warnings.warn(f"runcast: part of the plan falls back to eager from now on: {reason}", stacklevel=2)
