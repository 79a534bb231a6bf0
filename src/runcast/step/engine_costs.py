"""What a serving engine adds to the cost model: what no kernel table shows of its kernels, and its host's time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from runcast.runtimes.engine import Engine
from runcast.runtimes.kernels import Attention, Experts, Indexer, Kernel, Matmul, Scan, Transfer
from runcast.runtimes.serving_facts import ServingFacts
from runcast.step.costs.cost_model import BOUNDS, Array, Costs
from runcast.step.costs.datasheet.gpu import Amount

# A kernel's time in a whole run is a sum of these terms. Kernel tables time short bursts of tuned shapes, often on
# constant weights that draw little power, so products and attention each have a factor. An engine fuses less than the
# lowering does, and its devices wait for each other, so each small kernel and collective has some more microseconds.
KERNEL_TERMS = ("products.compute", "products.memory", "attention", "small_kernel_us", "collective_us")
# The host's time for one kernel of a step that no graph replays. Fused experts and scans are several launches each.
LAUNCH_COSTS = tuple(
    f"launch.{name}_us" for name in ("plain", "quantized", "experts", "attention", "latent", "scan", "collective")
)
# The power of a soft maximum: the host runs ahead in some parts of a step, and the device waits for it in others.
_OVERLAP = 4
_MICRO = 1e-6
_LATENT_WIDTH = 512  # no ordinary head is wider


def terms_of(kernels: Sequence[Kernel], costs: Costs) -> Array:
    """[kernel, term]: the seconds for one unit of each of `KERNEL_TERMS`, and then those that nothing changes."""
    terms = np.zeros((len(kernels), len(KERNEL_TERMS) + 1))
    for row, kernel, seconds, bound in zip(terms, kernels, costs.seconds, costs.bound, strict=True):
        if isinstance(kernel, Matmul) and BOUNDS[bound] == "compute" and not _is_quantized(kernel):
            row[-1] = seconds  # the cost model has these from whole models already
        elif isinstance(kernel, Matmul | Experts):
            row[KERNEL_TERMS.index(f"products.{BOUNDS[bound]}")] = seconds
        elif isinstance(kernel, Attention | Indexer | Scan):
            row[KERNEL_TERMS.index("attention")] = seconds
        else:
            row[KERNEL_TERMS.index("collective_us" if isinstance(kernel, Transfer) else "small_kernel_us")] = _MICRO
            row[-1] = seconds
    return terms


def _is_quantized(kernel: Matmul) -> bool:
    return bool(kernel.weight_dtype) or kernel.dtype in ("fp8", "fp4")


def term_values(fitted: Mapping[str, float]) -> Array:
    """For the columns of `terms_of`."""
    return np.array([*(fitted[name] for name in KERNEL_TERMS), 1.0])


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
        return "launch.latent_us" if kernel.kv_heads == 1 and kernel.head_dim > _LATENT_WIDTH else "launch.attention_us"
    if isinstance(kernel, Transfer):
        return "launch.collective_us"
    if isinstance(kernel, Matmul) and _is_quantized(kernel):
        return "launch.quantized_us"
    return "launch.plain_us"


def launch_seconds(counts: Array, fitted: Mapping[str, float]) -> Array:
    """To launch kernels one by one. The last axis of `counts` goes by `LAUNCH_COSTS`."""
    return np.asarray(counts @ [fitted[name] for name in LAUNCH_COSTS] * fitted["launch.cost"] * _MICRO)


class HostDesign(NamedTuple):
    """The `ServingFacts` that decide what its host does."""

    async_scheduling: bool
    samples_in_python: bool
    launches_per_request: int

    @classmethod
    def of(cls, facts: ServingFacts) -> "HostDesign":
        return cls(facts.async_scheduling, facts.samples_in_python, facts.launches_per_request)


@dataclass(frozen=True, slots=True)
class HostTimes:
    """What the host does in every step besides launching kernels."""

    async_scheduling: bool
    step_seconds: float  # to schedule a step and to send its tokens
    request_seconds: float  # the same for each request in it
    idle_seconds: float  # that the device waits between steps, even where the host works ahead
    idle_request_seconds: float

    @classmethod
    def of(cls, fitted: Mapping[str, float], design: HostDesign) -> "HostTimes":
        step_us, request_us = fitted["step_us"], fitted["sequence_us"]
        if design.samples_in_python:
            step_us, request_us = step_us + fitted["python_step_us"], request_us + fitted["python_sequence_us"]
        if design.launches_per_request:
            request_us += design.launches_per_request * fitted["launch.plain_us"]
        times_us = (step_us, request_us, fitted["idle_us"], fitted["idle_sequence_us"])
        return cls(design.async_scheduling, *(each * _MICRO for each in times_us))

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
        times = HostTimes.of(engine.fitted, HostDesign.of(engine.facts))
        return cls(engine.facts, times, launches, float(launch_seconds(launches, engine.fitted)), stages)

    def whole_step(
        self, device_seconds: float, tokens: float, requests: float, context: float, has_prompts: bool
    ) -> float:
        """The time of a step whose kernels take `device_seconds`."""
        launching = 0.0 if self.facts.replays(tokens, context, has_prompts) else self.launch_seconds
        seconds: float = self.times.whole_step(device_seconds, launching, requests, self.stages)
        return seconds
