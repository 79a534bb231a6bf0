"""`deepspeed.get_accelerator()`, most of whose methods are those of `torch.cuda`."""

from typing import Any

import torch

from runcast.sources.emulation.cuda.places import GPU
from runcast.sources.emulation.patching import always, nothing


class Accelerator:
    communication_backend_name = always("nccl")
    is_fp16_supported = always(True)
    range_push = range_pop = nothing

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cuda, name)

    def device_name(self, device_index: int | None = None) -> str:
        return GPU if device_index is None else f"{GPU}:{device_index}"

    def current_device_name(self) -> str:
        return self.device_name(torch.cuda.current_device())

    def device(self, device_index: int | None = None) -> torch.device:
        return torch.device(self.device_name(device_index))

    def total_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info()[1]

    def available_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info()[0]

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cuda

    def pin_memory(self, tensor: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
        return tensor.pin_memory()
