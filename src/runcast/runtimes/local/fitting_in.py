"""Whether an engine's buffers fit a machine, and the split between its GPU and its host that makes them fit."""

from bisect import bisect_left
from dataclasses import replace
from functools import lru_cache

from runcast.hardware.device import Device
from runcast.runtimes.local.buffers import DeviceBuffers, buffers_of
from runcast.runtimes.local.memory_use import MemoryUse
from runcast.runtimes.local.model import LocalModel
from runcast.runtimes.local.setup import LocalSetup

_DRIVER_BYTES = 400 * 2**20  # of a separate GPU: the driver's context, and the scratch of its libraries
_SYSTEM_BYTES, _SYSTEM_SHARE = 4 * 2**30, 0.15  # of the host: the less of these is left to its system


def memory_uses(
    model: LocalModel, setup: LocalSetup, gpu: Device, host: Device, *, with_compute: bool = True
) -> tuple[MemoryUse, ...]:
    """Those of the GPUs, and then the host's. In unified memory, the host has what the GPU leaves."""
    buffers = buffers_of(model, setup, with_compute=with_compute)
    gpu_bytes = gpu.gpu_memory_bytes - (0 if setup.is_unified else _DRIVER_BYTES)
    uses = [
        _use("GPU" if setup.gpus == 1 else f"GPU {each.gpu}", each, gpu_bytes)
        for each in buffers
        if each.gpu is not None
    ]
    host_bytes = host.memory_bytes - min(_SYSTEM_BYTES, _SYSTEM_SHARE * host.memory_bytes)
    if setup.is_unified:
        host_bytes -= sum(min(each.total_bytes, each.available_bytes) for each in uses)
    return (*uses, *(_use("host", each, max(host_bytes, 0)) for each in buffers if each.gpu is None))


def _use(memory: str, buffers: DeviceBuffers, available_bytes: float) -> MemoryUse:
    sizes = (buffers.model_bytes, buffers.cache_bytes, buffers.compute_bytes, available_bytes)
    return MemoryUse(memory, *map(round, sizes))


@lru_cache(maxsize=64)
def fitted_split(model: LocalModel, setup: LocalSetup, gpu: Device, host: Device) -> LocalSetup:
    """As llama.cpp's own --fit does it: experts go to the host first, and then whole layers."""
    layers = len(model.layers)
    most_experts = layers if model.experts_per_token else 0

    def split(moves: int) -> LocalSetup:
        return replace(
            setup, n_cpu_moe=min(moves, most_experts), n_gpu_layers=layers + 1 - max(moves - most_experts, 0)
        )

    def fits_gpus(moves: int, *, with_compute: bool = True) -> bool:
        return all(each.fits for each in memory_uses(model, split(moves), gpu, host, with_compute=with_compute)[:-1])

    last = most_experts + layers + 1
    fewest = bisect_left(range(last), True, key=lambda moves: fits_gpus(moves, with_compute=False))
    fitted = split(next(filter(fits_gpus, range(fewest, last)), last))
    if setup.is_unified and not memory_uses(model, fitted, gpu, host)[-1].fits:  # no split makes one memory larger
        return setup
    return fitted
