"""ZeRO's partitions. Every tensor stays whole, and counts for its rank's share of the memory that the script sees."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_buffer_registration_hook as on_buffer
from torch.nn.modules.module import register_module_parameter_registration_hook as on_parameter

from runcast.sources.emulation.cuda.device_queries import EmulatedGpu
from runcast.sources.emulation.cuda.places import GPU, NOWHERE, place_of
from runcast.sources.emulation.libraries.deepspeed.config import DeepSpeedConfig
from runcast.sources.emulation.patching import assign
from runcast.sources.emulation.steps.models import FORMAT_MARK


class ZeroParamStatus(Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def cast_weights(modules: Iterable[nn.Module], dtype: torch.dtype | None) -> None:
    """Buffers keep their types, and so do quantised weights, which are integers on a GPU."""
    for module in modules if dtype else ():
        for name, weight in module.named_parameters(recurse=False):
            if weight.is_floating_point() and weight.dtype != dtype and name not in vars(module).get(FORMAT_MARK, ()):
                weight.data = weight.data.to(dtype)


def partition_weights(gpu: EmulatedGpu, modules: Iterable[nn.Module], config: DeepSpeedConfig) -> None:
    """Puts the modules' own tensors on the GPU, as ZeRO 3 does: never all of them whole at once."""
    share = 0.0 if config.parameter_place == "cpu" else 1 / gpu.world_size
    for module in modules:
        if any(place_of(each) == NOWHERE for each in module.parameters(recurse=False)):
            continue
        module._apply(lambda tensor: tensor.to(GPU), recurse=False)
        for weight in module.parameters(recurse=False):
            assign(weight, ds_id=id(weight), ds_numel=weight.numel(), ds_shape=weight.shape)
            assign(weight, ds_status=ZeroParamStatus.AVAILABLE)
            gpu.recorder.storages.count_share(weight, share)


def is_partitioned(weight: torch.Tensor) -> bool:
    return hasattr(weight, "ds_id")


@contextmanager
def built_modules() -> Iterator[list[nn.Module]]:
    """Those that are given a parameter or a buffer in the block. The list is filled when it ends."""
    found: dict[int, nn.Module] = {}
    modules: list[nn.Module] = []

    def note(module: nn.Module, name: str, tensor: Any) -> None:
        found[id(module)] = module

    with on_parameter(note), on_buffer(note):
        yield modules
    modules += found.values()


def follow_gradients(gpu: EmulatedGpu, weights: Iterable[torch.Tensor], share: float) -> None:
    """Each micro-batch makes its gradients anew. Lowering adds them up, as it does for `predict`."""
    recorder = gpu.recorder

    def drop_earlier(weight: torch.Tensor) -> None:
        weight.grad = None

    def claim(weight: torch.Tensor) -> None:
        if weight.grad is not None:
            recorder.storages.claim(weight.grad, "gradient", recorder.modules.names.get(id(weight), ""))
            recorder.storages.count_share(weight.grad, share)

    for weight in weights:
        weight.register_hook(lambda gradient, weight=weight: drop_earlier(weight))
        weight.register_post_accumulate_grad_hook(claim)
