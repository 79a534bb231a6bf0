"""A dynamic graph as an ONNX model that keeps torch's rules for indices and for masked attention.

Its last output says whether an index was out of range, where torch would have raised.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from runcast.base.units import format_bytes
from runcast.placement.backends.onnx_operators import (
    ATTENTION,
    nested_steps,
    portable_attention,
    to_onnx,
    why_not_tried,
)
from runcast.placement.backends.openvino import why_narrowed
from runcast.placement.capture.exporting import CaptureError
from runcast.placement.capture.flat_graph import FlatNode, Value
from runcast.placement.ranges.dynamic_graph import DynamicGraph, export_over

aten = torch.ops.aten

MAX_WEIGHT_BYTES = 2 * 10**9  # a protobuf holds 2 GiB

_ALONG_AN_AXIS = (aten.index_select.default, aten.gather.default)
_CHECKED = (aten.embedding.default, aten.index.Tensor, *_ALONG_AN_AXIS)


def weight_bytes(graph: DynamicGraph) -> int:
    return sum(tensor.nbytes for tensor in (*graph.module.parameters(), *graph.module.buffers()))


def why_too_wide(graph: DynamicGraph) -> str | None:
    """Says why OpenVINO would narrow the graph's values, if it would. What follows from sizes alone is small."""
    from_values = set[fx.Node]()
    for node in graph.module.graph.nodes:
        made = node.meta.get("val")
        if node.op == "placeholder" or (not isinstance(made, torch.SymInt) and from_values & {*node.all_input_nodes}):
            from_values.add(node)
        if isinstance(made, Tensor) and isinstance(node.target, torch._ops.OpOverload):
            name = node.target._schema.name.partition("::")[2] if node in from_values else ""
            if reason := why_narrowed(name, made.dtype):
                return reason
    return None


def export_onnx(graph: DynamicGraph) -> Any:
    if weight_bytes(graph) > MAX_WEIGHT_BYTES:
        raise CaptureError(f"its weights are over the limit of {format_bytes(MAX_WEIGHT_BYTES)} for one ONNX graph")
    for node in graph.module.graph.nodes:
        if reason := _obstacle(node):
            raise CaptureError(reason)

    def forward(tensors: Sequence[Tensor]) -> list[Tensor]:
        interpreter = _TorchRules(graph.module)
        outputs = interpreter.run(*tensors, enable_io_processing=False)
        return [*outputs, interpreter.bad_indices]

    model = to_onnx(export_over(graph.module, forward, graph.inputs, graph.range), fold=True)
    for step in (inner for outer in model.graph.node for inner in nested_steps(outer)):
        step.ClearField("metadata_props")  # stack traces, with the user's paths
    for part in (model, model.graph, *model.graph.input, *model.graph.output, *model.graph.value_info):
        part.ClearField("metadata_props")
    return model


def _obstacle(node: fx.Node) -> str | None:
    if not isinstance(node.target, torch._ops.OpOverload) or node.target is aten._assert_tensor_metadata.default:
        return None
    made = node.meta.get("val")
    if isinstance(made, torch.SymInt | torch.SymFloat | torch.SymBool | int):
        return None

    def value(part: fx.Node) -> object:
        example = part.meta.get("val")
        return Value.like(example) if isinstance(example, Tensor) else example

    results = made if isinstance(made, list | tuple) else [made]
    args, kwargs = fx.map_arg((node.args, node.kwargs), value)  # type: ignore[arg-type]
    flat = FlatNode(node.target, args, kwargs, tuple(Value.like(part) for part in results if isinstance(part, Tensor)))
    reason = why_not_tried(flat, checks_indices=node.target in _CHECKED)
    return reason and f"{flat.name}: {reason}"


class _TorchRules(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.bad_indices = torch.zeros((), dtype=torch.bool)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is aten.embedding.default:
            args = (args[0], self._checked(args[1], args[0].shape[0]), *args[2:])
        elif target in _ALONG_AN_AXIS:
            args = (*args[:2], self._checked(args[2], args[0].shape[args[1]]), *args[3:])
        elif target is aten.index.Tensor:
            pairs = zip(args[1], args[0].shape, strict=False)
            args = (args[0], [None if i is None else self._checked(i, size, wraps=True) for i, size in pairs])
        return (portable_attention if target is ATTENTION else target)(*args, **kwargs)

    def _checked(self, index: Tensor, size: int, *, wraps: bool = False) -> Tensor:
        """A bad index is noted and replaced, since a runtime may read whatever memory it points to."""
        if index.dtype not in (torch.int32, torch.int64):
            raise CaptureError("it indexes with a mask")
        if wraps:
            index = torch.where(index < 0, index + size, index)
        is_bad = (index < 0) | (index >= size)
        self.bad_indices = self.bad_indices | is_bad.any()
        return torch.where(is_bad, 0, index)
