"""From a function of tensors to our graph, through torch.export."""

import io
import logging
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from runcast.placement.capture.flat_graph import FlatGraph, FlatNode, Value
from runcast.placement.capture.operator_facts import KeepLayersWhole, is_random

aten = torch.ops.aten

# A backend may hand back other strides than eager would, so nothing may rely on them.
WITHOUT_STRIDES = {aten.view.default: aten.reshape.default, aten._unsafe_view.default: aten.reshape.default}
_DATA_DEPENDENT = "its path or shapes depend on the data"


class CaptureError(Exception):
    """Says why a module cannot be one graph, as a clause such as "it keeps state between calls"."""


class _Exported(nn.Module):
    def __init__(self, module: nn.Module, function: Callable[..., Sequence[Tensor]]) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with KeepLayersWhole():
            return tuple(self.function(*tensors))


@contextmanager
def hushed() -> Iterator[None]:
    """Exporters print graphs and advice when they fail. Here a failure is routine, and the report gives its cause."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()), redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def export_graph(
    module: nn.Module, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], path: str
) -> FlatGraph:
    """Exports a function as a flat graph. `function` calls `module`, which is the layer at `path`."""
    return _fold_constants(_read(export_program(module, function, inputs), path, type(module).__name__))


def export_program(
    module: nn.Module, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], dynamic_shapes: Any = None
) -> ExportedProgram:
    """A program that writes to no tensor."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    try:
        with hushed():
            program = torch.export.export(
                _Exported(module, function), tuple(inputs), dynamic_shapes=dynamic_shapes, strict=False
            )
            if any(_is_mutating(node.target) for node in program.graph.nodes):
                program = program.run_decompositions({})
    except GuardOnDataDependentSymNode as error:
        raise CaptureError(_DATA_DEPENDENT) from error
    if any(spec.kind != OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs):
        raise CaptureError("it writes to its weights or buffers")
    return program


def _is_mutating(target: object) -> bool:
    """Higher-order operators count, since only functionalising looks inside them."""
    if isinstance(target, torch._ops.OpOverload):
        return target._schema.is_mutable
    return isinstance(target, torch._ops.HigherOrderOperator)


def _read(program: ExportedProgram, path: str, root_type: str) -> FlatGraph:
    specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    stored = {**program.state_dict, **program.constants}
    values: dict[fx.Node, Any] = {}
    inputs, nodes, constants = [], [], {}
    for node in program.graph.nodes:
        if node.op == "placeholder":
            values[node] = _value(node.meta["val"])
            if specs[node.name].kind == InputKind.USER_INPUT:
                inputs.append(values[node])
            else:
                constants[values[node]] = stored[specs[node.name].target].detach()
        elif node.target is operator.getitem:
            values[node] = values[node.args[0]][node.args[1]]
        elif node.op != "output" and node.target is not aten._assert_tensor_metadata.default:
            nodes.append(_node(node, values, path, root_type))
    outputs = tuple(values[result] for result in program.graph.output_node().args[0])
    return FlatGraph(tuple(inputs), tuple(nodes), outputs, constants)


def _value(example: object) -> Value:
    if not isinstance(example, Tensor) or any(type(size) is not int for size in example.shape):
        raise CaptureError(_DATA_DEPENDENT)
    if example.layout != torch.strided:
        raise CaptureError("it uses sparse tensors")
    return Value.like(example)


def _node(node: fx.Node, values: dict[fx.Node, Any], path: str, root_type: str) -> FlatNode:
    if not isinstance(node.target, torch._ops.OpOverload):
        raise CaptureError("it holds control flow or an operator with side effects")
    if "as_strided" in node.target.name():
        raise CaptureError("it depends on how tensors lie in memory")
    example = node.meta.get("val")
    if isinstance(example, list | tuple):
        read = {user.args[1] for user in node.users if user.users}
        values[node] = outputs = tuple(_value(part) if index in read else None for index, part in enumerate(example))
    else:
        outputs = () if example is None else (_value(example),)
        values[node] = outputs[0] if outputs else None
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    stack = [entry for entry in node.meta.get("nn_module_stack", {}).values() if entry[0].startswith("module.")]
    layer = ".".join(filter(None, [path, stack[-1][0].removeprefix("module.") if stack else ""]))
    types = (root_type, *(str(kind).rpartition(".")[2] for _, kind in stack))
    return FlatNode(WITHOUT_STRIDES.get(node.target, node.target), list(args), dict(kwargs), outputs, layer, types)


def _fold_constants(graph: FlatGraph) -> FlatGraph:
    """Work out once what the inputs do not affect, such as positions and causal masks, and drop what nothing reads."""
    needed, live = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if needed.intersection(node.results) or not node.results or is_random(node):
            needed.update(node.inputs)
            live.append(node)
    known, nodes = dict(graph.constants), []
    for node in reversed(live):
        if node.target.namespace == "aten" and not is_random(node) and all(value in known for value in node.inputs):
            node.evaluate(known)
        else:
            nodes.append(node)
    read = dict.fromkeys([*(value for node in nodes for value in node.inputs), *graph.outputs])
    return FlatGraph(
        graph.inputs, tuple(nodes), graph.outputs, {value: known[value] for value in read if value in known}
    )
