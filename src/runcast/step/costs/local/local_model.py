"""Prices the kernels of llama.cpp and MLX on one GPU or CPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from runcast.hardware.device import Device
from runcast.runtimes.kernels import Kernel
from runcast.runtimes.local.setup import LocalSetup
from runcast.runtimes.target import Target
from runcast.step.costs.cost_model import Costs, HostCosts
from runcast.step.costs.local.formulas import kernel_times
from runcast.step.costs.local.machine import Rates, cpu_rates, cpu_traits, gpu_rates, gpu_traits
from runcast.step.costs.local.parameters import LocalParameters
from runcast.step.costs.local.work import Work, traits_of, work_of
from runcast.trace.trace import Segment

Row = TypeVar("Row", Work, Rates)

# The traits whose lack of measurements makes a prediction less sure, and how a note calls them.
_TELLING_TRAITS = {"architecture": "a GPU of the architecture {}", "design": "a CPU with {} cores"}


def columns(rows: Sequence[Row]) -> Any:
    """One row of the same class, whose fields are arrays."""
    return type(rows[0])(*np.array(rows, float).T)


@dataclass(frozen=True, eq=False)
class LocalCostModel:
    device: Device
    rates: Rates
    traits: Mapping[str, str]
    parameters: LocalParameters

    @staticmethod
    def of(device: Device, engine: str, era: str, setup: LocalSetup, parameters: LocalParameters) -> "LocalCostModel":
        if device.is_cpu:
            assert device.processor is not None
            rates, traits = cpu_rates(device, device.processor, setup.threads), cpu_traits(device.processor)
        else:
            rates, traits = gpu_rates(device), gpu_traits(device, engine, setup.backend)
        return LocalCostModel(device, rates, traits | {"era": era}, parameters)

    def traits_of(self, kernel: Kernel) -> dict[str, str]:
        return {**self.traits, **traits_of(kernel)}

    def price(self, kernels: Sequence[Kernel]) -> Costs:
        values = np.array([self.parameters.numbers_for(self.traits_of(kernel)) for kernel in kernels])
        numbers = dict(zip(self.parameters.values, values.T, strict=True))
        times = kernel_times(columns([work_of(kernel) for kernel in kernels]), self.rates, numbers)
        bound = np.argmax([times.compute, np.maximum(times.memory, times.fixed), times.link], axis=0)
        return Costs(times.seconds, bound, np.zeros(len(kernels)), self.unmeasured())

    def unmeasured(self) -> tuple[str, ...]:
        return tuple(
            f"No measured run had {words.format(self.traits[kind])}, so it is taken to be like the others."
            for kind, words in _TELLING_TRAITS.items()
            if kind in self.traits and f"{kind}={self.traits[kind]}" not in self.parameters.measured
        )

    def targeting(self, target: Target) -> Target:
        return target

    def host_costs(self) -> HostCosts:
        return HostCosts()

    def between_seconds(self, segment: Segment) -> float:
        return 0.0

    def basis(self) -> str:
        return "From the datasheet, and kernels' efficiencies that are fitted on public runs of llama.cpp and MLX."

    def interval(self, situation: str) -> tuple[float, float]:
        low, high = (
            self.parameters.intervals[situation] if self.parameters.intervals else (1.0, 1.0)
        )  # a fit in the making
        if "vendor" in self.traits and f"vendor={self.traits['vendor']}" not in self.parameters.measured:
            return low**2, high**2  # its driver and its kernels are others too
        return low, high
