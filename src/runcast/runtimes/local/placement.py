"""Which device holds each layer, by llama.cpp's rules for -ngl, --n-cpu-moe and a split by layer."""

from typing import NamedTuple

from runcast.runtimes.local.model import LocalModel
from runcast.runtimes.local.setup import LocalSetup


class Placement(NamedTuple):
    """Each entry is the number of a GPU, or None for the host. llama.cpp always keeps a model's `inputs` there."""

    layers: tuple[int | None, ...]  # with their caches
    experts: tuple[int | None, ...]  # each layer's routed ones; where it has none, the layer's own device
    output: int | None


def placement(model: LocalModel, setup: LocalSetup) -> Placement:
    count = len(model.layers)
    if model.engine == "mlx":
        return Placement((0,) * count, (0,) * count, 0)
    # The output counts as the last layer, and the GPUs take the last ones, in equal shares.
    offloaded = count + 1 if setup.n_gpu_layers < 0 else min(setup.n_gpu_layers, count + 1)
    if setup.backend == "cpu" or not setup.gpus:
        offloaded = 0
    on_host: list[int | None] = [None] * (count + 1 - offloaded)
    *layers, output = on_host + [index * setup.gpus // offloaded for index in range(offloaded)]
    experts = (
        None if index < setup.n_cpu_moe and layer.has_experts else device
        for index, (layer, device) in enumerate(zip(model.layers, layers, strict=True))
    )
    return Placement(tuple(layers), tuple(experts), output)
