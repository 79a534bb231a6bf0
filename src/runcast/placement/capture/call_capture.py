"""One call of one module as a graph, with all that is needed to stand in for that call."""

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runcast.base.errors import describe
from runcast.placement.capture.checking import WrongOutputError, check_outputs, perturbed, seeded
from runcast.placement.capture.exporting import CaptureError, export_graph
from runcast.placement.capture.flat_graph import FlatGraph
from runcast.placement.capture.snapshot import same_tensor
from runcast.placement.capture.structure import OpaqueError, Structure, flatten, unflatten

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# The graph runs the same torch kernels as the module, except where the module has a path of its own for export.
_REPLAY_TOLERANCE = 1e-4


@dataclass(frozen=True, slots=True)
class Example:
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


@dataclass(frozen=True, eq=False)
class Capture:
    """The graph returns the module's output tensors, then the new contents of the inputs in `overwritten`."""

    path: str
    graph: FlatGraph
    examples: Sequence[Example]
    input_layout: Structure
    output_layout: Structure
    output_strides: Sequence[tuple[int, ...] | None]  # None where eager's output is not a dense block
    overwritten: Sequence[int]
    passed_through: dict[int, int]  # an output's position, and that of the input that it is


def call_flattener(forward: Callable[..., Any]) -> Callable[[tuple[Any, ...], dict[str, Any], list[Tensor]], Structure]:
    """Flattens a call the same way whether its arguments came by position or by name."""
    signature = inspect.signature(forward)

    def flatten_call(args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]) -> Structure:
        if kwargs:
            bound = signature.bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        return (flatten(args, tensors), flatten(kwargs, tensors))

    return flatten_call


def call_runner(
    module: nn.Module, call: Arguments, input_layout: Structure
) -> Callable[[Sequence[Tensor]], tuple[Structure, list[Tensor]]]:
    """Makes a call like `call` with other tensors, and flattens what it returns."""

    def run(tensors: Sequence[Tensor]) -> tuple[Structure, list[Tensor]]:
        supply, outputs = iter(tensors), list[Tensor]()
        args, kwargs = (unflatten(part, supply) for part in input_layout)
        positional, named = _given_as(call, module, args, kwargs)
        given = (flatten(args, []), flatten(kwargs, []))
        result = module.forward(*positional, **named)
        after: list[Tensor] = []
        if (flatten(args, after), flatten(kwargs, after)) != given or any(map(operator.is_not, after, tensors)):
            raise CaptureError("it changes an object that it is given")
        return flatten(result, outputs), outputs

    return run


def call_like(module: nn.Module, call: Arguments, input_layout: Structure, tensors: Sequence[Tensor]) -> Arguments:
    """Makes the same call with other tensors."""
    supply = iter(tensors)
    return _given_as(call, module, *(unflatten(part, supply) for part in input_layout))


def _given_as(call: Arguments, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Decorators on `forward` may look for an argument under the name that it came with."""
    names = list(inspect.signature(module.forward).parameters)[len(call[0]) : len(args)]
    named = dict(zip(names, args[len(call[0]) :], strict=True)) | kwargs
    return args[: len(call[0])], {name: named[name] for name in call[1]}


def capture(module: nn.Module, path: str, call: Arguments, *, nested: bool) -> Capture:
    """Captures one call of a module as a graph.

    `nested` says that more of the model's code runs afterwards, which may write to what this call returns.
    """
    try:
        return _capture(module, path, call, nested)
    except CaptureError:
        raise
    except OpaqueError as error:
        raise CaptureError(f"it takes or returns {error}") from error
    except WrongOutputError as error:
        raise CaptureError(f"its exported graph {error}") from error
    except Exception as error:
        raise CaptureError(f"torch.export failed with {describe(error)}") from error


def _capture(module: nn.Module, path: str, call: Arguments, nested: bool) -> Capture:
    flatten_call = call_flattener(module.forward)
    given: list[Tensor] = []
    input_layout = flatten_call(*call, given)
    # A tensor given twice becomes two, or the graph would read only one of them.
    inputs = [tensor.detach().clone() for tensor in given]
    run = call_runner(module, call, input_layout)
    probes = [tensor.clone() for tensor in inputs]
    versions = [tensor._version for tensor in probes]
    output_layout, outputs = seeded(lambda: run(probes))
    overwritten = [
        index
        for index, probe in enumerate(probes)
        if probe._version != versions[index] or not same_tensor(probe, inputs[index])
    ]
    if nested and _has_shared_memory([*probes, *outputs]):
        raise CaptureError("it returns a view of another tensor")

    def function(*tensors: Tensor) -> list[Tensor]:
        own = [tensor.clone() if index in overwritten else tensor for index, tensor in enumerate(tensors)]
        layout, results = run(own)
        if layout != output_layout:
            raise CaptureError("what it returns changes from call to call")
        return [*results, *(own[index] for index in overwritten)]

    examples = [Example(inputs, [*outputs, *(probes[index] for index in overwritten)]), *_second(function, inputs)]
    graph = export_graph(module, function, inputs, path)
    replay = graph.to_fx()
    for example in examples:
        check_outputs(seeded(partial(replay, *example.inputs)), example.outputs, _REPLAY_TOLERANCE)
    positions = {id(probe): index for index, probe in enumerate(probes)}
    return Capture(
        path=path,
        graph=graph,
        examples=examples,
        input_layout=input_layout,
        output_layout=output_layout,
        output_strides=[_dense_strides(tensor) for tensor in outputs],
        overwritten=overwritten,
        passed_through={
            index: positions[id(tensor)] for index, tensor in enumerate(outputs) if id(tensor) in positions
        },
    )


def _second(function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> list[Example]:
    others = perturbed(inputs)
    try:
        return [Example(others, seeded(lambda: function(*others)))]
    except CaptureError:
        raise
    except Exception:  # the module has rules for its inputs that the made-up ones break
        return []


def _has_shared_memory(tensors: Sequence[Tensor]) -> bool:
    distinct = {id(tensor): tensor for tensor in tensors if tensor.numel()}.values()
    return len({tensor.untyped_storage().data_ptr() for tensor in distinct}) < len(distinct)


def _dense_strides(tensor: Tensor) -> tuple[int, ...] | None:
    return tensor.stride() if torch.empty_like(tensor).stride() == tensor.stride() else None
