"""ONNX Runtime's CPU provider."""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from numpy.typing import NDArray

from runcast.base import extras
from runcast.hardware.host import describe_host
from runcast.placement.backends.protocol import Program
from runcast.placement.capture.flat_graph import FlatGraph, FlatNode

_FATAL_ONLY = 4
# The fused kernel is slower than the sum and the norm that it replaces, by up to a sixth of an int8 transformer.
_SLOW_FUSIONS = ["SkipLayerNormFusion"]


def _import() -> ModuleType:
    extras.require("onnx", "ONNX Runtime")
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case the user's code imported it first
    return onnxruntime


def vector_instructions() -> str:
    """Names the processor's vector instructions, by which ONNX Runtime and OpenVINO choose their kernels."""
    return ", ".join(describe_host().cpu.vector_instructions) or "no vector instructions that runcast knows"


class OnnxRuntime:
    name = "onnxruntime"

    def describe(self) -> str:
        return f"ONNX Runtime {_import().__version__}, CPU with {vector_instructions()}"

    def lacks(self, nodes: Sequence[FlatNode]) -> Mapping[FlatNode, str]:
        from runcast.placement.backends.onnx_operators import untranslatable

        return untranslatable(nodes)

    def compile(self, segment: FlatGraph, threads: int) -> Program:
        from runcast.placement.backends.onnx_model import build_model

        return load_onnx(*build_model(segment), threads)


def load_onnx(model: Any, weights: dict[str, NDArray[Any]], threads: int) -> Program:
    """Loads a model into ONNX Runtime. `weights` are the values of those of the model's inputs that never change."""
    from runcast.placement.backends.onnx_model import to_arrays

    session = _Session(model, weights, threads)
    return Program(session.run, to_arrays, lambda arrays: [*map(torch.from_numpy, arrays)], is_reentrant=True)


class _Session:
    def __init__(self, model: Any, weights: dict[str, NDArray[Any]], threads: int) -> None:
        runtime = _import()
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
        options.log_severity_level = _FATAL_ONLY
        # Threads that spin on after a run take the cores from whichever backend has the next segment.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._weights = [runtime.OrtValue.ortvalue_from_numpy(array) for array in weights.values()]
        options.add_external_initializers(list(weights), self._weights)
        _declare_external(model.graph, weights)
        self._names = [port.name for port in model.graph.input]
        self._session = runtime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], disabled_optimizers=_SLOW_FUSIONS
        )

    def run(self, *arrays: NDArray[Any]) -> Sequence[NDArray[Any]]:
        return self._session.run(None, dict(zip(self._names, arrays, strict=True)))


def _declare_external(graph: Any, weights: Mapping[str, NDArray[Any]]) -> None:
    """Turns the weights from inputs into constants whose data the session is handed in memory."""
    for port in [port for port in graph.input if port.name in weights]:
        tensor = graph.initializer.add(name=port.name, data_type=port.type.tensor_type.elem_type)
        tensor.dims[:] = weights[port.name].shape
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value="memory")
        graph.input.remove(port)
