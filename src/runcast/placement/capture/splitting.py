"""Finding the largest parts of a model that can be captured. The code between them goes on running in Python."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runcast.base.collector import collector_paused
from runcast.base.errors import RuncastError, describe
from runcast.placement.capture.call_capture import Arguments, Capture, call_flattener, capture
from runcast.placement.capture.checking import seeded
from runcast.placement.capture.effects import Surroundings
from runcast.placement.capture.exporting import CaptureError
from runcast.placement.capture.snapshot import State, private_copy, reachable_tensors, same_tensor, user_hooks
from runcast.placement.capture.structure import OpaqueError

# A layer that is called in a loop over a growing input would otherwise be captured once for each step.
MAX_SHAPES_PER_LAYER = 8

_KEEPS_STATE = "keeps state between calls"


@dataclass
class Split:
    captures: list[Capture] = field(default_factory=list)
    refusals: dict[str, str] = field(default_factory=dict)  # a layer's path, and why it runs in Python
    is_repeatable: bool = True  # the same inputs and seed give the same outputs
    stateful: set[str] = field(default_factory=set)  # the paths of layers that change themselves as they run
    surroundings: list[Surroundings] = field(default_factory=list)  # what the graphs take to be constant


class _StateFound(NamedTuple):
    warming: set[nn.Module]  # these change in a first call, as a cache that is filled once does
    keeping: set[nn.Module]  # these carry state from call to call
    is_repeatable: bool


def _find_state(model: nn.Module, calls: Sequence[Arguments]) -> _StateFound:
    """Runs each call twice, to see which layers change and whether the outputs do."""
    warming, keeping = set[nn.Module](), set[nn.Module]()
    is_repeatable = True
    for call in calls:
        first, changed_once = _run_watched(model, call)
        second, changed_again = _run_watched(model, call)
        warming |= changed_once
        keeping |= changed_again
        if len(first) != len(second) or not all(map(same_tensor, first, second)):
            is_repeatable = False
            keeping |= changed_once
    return _StateFound(warming, keeping, is_repeatable)


def split(model: nn.Module, original: nn.Module, calls: Sequence[Arguments], *, nested: bool) -> Split:
    """Captures the model whole, or else the largest parts of it that can be.

    `model` is a scratch copy of `original`. `nested` says that it is itself only a part of a larger program.
    """
    warming, keeping, is_repeatable = _find_state(model, calls)
    result = Split(is_repeatable=is_repeatable)
    keeping |= _with_changed_weights(model, original)
    paths = {module: path for path, module in model.named_modules()}
    result.stateful = {paths[module] for module in keeping | warming}
    around = {} if nested else _surroundings(model, calls)  # Dynamo has taken the effects out of a fragment
    result.surroundings = [each for each in around.values() if not each.has_effects]
    reasons = {module: "has effects outside the model" for module, each in around.items() if each.has_effects}
    reasons |= dict.fromkeys(keeping, _KEEPS_STATE)
    captured: dict[nn.Module, dict[object, bool]] = {}

    def try_capture(module: nn.Module, call: Arguments) -> bool:
        is_part = nested or module is not model
        try:
            # A cache that is filled once does no harm, unless the code round the part reads it.
            _check_no_side_effects(module, reasons | dict.fromkeys(warming if is_part else (), _KEEPS_STATE), paths)
            result.captures.append(capture(module, paths[module], call, nested=is_part))
        except CaptureError as error:
            result.refusals.setdefault(paths[module], str(error))
            return False
        return True

    def visit(module: nn.Module, call: Arguments) -> None:
        known, key = captured.setdefault(module, {}), _call_key(module, call)
        if key not in known:
            if len(known) >= MAX_SHAPES_PER_LAYER and module is not model:
                result.refusals.setdefault(paths[module], f"it is called with over {MAX_SHAPES_PER_LAYER} shapes")
                return
            known[key] = try_capture(module, call)
        if not known[key]:  # even if the shapes are familiar, these values may take another branch
            for inner, inner_call in _inner_calls(module, call):
                visit(inner, inner_call)

    for call in calls:
        visit(model, call)
    return result


def _run_watched(model: nn.Module, call: Arguments) -> tuple[list[Tensor], set[nn.Module]]:
    before = {module: State.of_module(module) for module in model.modules()}
    args, kwargs = private_copy(call)
    try:
        output = seeded(lambda: model(*args, **kwargs))
    except Exception as error:
        advice = ""
        if mapping := next((each for each in args if isinstance(each, Mapping)), None):
            advice = f". It was given a {type(mapping).__name__} by position. For keywords: place(model, (), inputs)."
        raise RuncastError(f"the model fails on its example inputs: {describe(error)}{advice}") from error
    changed = {module for module, state in before.items() if state != State.of_module(module)}
    return [tensor.clone() for tensor in reachable_tensors(output)], changed


def _surroundings(model: nn.Module, calls: Sequence[Arguments]) -> dict[nn.Module, Surroundings]:
    """Runs the calls twice: to find what each layer's code names, and then to see which of that changes."""
    around = defaultdict[nn.Module, Surroundings](Surroundings)

    def observed(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def observe(*args: Any, **kwargs: Any) -> Any:
            outer = sys.getprofile()
            sys.setprofile(around[module].observe)
            try:
                return forward(*args, **kwargs)
            finally:
                sys.setprofile(outer if callable(outer) else None)

        return observe

    # The collector runs finalisers and callbacks from anywhere in the process, which would be put down to a layer.
    with collector_paused(), _forwards_wrapped(model.modules(), observed):
        for call in calls:
            _run_watched(model, call)
    before = [each.state() for each in around.values()]
    for call in calls:
        _run_watched(model, call)
    for each, state in zip(around.values(), before, strict=True):
        each.has_effects |= each.state() != state
    return around


def _with_changed_weights(model: nn.Module, original: nn.Module) -> set[nn.Module]:
    """A write through `.data` leaves no trace but the new values."""
    before = dict([*original.named_parameters(), *original.named_buffers()])
    return {
        model.get_submodule(name.rpartition(".")[0])
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]
        if name in before and tensor.layout == torch.strided and not same_tensor(tensor, before[name])
    }


