"""The ways to run a whole dynamic graph."""

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import psutil
import torch
from torch import Tensor, fx

from runcast.base.errors import RuncastError, describe
from runcast.placement.backends import onnxruntime, openvino
from runcast.placement.backends.protocol import EAGER
from runcast.placement.backends.pytorch import ChannelsLast, to_channels_last
from runcast.placement.capture.exporting import WITHOUT_STRIDES, CaptureError
from runcast.placement.ranges.dynamic_graph import DynamicGraph

ORT, OPENVINO = onnxruntime.OnnxRuntime.name, openvino.OpenVino.name
BACKENDS = (ChannelsLast.name, ORT, OPENVINO)
PRECISIONS = ("bf16", "int8")

_COPIES_WHILE_COMPILING = 4
# Fixed scales clip what lies beyond the examples. Samples of one distribution stay within this share of their span.
_CALIBRATION_SLACK = 0.25

Limits = tuple[tuple[float, float] | None, ...]  # for each input, the least and the greatest value that it may hold


class UnfitInputError(Exception):
    """Says why a call is for the model's own code, though its shapes are in the range."""


@dataclass(frozen=True, slots=True, eq=False)
class Contender:
    """One way to run the whole graph. `onnx` is the graph that it runs, if it can be saved."""

    name: str
    backend: str
    precision: str | None
    run: Callable[..., Sequence[Tensor]]
    onnx: Any = None
    limits: Limits = ()

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        for tensor, limits in zip(tensors, self.limits, strict=False):
            if limits and not all(limits[0] <= end.item() <= limits[1] for end in tensor.aminmax()):
                raise UnfitInputError(f"an input has values outside {limits[0]:.3g} to {limits[1]:.3g}, its int8 scale")
        try:
            outputs = self.run(*tensors)
        except OverflowError as error:
            raise UnfitInputError(str(error)) from error
        if self.onnx is not None and outputs[-1]:
            raise UnfitInputError("an index is out of range")
        return outputs if self.onnx is None else outputs[:-1]


def on_runtime(name: str, backend: str, precision: str | None, model: Any, threads: int, limits: Limits) -> Contender:
    load = onnxruntime.load_onnx if backend == ORT else partial(openvino.load_onnx, bf16=precision == "bf16")
    return Contender(name, backend, precision, load(model, {}, threads), model, limits)


def build_contenders(
    graph: DynamicGraph,
    backends: Collection[str],
    precision: str | None,
    examples: Sequence[Sequence[Tensor]],
    threads: int,
) -> dict[str, Contender | str]:
    """Each contender by name, or the reason why there is none."""
    builders: dict[str, Callable[[str], Contender]] = {}
    has_images = any("conv2d" in str(node.target) or "pool2d" in str(node.target) for node in graph.module.graph.nodes)
    if ChannelsLast.name in backends and has_images:
        builders[ChannelsLast.name] = partial(_channels_last, graph)
    if EAGER in backends and precision == "bf16":
        builders["autocast bf16"] = partial(_autocast, graph)
    forms = _OnnxForms(graph, examples, threads)
    for backend in (name for name in (ORT, OPENVINO) if name in backends):
        reduced = {"bf16": ["bf16"] if backend == OPENVINO else [], "int8": ["int8 dynamic", "int8 static"]}
        for form in ("", *reduced.get(precision or "", ())):
            builders[f"{backend} {form}".strip()] = partial(forms.contender, backend, form)
    needed = _COPIES_WHILE_COMPILING * sum(weight.nbytes for weight in graph.module.parameters())
    return {
        name: _attempt(partial(build, name))
        if needed < psutil.virtual_memory().available
        else "its copies of the weights need more memory than is free"
        for name, build in builders.items()
    }


def _attempt(build: Callable[[], Any]) -> Any:
    try:
        return build()
    except (CaptureError, RuncastError) as error:
        return str(error).rstrip(".")
    except Exception as error:
        return f"it raised {describe(error)}"


