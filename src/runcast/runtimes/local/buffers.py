"""What llama.cpp or MLX holds on each device: the model, the cache, and room to compute."""

from functools import lru_cache
from typing import NamedTuple

from runcast.runtimes.local.cache_sizes import key_and_value_bytes, widest_values
from runcast.runtimes.local.compute_allocator import Device, buffer_sizes
from runcast.runtimes.local.compute_graph import graph_parts
from runcast.runtimes.local.mlx_memory import mlx_cache_bytes, mlx_working_bytes
from runcast.runtimes.local.model import Layer, LocalModel, is_routed
from runcast.runtimes.local.placement import Placement, placement
from runcast.runtimes.local.setup import LocalSetup

_PIPELINE_COPIES = 4


class DeviceBuffers(NamedTuple):
    gpu: int | None  # None for the host
    model_bytes: int
    cache_bytes: int  # keys, values and recurrent states
    compute_bytes: int  # on the host, with the output buffer

    @property
    def total_bytes(self) -> int:
        return self.model_bytes + self.cache_bytes + self.compute_bytes


class _WeightBytes(NamedTuple):
    layers: tuple[int, ...]  # without their routed experts
    experts: tuple[int, ...]
    inputs: int
    outputs: int
    tied: int  # counted in both `inputs` and `outputs`


@lru_cache(maxsize=1024)
def buffers_of(model: LocalModel, setup: LocalSetup, *, with_compute: bool = True) -> tuple[DeviceBuffers, ...]:
    """The host's, and then each GPU's. What a driver takes for itself is not among them.

    llama.cpp's compute buffers take far longer to work out than the rest, so a search may leave them at 0.
    """
    if model.engine == "mlx":
        sizes = _weight_bytes(model)
        model_bytes = sum(sizes.layers) + sum(sizes.experts) + sizes.inputs + sizes.outputs - sizes.tied
        on_gpu = DeviceBuffers(0, model_bytes, mlx_cache_bytes(model, setup), mlx_working_bytes(model, setup))
        return DeviceBuffers(None, 0, 0, 0), on_gpu

    devices: list[Device] = [None, *range(0 if setup.backend == "cpu" else setup.gpus)]
    placed = placement(model, setup)
    weights, caches = _model_bytes(model, setup, placed, devices), dict.fromkeys(devices, 0)
    for layer, device in zip(model.layers, placed.layers, strict=True):
        caches[device] += _cache_bytes(layer, model, setup)
    if not with_compute:
        return tuple(DeviceBuffers(device, weights[device], caches[device], 0) for device in devices)
    # Several GPUs that hold everything work on several micro-batches at once.
    is_pipeline = setup.gpus > 1 and None not in placed.layers and not setup.n_cpu_moe
    copies = _PIPELINE_COPIES if is_pipeline else 1
    compute = buffer_sizes(graph_parts(model, setup, placed, copies), devices, copies)
    compute[None] += 4 * model.vocabulary * setup.sequences
    return tuple(DeviceBuffers(device, weights[device], caches[device], compute[device]) for device in devices)


@lru_cache(maxsize=64)
def _weight_bytes(model: LocalModel) -> _WeightBytes:
    return _WeightBytes(
        layers=tuple(sum(each.size_bytes for each in layer.tensors if not is_routed(each)) for layer in model.layers),
        experts=tuple(sum(each.size_bytes for each in layer.tensors if is_routed(each)) for layer in model.layers),
        inputs=sum(each.size_bytes for each in model.inputs),
        outputs=sum(each.size_bytes for each in model.outputs),
        tied=sum(each.size_bytes for each in model.outputs if model.ties_head and each.name == "output.weight"),
    )


def _model_bytes(model: LocalModel, setup: LocalSetup, placed: Placement, devices: list[Device]) -> dict[Device, int]:
    sizes, held = _weight_bytes(model), dict.fromkeys(devices, 0)
    for device, size_bytes in zip(placed.layers + placed.experts, sizes.layers + sizes.experts, strict=True):
        held[device] += size_bytes
    held[None] += sizes.inputs
    held[placed.output] += sizes.outputs
    if placed.output is None or setup.is_unified:  # only a GPU with memory of its own needs a second copy
        held[None] -= sizes.tied
    return held


def _cache_bytes(layer: Layer, model: LocalModel, setup: LocalSetup) -> int:
    state_bytes, attention = 4 * setup.sequences * layer.state_elements, layer.attention
    if attention is None or not attention.has_own_cache:
        return state_bytes
    key_bytes, value_bytes = key_and_value_bytes(attention, setup)
    if not setup.flash_attention:  # transposed values are as wide in every layer
        value_bytes = value_bytes * widest_values(model) // (attention.kv_heads * attention.value_dim)
    return state_bytes + key_bytes + value_bytes
