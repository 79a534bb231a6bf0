"""Quantised layers keep a stand-in of their weight's own shape, and are marked with the format that prices them."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from runcast.runtimes.kernels import DTYPE_BYTES
from runcast.sources.emulation.cuda.device_queries import EmulatedGpu
from runcast.sources.emulation.cuda.places import GPU
from runcast.sources.emulation.steps.models import FORMAT_MARK
from runcast.sources.workloads.checkpoints import checkpoint_of, scheme_of, stored_formats


class Params4bit(nn.Parameter):
    """peft knows by this name which parameters it must not widen to fp32."""


def quantize(gpu: EmulatedGpu, model: nn.Module, config: Any) -> bool:
    """Returns whether `config` asks for any quantisation."""
    if not config:
        return False
    scheme = scheme_of({"quantization_config": config if isinstance(config, dict) else config.to_dict()})
    method = getattr(scheme.get("quant_method"), "value", scheme.get("quant_method"))
    if not (formats := stored_formats(scheme | {"quant_method": method}, model)):
        gpu.refuse(f"the quantisation {method}")
    gpu.recorder.checkpoint = checkpoint_of({}, scheme, formats)
    computes_in = (
        getattr(torch, str(scheme.get("bnb_4bit_compute_dtype")), None) if scheme.get("load_in_4bit") else None
    )
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight in formats:
                vars(module).setdefault(FORMAT_MARK, {})[name] = formats[weight].name
                setattr(module, name, Params4bit(weight.data.to(computes_in or weight.dtype), requires_grad=False))
                if weight.ndim == 2:
                    _cast_around(module)
    bits = {
        "is_loaded_in_4bit": bool(scheme.get("load_in_4bit")),
        "is_loaded_in_8bit": bool(scheme.get("load_in_8bit")),
    }
    quantizer = SimpleNamespace(
        is_trainable=True, is_qat_trainable=False, is_compileable=True, quantization_config=config
    )
    vars(model).update(bits, is_quantized=True, hf_quantizer=quantizer)
    return True


def move_quantized(gpu: EmulatedGpu, model: nn.Module) -> None:
    """Each weight counts for its stored size as soon as it is on the GPU, since it is quantised on the way there."""
    for module in model.modules():
        for name, kind in vars(module).get(FORMAT_MARK, {}).items():
            weight = module.get_parameter(name)
            with torch.no_grad():
                weight.data = weight.to(GPU)
            size_bytes = gpu.recorder.checkpoint.bytes_per_weight.get(kind) or DTYPE_BYTES[kind]
            gpu.recorder.storages.count_share(weight, size_bytes / weight.element_size())


def _cast_around(layer: nn.Module) -> None:
    """Like bitsandbytes' layers, it computes in a type of its own, and returns that of its input."""
    forward = layer.forward

    def cast(x: torch.Tensor) -> torch.Tensor:
        dtype = layer.weight.dtype
        if (bias := getattr(layer, "bias", None)) is not None and bias.dtype != dtype:
            bias.data = bias.data.to(dtype)
        return forward(x.to(dtype)).to(x.dtype)  # type: ignore[arg-type]

    layer.forward = cast
