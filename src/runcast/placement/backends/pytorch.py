"""torch's own kernels: as they are, with channels last, and on a CUDA device."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from runcast.base.errors import RuncastError
from runcast.placement.backends.protocol import EAGER, Program
from runcast.placement.capture.flat_graph import FlatGraph, FlatNode
from runcast.placement.capture.operator_facts import why_torch_only


class Eager:
    name = EAGER

    def describe(self) -> str:
        return f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()} kernels"

    def lacks(self, nodes: Sequence[FlatNode]) -> Mapping[FlatNode, str]:
        return {}

    def compile(self, segment: FlatGraph, threads: int) -> Program:
        return Program(segment.to_fx().forward, is_reentrant=True)


class ChannelsLast(Eager):
    name = "channels-last"

    def lacks(self, nodes: Sequence[FlatNode]) -> Mapping[FlatNode, str]:
        spatial = (node for node in nodes if "conv" in node.name or "pool" in node.name)
        if any(len(node.inputs[0].shape) == 4 for node in spatial):
            return {}
        return dict.fromkeys(nodes, "the model has no 2-D convolution or pooling")

    def compile(self, segment: FlatGraph, threads: int) -> Program:
        constants = dict(zip(segment.constants, to_channels_last(list(segment.constants.values())), strict=True))
        run = replace(segment, constants=constants).to_fx().forward
        return Program(
            run, to_channels_last, lambda tensors: [tensor.contiguous() for tensor in tensors], is_reentrant=True
        )


def to_channels_last(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [t.contiguous(memory_format=torch.channels_last) if t.dim() == 4 else t for t in tensors]


class Cuda:
    """Takes segments of a model on the CPU to the GPU. A model that is already there runs on `Eager`."""

    name = "cuda"

    def describe(self) -> str:
        if not torch.cuda.is_available():
            raise RuncastError("torch finds no CUDA device.")
        return f"torch {torch.__version__} on {torch.cuda.get_device_name()}"

    def lacks(self, nodes: Sequence[FlatNode]) -> Mapping[FlatNode, str]:
        reasons = {node: why_torch_only(node) for node in nodes}
        return {node: reason for node, reason in reasons.items() if reason}

    def compile(self, segment: FlatGraph, threads: int) -> Program:
        device = torch.device("cuda", torch.cuda.current_device())
        module = segment.to_fx().to(device)

        def move(part: Any) -> Any:
            return device if isinstance(part, torch.device) else part

        for node in module.graph.nodes:
            node.args = tuple(map(move, node.args))
            node.kwargs = {name: move(part) for name, part in node.kwargs.items()}
        module.recompile()

        def run(*tensors: Tensor) -> Sequence[Tensor]:
            with _without_tf32():
                outputs = module.forward(*tensors)
            torch.cuda.synchronize(device)
            return outputs

        return Program(
            run,
            upload=lambda tensors: [tensor.to(device) for tensor in tensors],
            download=lambda tensors: [tensor.cpu() for tensor in tensors],
        )


@contextmanager
def _without_tf32() -> Iterator[None]:
    """cuDNN rounds fp32 to tf32 unless told not to."""
    settings: tuple[Any, ...] = (torch.backends.cudnn.conv, torch.backends.cudnn.rnn)  # type: ignore[attr-defined]
    before = [setting.fp32_precision for setting in settings]
    for setting in settings:
        setting.fp32_precision = "ieee"
    try:
        yield
    finally:
        for setting, precision in zip(settings, before, strict=True):
            setting.fp32_precision = precision