def _check_no_side_effects(module: nn.Module, reasons: dict[nn.Module, str], paths: dict[nn.Module, str]) -> None:
    for inner in module.modules():
        subject = "it" if inner is module else paths.get(inner, "a layer in it")
        if inner in reasons:
            raise CaptureError(f"{subject} {reasons[inner]}")
        if inner is not module and user_hooks(inner):
            raise CaptureError(f"{subject} has a forward hook")
        if isinstance(inner, torch.jit.ScriptModule):
            raise CaptureError(f"{subject} is compiled with TorchScript")


def _call_key(module: nn.Module, call: Arguments) -> object:
    try:
        return call_flattener(module.forward)(*call, [])
    except (OpaqueError, TypeError, ValueError):
        return None


def _inner_calls(module: nn.Module, call: Arguments) -> list[tuple[nn.Module, Arguments]]:
    """The distinct calls that the module's own code makes to the layers inside it."""
    found: dict[tuple[nn.Module, object], Arguments] = {}
    depth = 0

    def recorder(inner: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def record(*args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            if depth == 0 and (key := (inner, _call_key(inner, (args, kwargs)))) not in found:
                found[key] = _copy_around_modules((args, kwargs), module)
            depth += 1
            try:
                return forward(*args, **kwargs)
            finally:
                depth -= 1

        return record

    args, kwargs = _copy_around_modules(call, module)
    with _forwards_wrapped(list(module.modules())[1:], recorder):
        seeded(lambda: module.forward(*args, **kwargs))
    return [(inner, inner_call) for (inner, _), inner_call in found.items()]


def _copy_around_modules(call: Arguments, module: nn.Module) -> Arguments:
    return private_copy(call, memo={id(inner): inner for inner in module.modules()})


@contextmanager
def _forwards_wrapped(modules: Iterable[nn.Module], wrap: Callable[..., Callable[..., Any]]) -> Iterator[None]:
    before = {each: vars(each).get("forward") for each in modules if not isinstance(each, torch.jit.ScriptModule)}
    for module in before:
        vars(module)["forward"] = wrap(module, module.forward)
    try:
        yield
    finally:
        for module, own in before.items():
            if own is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = own
