import random
from types import SimpleNamespace

import pytest

from runcast.measure.recordings import Measurement
from runcast.runtimes.kernels import Matmul, MemoryBoundKernel


def true_seconds(kernel):
    """An invented machine: 100 GFLOP/s, 10 GB/s and 5 us a call."""
    if isinstance(kernel, Matmul):
        return 5e-6 + 2 * kernel.macs / 100e9 + 4 * kernel.n * kernel.k / 10e9
    return 5e-6 + (kernel.read_bytes + kernel.written_bytes) / 10e9


def relu(elements):
    return MemoryBoundKernel("elementwise", 4 * elements, 4 * elements, elements, name="relu")


def row(*kernels, scale=1.0, extra_seconds=0.0, hardware_id="abcd1234", **fields):
    seconds = scale * sum(map(true_seconds, kernels)) + extra_seconds
    described = {"operator": "linear", "which": "forward", "dtype": "fp32", "parameters": {}, "device": "Toy CPU"}
    return Measurement(
        **described | fields,
        samples_seconds=(seconds * 0.99, seconds, seconds * 1.02),
        kernels=tuple((kernel, kernels.count(kernel)) for kernel in dict.fromkeys(kernels)),
        host={"hardware_id": hardware_id},
        memory_bytes=2**34,
    )


@pytest.fixture
def toy():
    generator = random.Random(0)

    def size():
        return round(2 ** generator.uniform(4, 11))

    def matmul():
        return Matmul(1, size(), size(), size(), "fp32")

    def sweep(count=60, noise=0.0, **fields):
        kernels = [kernel for _ in range(count) for kernel in (matmul(), relu(size() * size()))]
        return [row(kernel, scale=generator.lognormvariate(0, noise), **fields) for kernel in kernels]

    return SimpleNamespace(true_seconds=true_seconds, relu=relu, row=row, matmul=matmul, sweep=sweep)
