"""What a serving engine adds to the cost model: what no kernel table shows of its kernels, and its host's time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runcast.runtimes.engine import Engine
from runcast.runtimes.kernels import Attention, Experts, Indexer, Kernel, Matmul, MemoryBoundKernel, Scan, Transfer
from runcast.runtimes.schedule import Indices
from runcast.runtimes.serving_facts import ServingFacts
from runcast.step.costs.cost_model import Array, Costs
from runcast.step.costs.datasheet.gpu import Amount

KERNEL_FACTORS = (
    *("small.start", "small.rows", "linear.memory", "linear.compute", "experts.memory", "experts.compute"),
    *("link.start", "link.rows", "attention.decode", "attention.prefill", "other"),
)
# The host's time for one kernel of a step that no graph replays. Fused experts and scans are several launches each.
LAUNCH_COSTS = tuple(
    f"launch.{name}_us" for name in ("plain", "quantized", "experts", "attention", "scan", "collective")
)
# The power of a soft maximum: the host runs ahead in some parts of a step, and the device waits for it in others.
_OVERLAP = 4
_MICRO = 1e-6


def factor_of_each(kernels: Sequence[Kernel], costs: Costs) -> Indices:
    """Which of `KERNEL_FACTORS` applies to each kernel."""

    def name(kernel: Kernel, seconds: float, bound: int) -> str:
        if isinstance(kernel, MemoryBoundKernel):
            return "small.start" if kernel.read_bytes < 4e6 else "small.rows"
        if isinstance(kernel, Matmul):
            return "linear.memory" if bound else "linear.compute"
        if isinstance(kernel, Experts):
            return "experts.memory" if bound else "experts.compute"
        if isinstance(kernel, Transfer):
            return "link.start" if seconds < 40e-6 else "link.rows"
        if isinstance(kernel, Attention):
            return "attention.decode" if all(each[1] == 1 for each in kernel.requests) else "attention.prefill"
        return "other"

    return np.array([KERNEL_FACTORS.index(each) for each in map(name, kernels, costs.seconds, costs.bound)])


def factor_values(fitted: Mapping[str, float]) -> Array:
    return np.array([fitted[name] for name in KERNEL_FACTORS])


def count_launches(launches: Iterable[tuple[Kernel, int]]) -> Array:
    """How many there are of each of `LAUNCH_COSTS`."""
    counts = np.zeros(len(LAUNCH_COSTS))
    for kernel, count in launches:
        counts[LAUNCH_COSTS.index(_launch_cost_of(kernel))] += count
    return counts


def _launch_cost_of(kernel: Kernel) -> str:
    if isinstance(kernel, Experts):
        return "launch.experts_us"
    if isinstance(kernel, Scan | Indexer):
        return "launch.scan_us"
    if isinstance(kernel, Attention):
        return "launch.attention_us"
    if isinstance(kernel, Transfer):
        return "launch.collective_us"
    if isinstance(kernel, Matmul) and (kernel.weight_dtype or kernel.dtype in ("fp8", "fp4")):
        return "launch.quantized_us"
    return "launch.plain_us"


def launch_seconds(counts: Array, fitted: Mapping[str, float]) -> Array:
    """To launch kernels one by one. The last axis of `counts` goes by `LAUNCH_COSTS`."""
    return np.asarray(counts @ [fitted[name] for name in LAUNCH_COSTS] * fitted["launch.cost"] * _MICRO)


@dataclass(frozen=True, slots=True)
class HostTimes:
    """What the host does in every step besides launching kernels."""

    async_scheduling: bool
    step_seconds: float  # to schedule a step and to send its tokens
    request_seconds: float  # the same for each request in it
    idle_seconds: float  # that the device waits between steps, even where the host works ahead
    idle_request_seconds: float

    @classmethod
    def of(cls, fitted: Mapping[str, float], *, async_scheduling: bool) -> "HostTimes":
        names = ("step_us", "sequence_us", "idle_us", "idle_sequence_us")
        return cls(async_scheduling, *(fitted[name] * _MICRO for name in names))

    def whole_step(self, device: Amount, launching: Amount, requests: Amount, stages: Amount) -> Any:
        """From the seconds of its kernels and of launching them. Each stage of a pipeline has a host of its own."""
        scheduling = stages * (self.step_seconds + self.request_seconds * requests)
        if not self.async_scheduling:
            return _overlapped(device, launching) + scheduling
        idle = stages * (self.idle_seconds + self.idle_request_seconds * requests)
        return _overlapped(device + idle, launching + scheduling)


def _overlapped(device: Amount, host: Amount) -> Any:
    return (device**_OVERLAP + host**_OVERLAP) ** (1 / _OVERLAP)


@dataclass(frozen=True, slots=True)
class EngineHost:
    facts: ServingFacts
    times: HostTimes
    launches: Array  # of one step, by `LAUNCH_COSTS`
    launch_seconds: float
    stages: int

    @classmethod
    def of(cls, engine: Engine, launches: Array, stages: int) -> "EngineHost":
        times = HostTimes.of(engine.fitted, async_scheduling=engine.facts.async_scheduling)
        return cls(engine.facts, times, launches, float(launch_seconds(launches, engine.fitted)), stages)

    def whole_step(
        self, device_seconds: float, tokens: float, requests: float, context: float, has_prompts: bool
    ) -> float:
        """The time of a step whose kernels take `device_seconds`."""
        launching = 0.0 if self.facts.replays(tokens, context, has_prompts) else self.launch_seconds
        seconds: float = self.times.whole_step(device_seconds, launching, requests, self.stages)
        return seconds
