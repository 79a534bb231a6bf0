"""int8 forms of an ONNX model, made by ONNX Runtime's quantiser."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx
from torch import Tensor

from runcast.base import extras
from runcast.placement.backends.onnx_model import to_arrays
from runcast.placement.capture.exporting import CaptureError, hushed

_PRODUCTS = ["MatMul", "Gemm"]
# With these too, a convolutional network stays in int8 from layer to layer.
_BETWEEN_CONVOLUTIONS = ["Add", "Relu", "Clip", "MaxPool", "AveragePool", "GlobalAveragePool", "Concat"]
# Weights of 7 bits: with 8, sums overflow on x86 processors without VNNI.
_WEIGHTS: dict[str, Any] = {"per_channel": True, "reduce_range": True}


def quantize_dynamic(model: Any) -> Any:
    """Matrix products, with the scale of their input worked out at each call."""
    return _quantized(model, lambda tools, *paths: tools.quantize_dynamic(*paths, _PRODUCTS, **_WEIGHTS))


def quantize_static(model: Any, examples: Sequence[Sequence[Tensor]]) -> Any:
    """The QDQ form, with scales from the examples."""
    names = [port.name for port in model.graph.input]
    feeds = (dict(zip(names, to_arrays(example), strict=True)) for example in examples)
    steps = {step.op_type for step in model.graph.node}
    # In attention, a sum holds the mask, whose size would swamp every other value.
    stays_in_int8 = "Conv" in steps and "Softmax" not in steps
    kinds = [*_PRODUCTS, "Conv", *(_BETWEEN_CONVOLUTIONS if stays_in_int8 else ())]

    def quantize(tools: Any, given: Path, result: Path) -> None:
        graph = onnx.load(given).graph
        weights = {tensor.name for tensor in graph.initializer}
        # Rounding costs more time than it saves where no weight is read, or where fp32 work comes next.
        unweighted = [step.name for step in graph.node if step.op_type == "MatMul" and weights.isdisjoint(step.input)]
        tools.quantize_static(
            given,
            result,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=kinds,
            nodes_to_exclude=unweighted,
            activation_type=tools.QuantType.QUInt8,
            extra_options={"OpTypesToExcludeOutputQuantization": [] if stays_in_int8 else _PRODUCTS},
            **_WEIGHTS,
        )

    return _quantized(model, quantize)


def _quantized(model: Any, quantize: Callable[..., None]) -> Any:
    extras.require("onnx", "int8")
    with _quiet(), tempfile.TemporaryDirectory() as folder:
        from onnxruntime import quantization

        given, folded, result = (Path(folder, f"{name}.onnx") for name in ("given", "folded", "result"))
        onnx.save(model, given)
        quantization.quant_pre_process(given, folded, skip_symbolic_shape=True)
        quantize(quantization, folded, result)
        quantized = onnx.load(result)
    if not any(step.op_type.endswith("QuantizeLinear") for step in quantized.graph.node):
        raise CaptureError("it finds no layer to quantise")
    return quantized


@contextmanager
def _quiet() -> Iterator[None]:
    """The quantiser logs through the root logger, which configures itself for good if it has no handler."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        with hushed():
            yield
    finally:
        logging.root.removeHandler(handler)
