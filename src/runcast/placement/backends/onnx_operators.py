"""Each distinct operator call as a small ONNX model without weights, translated once and kept on disk.

torch's exporter costs a second a call, whatever it is given. So it sees each distinct call once, all in one batch,
and segments are put together from the pieces.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import onnx
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from runcast.base.errors import RuncastError, describe
from runcast.base.files.home import home
from runcast.base.files.writing import atomic_path
from runcast.placement.capture.exporting import hushed
from runcast.placement.capture.flat_graph import FlatNode, substitute
from runcast.placement.capture.operator_facts import why_torch_only, why_unchecked

OPSET = 20
ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
# Part of the key on disk: raise it when the translation of any call changes.
_REVISION = 2

_NUMPY_TYPES = (torch.float16, torch.float32, torch.float64, torch.bool, torch.uint8, torch.int8)
_NUMPY_TYPES += (torch.int16, torch.int32, torch.int64)  # type: ignore[assignment]

# By node signature: the piece, or why there is none.
_pieces: dict[str, Any] = {}


def untranslatable(nodes: Sequence[FlatNode]) -> Mapping[FlatNode, str]:
    reasons = {node: reason for node in nodes if (reason := why_not_tried(node))}
    rest = [node for node in nodes if node not in reasons]
    pieces = translate(rest)
    return reasons | {node: piece for node, piece in zip(rest, pieces, strict=True) if isinstance(piece, str)}


def why_not_tried(node: FlatNode, *, checks_indices: bool = False) -> str | None:
    if reason := why_torch_only(node):
        return reason
    if not checks_indices and (reason := why_unchecked(node)):
        return reason
    if node.name in ("sort", "argsort", "topk"):
        return "other runtimes break ties in another order"
    for value in (*node.inputs, *node.results):
        if value.dtype not in _NUMPY_TYPES:
            return f"it uses {value.dtype}"
    return None


def translate(nodes: Sequence[FlatNode]) -> list[Any]:
    """Translates each node to an `onnx.ModelProto` from its inputs to its results, or says why it cannot."""
    missing = []
    for signature, node in {node.signature: node for node in nodes}.items():
        if signature not in _pieces:
            if (piece := _read_cached(node)) is not None:
                _pieces[signature] = piece
            else:
                missing.append(node)
    if missing:
        _translate_all(sorted(missing, key=lambda node: node.name))
    return [_pieces[node.signature] for node in nodes]


def _translate_all(nodes: Sequence[FlatNode]) -> None:
    try:
        pieces = _export(nodes)
    except Exception as error:
        names = list(dict.fromkeys(node.name for node in nodes))
        if len(names) == 1:
            cause: BaseException = error
            while cause.__cause__ is not None:
                cause = cause.__cause__
            _pieces.update({node.signature: f"it has no ONNX form ({describe(cause)[:120]})" for node in nodes})
            return
        # The message usually names the culprit, which saves halving the batch again and again.
        named = {node.name for node in nodes if str(node.target) in f"{error} {error.__cause__}"}
        suspects = named if 0 < len(named) < len(names) else set(names[: len(names) // 2])
        _translate_all([node for node in nodes if node.name in suspects])
        _translate_all([node for node in nodes if node.name not in suspects])
        return
    for node, piece in zip(nodes, pieces, strict=True):
        _pieces[node.signature] = piece
        with suppress(RuncastError), atomic_path(_cache_path(node)) as scratch:  # a read-only home only costs time
            scratch.write_bytes(piece.SerializeToString())


class _Batch(torch.nn.Module):
    """Unconnected calls, each with inputs of its own."""

    def __init__(self, nodes: Sequence[FlatNode]) -> None:
        super().__init__()
        self.nodes = nodes

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        supply = iter(tensors)
        return tuple(result for node in self.nodes for result in _call(node, [*islice(supply, len(node.inputs))]))


def _call(node: FlatNode, inputs: Sequence[Tensor]) -> list[Tensor]:
    if node.target is not ATTENTION:
        return node.call(inputs)
    supply = iter(inputs)
    args, kwargs = substitute([node.args, node.kwargs], lambda _: next(supply))
    return [portable_attention(*args, **kwargs)]


def portable_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    """A query that may attend to nothing, such as left padding, gets zeros in torch, but a mean or NaN in ONNX.

    It is let attend to everything and then zeroed. That keeps the choosing to the mask, which is smaller than the
    scores and is shared between layers.
    """
    if attn_mask is None:
        return ATTENTION(query, key, value, None, *args, **kwargs)
    zero = torch.zeros((), dtype=query.dtype)
    bias = torch.where(attn_mask, zero, -math.inf) if attn_mask.dtype == torch.bool else attn_mask
    attends = (bias != -math.inf).any(-1, keepdim=True)
    return ATTENTION(query, key, value, torch.where(attends, bias, zero), *args, **kwargs) * attends.to(query.dtype)


def to_onnx(exported: torch.export.ExportedProgram, *, fold: bool) -> Any:
    from onnxscript import opset20, optimizer

    def lrn(input: Any, size: int, alpha: float, beta: float, k: float) -> Any:
        return opset20.LRN(input, size=size, alpha=float(alpha), beta=float(beta), bias=float(k))

    with hushed():
        program = torch.onnx.export(
            exported,
            opset_version=OPSET,
            custom_translation_table={torch.ops.runcast.local_response_norm.default: lrn},
            optimize=False,  # its rules take a small term, as in x + 1e-9, for zero
            verbose=False,
        )
        if fold:
            optimizer.fold_constants(program.model, onnx_shape_inference=True)  # type: ignore[union-attr]
            optimizer.remove_unused_nodes(program.model)  # type: ignore[union-attr]
    model = program.model_proto  # type: ignore[union-attr]
    if model.functions:
        from onnx.inliner import inline_local_functions

        model = inline_local_functions(model)
    return model


def _export(nodes: Sequence[FlatNode]) -> list[Any]:
    examples = tuple(torch.empty(value.shape, dtype=value.dtype) for node in nodes for value in node.inputs)
    with hushed():
        model = to_onnx(torch.export.export(_Batch(nodes).eval(), examples, strict=False), fold=False)
    if (len(model.graph.input), len(model.graph.output)) != (len(examples), sum(len(n.results) for n in nodes)):
        raise ValueError("the exporter changed the inputs or outputs")
    steps = [onnx.helper.make_node("Constant", [], [t.name], value=t) for t in model.graph.initializer]
    steps += model.graph.node
    inputs, outputs = iter(model.graph.input), iter(model.graph.output)
    return [
        _extract(model, steps, list(islice(inputs, len(node.inputs))), list(islice(outputs, len(node.results))))
        for node in nodes
    ]


def _extract(model: Any, steps: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
    needed, kept = {output.name for output in outputs}, []
    for step in reversed(steps):
        if not needed.isdisjoint(step.output):
            needed.update(name for inner in nested_steps(step) for name in inner.input if name)
            step.ClearField("metadata_props")  # stack traces, with the user's paths
            kept.append(step)
    graph = onnx.helper.make_graph(kept[::-1], "piece", inputs, outputs)
    return onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def subgraphs(step: Any) -> list[Any]:
    return [attribute.g for attribute in step.attribute if attribute.HasField("g")]


def nested_steps(step: Any) -> Iterator[Any]:
    """The ONNX node, and those in the bodies of its branches and loops."""
    yield step
    for graph in subgraphs(step):
        for inner in graph.node:
            yield from nested_steps(inner)


@cache
def _versions() -> str:
    return " ".join([str(OPSET), str(_REVISION), *map(version, ("runcast", "torch", "onnx", "onnxscript"))])


def _cache_path(node: FlatNode) -> Path:
    key = hashlib.sha256(f"{_versions()} {node.signature}".encode()).hexdigest()[:32]
    return home() / "cache" / "onnx" / f"{key}.onnx"


def _read_cached(node: FlatNode) -> Any:
    try:
        piece = onnx.ModelProto.FromString(_cache_path(node).read_bytes())
    except (OSError, DecodeError):
        return None
    return piece if len(piece.graph.output) == len(node.results) and piece.opset_import else None