class _OnnxForms:
    """Each form is made once, for both runtimes."""

    def __init__(self, graph: DynamicGraph, examples: Sequence[Sequence[Tensor]], threads: int) -> None:
        self._graph, self._examples, self._threads = graph, examples, threads
        self._attempted = cache(lambda form: _attempt(partial(self._make, form)))

    def contender(self, backend: str, form: str, name: str) -> Contender:
        from runcast.placement.ranges.onnx_graph import why_too_wide

        if backend == OPENVINO and (reason := why_too_wide(self._graph)):
            raise CaptureError(reason)
        if form == "bf16" and not openvino.has_bf16():
            raise CaptureError("this processor has no bf16 units, so it would compute in fp32")
        rule = {"int8 static": _calibrated_limits, "int8 dynamic": _finite_limits}.get(form)
        limits = tuple(map(rule, zip(*self._examples, strict=True))) if rule else ()
        model = self._model("" if form == "bf16" else form)
        return on_runtime(name, backend, form.partition(" ")[0] or None, model, self._threads, limits)

    def _model(self, form: str) -> Any:
        if isinstance(model := self._attempted(form), str):
            raise CaptureError(model)
        return model

    def _make(self, form: str) -> Any:
        from runcast.placement.ranges import onnx_graph, quantizing

        if not form:
            return onnx_graph.export_onnx(self._graph)
        if form == "int8 dynamic":
            return quantizing.quantize_dynamic(self._model(""))
        return quantizing.quantize_static(self._model(""), self._examples)


def _finite_limits(tensors: Sequence[Tensor]) -> tuple[float, float] | None:
    """An infinity has no scale. An input that holds one in the examples is a mask, which is not quantised."""
    if not all(tensor.is_floating_point() and tensor.isfinite().all() for tensor in tensors):
        return None
    return torch.finfo(tensors[0].dtype).min, torch.finfo(tensors[0].dtype).max


def _calibrated_limits(tensors: Sequence[Tensor]) -> tuple[float, float] | None:
    if not tensors[0].is_floating_point():
        return None
    # A scale always takes in zero.
    low, high = min(0.0, *(t.min().item() for t in tensors)), max(0.0, *(t.max().item() for t in tensors))
    slack = _CALIBRATION_SLACK * (high - low)
    if not slack < torch.inf:
        raise CaptureError("an example holds an infinity, which has no int8 scale")
    return low - (slack if low < 0 else 0.0), high + (slack if high > 0 else 0.0)


def _own_module(graph: DynamicGraph) -> fx.GraphModule:
    """Copies the graph's module. Its layers may hand on other strides than eager's, so nothing may rely on them."""
    nodes = copy.deepcopy(graph.module.graph)
    nodes.set_codegen(fx.graph.CodeGen())
    for node in list(nodes.nodes):
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            nodes.erase_node(node)
        node.target = WITHOUT_STRIDES.get(node.target, node.target)
    return fx.GraphModule(graph.module, nodes)


def _channels_last(graph: DynamicGraph, name: str) -> Contender:
    module = _own_module(graph)
    for node in module.graph.find_nodes(op="get_attr"):
        path, _, leaf = node.target.rpartition(".")
        weight = getattr(module.get_submodule(path), leaf).detach()
        vars(module.get_submodule(path))[leaf] = to_channels_last([weight])[0]
    return Contender(name, ChannelsLast.name, None, lambda *tensors: module.forward(*to_channels_last(tensors)))


def _autocast(graph: DynamicGraph, name: str) -> Contender:
    module = _own_module(graph)
    types = [node.meta["val"].dtype for node in graph.module.graph.output_node().all_input_nodes]

    def run(*tensors: Tensor) -> list[Tensor]:
        with torch.autocast("cpu", torch.bfloat16):
            outputs = module.forward(*tensors)
        return [tensor.to(dtype) for tensor, dtype in zip(outputs, types, strict=True)]

    return Contender(name, EAGER, "bf16", run)
