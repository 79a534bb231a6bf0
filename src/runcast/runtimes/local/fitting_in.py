"""Whether an engine's buffers fit a machine, and the split between its GPU and its host that makes them fit."""

from bisect import bisect_left
from dataclasses import replace

from runcast.hardware.device import Device
from runcast.runtimes.local.buffers import DeviceBuffers, buffers_of
from runcast.runtimes.local.memory_use import MemoryUse
from runcast.runtimes.local.model import LocalModel
from runcast.runtimes.local.setup import LocalSetup

_DRIVER_BYTES = 400 * 2**20  # of a separate GPU: the driver's context, and the scratch of its libraries
_SYSTEM_BYTES, _SYSTEM_SHARE = 2 * 2**30, 0.15  # of the host: the less of these is left to its system


def memory_uses(model: LocalModel, setup: LocalSetup, gpu: Device, host: Device) -> tuple[MemoryUse, ...]:
    """Those of the GPUs, and then the host's. In unified memory, the host has what the GPU leaves."""
    buffers = buffers_of(model, setup)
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


def fitted_split(model: LocalModel, setup: LocalSetup, gpu: Device, host: Device) -> LocalSetup:
    """As llama.cpp's own --fit does it: experts go to the host first, and then whole layers."""

    def fits_gpus(candidate: LocalSetup) -> bool:
        return all(each.fits for each in memory_uses(model, candidate, gpu, host)[:-1])

    if fits_gpus(setup):
        return setup
    layers = len(model.layers)
    split = setup
    if model.experts_per_token:
        fewest = bisect_left(range(layers), True, key=lambda count: fits_gpus(replace(setup, n_cpu_moe=count)))
        split = replace(setup, n_cpu_moe=fewest)
    if not fits_gpus(split):
        too_many = bisect_left(
            range(layers + 1), True, key=lambda count: not fits_gpus(replace(split, n_gpu_layers=count))
        )
        split = replace(split, n_gpu_layers=max(too_many - 1, 0))
    if setup.is_unified and not memory_uses(model, split, gpu, host)[-1].fits:  # no split makes one memory larger
        return setup
    return split
