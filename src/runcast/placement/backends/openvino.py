"""OpenVINO's CPU plug-in."""

import os
import sys
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from runcast.base import extras
from runcast.placement.backends.onnxruntime import vector_instructions
from runcast.placement.backends.protocol import Program
from runcast.placement.capture.flat_graph import FlatGraph, FlatNode

_SETTINGS = {
    "PERFORMANCE_HINT": "LATENCY",
    # Left alone, it computes in bf16 or fp16 wherever the processor can.
    "INFERENCE_PRECISION_HINT": "f32",
    "EXECUTION_MODE_HINT": "ACCURACY",
    "ENABLE_HYPER_THREADING": True,
    "ENABLE_CPU_PINNING": False,
}
_GROWING = {"mul", "pow", "square", "prod", "cumprod", "matmul", "mm", "bmm", "__lshift__", "bitwise_left_shift"}
_BF16_SETTINGS = {"INFERENCE_PRECISION_HINT": "bf16", "EXECUTION_MODE_HINT": "PERFORMANCE"}


def _import() -> ModuleType:
    """Importing OpenVINO sends an event and writes to the user's home, unless it is stopped beforehand."""
    extras.require("openvino", "OpenVINO")
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    # Older releases ignore the variable, but all use a stub when they cannot import their telemetry package.
    hidden = sys.modules.setdefault("openvino_telemetry", None) is None  # type: ignore[arg-type]
    try:
        import openvino
    finally:
        if hidden:
            del sys.modules["openvino_telemetry"]
    return openvino


@cache
def _core() -> Any:
    return _import().Core()


class OpenVino:
    name = "openvino"

    def describe(self) -> str:
        return f"OpenVINO {_import().__version__.partition('-')[0]}, CPU with {vector_instructions()}"

    def lacks(self, nodes: Sequence[FlatNode]) -> Mapping[FlatNode, str]:
        from runcast.placement.backends.onnx_operators import untranslatable

        narrowed = {node: why for node in nodes for v in node.results if (why := why_narrowed(node.name, v.dtype))}
        return {**untranslatable(nodes), **narrowed}

    def compile(self, segment: FlatGraph, threads: int) -> Program:
        from runcast.placement.backends.onnx_model import build_model

        return load_onnx(*build_model(segment), threads)


def why_narrowed(operator: str, dtype: torch.dtype) -> str | None:
    """OpenVINO computes in 32 bits, whatever the type of an operator's result."""
    if dtype == torch.float64:
        return "it would compute fp64 in fp32"
    return "it would compute a product of int64 in 32 bits" if dtype == torch.int64 and operator in _GROWING else None


def has_bf16() -> bool:
    """Says whether the CPU has bf16 units. Without them, OpenVINO takes a hint for bf16 and computes in fp32."""
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def load_onnx(proto: Any, weights: dict[str, NDArray[Any]], threads: int, *, bf16: bool = False) -> Program:
    """Compiles a model with OpenVINO. `weights` are the values of those of the model's inputs that never change."""
    from runcast.placement.backends.onnx_model import to_arrays

    openvino = _import()
    model = _core().read_model(proto.SerializeToString())
    ports = dict(zip([port.name for port in proto.graph.input], model.get_parameters(), strict=True))
    for name, array in weights.items():
        port = ports.pop(name)
        port.output(0).replace(openvino.op.Constant(array, shared_memory=True).output(0))
        model.remove_parameter(port)
    model.validate_nodes_and_infer_types()
    settings = _SETTINGS | {"INFERENCE_NUM_THREADS": threads} | (_BF16_SETTINGS if bf16 else {})
    compiled = _core().compile_model(model, "CPU", settings)
    own = threading.local()  # a request holds the buffers of one call

    def run(*arrays: NDArray[Any], keep_alive: object = weights) -> Sequence[NDArray[Any]]:
        if not hasattr(own, "request"):
            own.request = compiled.create_infer_request()
        return own.request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple()

    def upload(tensors: Sequence[torch.Tensor]) -> Sequence[NDArray[Any]]:
        arrays = to_arrays(tensors)
        if any(array.dtype == np.int64 and (array != array.astype(np.int32)).any() for array in arrays):
            raise OverflowError("an input needs 64 bits, and OpenVINO computes integers in 32")
        return arrays

    return Program(run, upload, lambda arrays: [torch.from_numpy(array.copy()) for array in arrays], is_reentrant=True)
