"""Pricing PyTorch on a CPU that nobody timed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from runcast.base.errors import RuncastError
from runcast.hardware.device import Device
from runcast.hardware.processor import Processor
from runcast.runtimes.kernels import Attention, Convolution, Kernel, Matmul, MemoryBoundKernel, Recurrent, Transfer
from runcast.runtimes.target import Target
from runcast.step.costs.calibrated.between import between_counts
from runcast.step.costs.calibrated.heap import fresh_bytes
from runcast.step.costs.cost_model import BOUNDS, Costs, HostCosts
from runcast.step.costs.cpu_datasheet.kernel_work import has_instructions_for, work_of
from runcast.step.costs.cpu_datasheet.team import efficiencies, team_of
from runcast.trace.trace import Segment

_LACKED_TYPES = frozenset({"fp8", "fp4"})
_WITH_FORMULAS = (Matmul, Convolution, Attention, Recurrent, MemoryBoundKernel)
_MOST_CHECKED_THREADS = 16


class CpuDatasheetModel:
    """Formulas over the cores' width and clock, the cache and the memory's bandwidth."""

    def __init__(self, device: Device, processor: Processor, clock_mhz: float | None = None) -> None:
        if clock_mhz is not None and not 0.05 <= clock_mhz / device.clock_mhz <= 2:
            raise RuncastError(
                f"a clock of {clock_mhz:g} MHz is out of range for {device.name}. Its own is {device.clock_mhz:g} MHz."
            )
        self.device = device
        self.team = team_of(device, processor, clock_mhz)
        self._python_hertz = (clock_mhz or device.clock_mhz) * 1e6  # it runs on one of the fastest cores

    def targeting(self, target: Target) -> Target:
        team = self.team
        return replace(target, cpu=True, threads=team.threads, avx512=team.has("avx512f"), lacks=_LACKED_TYPES)

    def price(self, kernels: Sequence[Kernel]) -> Costs:
        if any(isinstance(kernel, Transfer) for kernel in kernels):
            raise RuncastError(f"{self.device.name} is a CPU, which is priced alone: with no layout and no offloading.")
        arithmetic = [kernel for kernel in kernels if not isinstance(kernel, MemoryBoundKernel)]
        dtypes = {getattr(kernel, "dtype", "fp32") for kernel in arithmetic}
        if lacked := sorted(dtypes & _LACKED_TYPES):
            raise RuncastError(f"{self.device.name} has no {lacked[0]} arithmetic. Try --dtype fp32 or bf16.")
        priced = [self.team.seconds(work_of(kernel, self.team)) for kernel in kernels]
        bounds = [BOUNDS.index("compute" if computes else "memory") for _, computes in priced]
        return Costs(
            seconds=np.array([seconds for seconds, _ in priced], float),
            bound=np.array(bounds, np.int64),
            host_seconds=np.zeros(len(kernels)),
            notes=tuple(self._notes(arithmetic, dtypes)),
        )

    def _notes(self, kernels: Sequence[Kernel], dtypes: set[str]) -> Iterator[str]:
        name, team = self.device.name, self.team
        threads = "1 thread" if team.threads == 1 else f"{team.threads} threads"
        yield f"PyTorch is taken to run {threads}. `runcast calibrate` on that machine gives a closer figure."
        if team.design.startswith("apple"):
            yield "Apple's matrix unit is not counted, so a model of large products may be several times faster."
        if slow := sorted(dtype for dtype in dtypes if not has_instructions_for(dtype, team)):
            yield f"PyTorch has no fast {' or '.join(slow)} kernels for {name}. fp32 may well be faster."
        if "int8" in dtypes or any(getattr(kernel, "weight_dtype", None) for kernel in kernels):
            yield "No measurement backs quantised products on a CPU: they are priced by their bytes and arithmetic."
        if rough := sorted({type(each).__name__.lower() for each in kernels if not isinstance(each, _WITH_FORMULAS)}):
            yield f"Priced only by their bytes and arithmetic on a CPU: {', '.join(rough)}."
        if self.device.assumptions:
            yield f"Its datasheet is incomplete. Assumed: {'; '.join(self.device.assumptions)}."

    def host_costs(self) -> HostCosts:
        """The cores that run the kernels run Python too, so an eager operator's host time is in `between_seconds`."""
        return HostCosts(**{name: cycles / self._python_hertz for name, cycles in efficiencies("host_cycles").items()})

    def between_seconds(self, segment: Segment) -> float:
        python = sum(efficiencies("between_cycles")[name] * count for name, count in between_counts(segment).items())
        faults = fresh_bytes(segment) / efficiencies("bytes_per_cycle")["fresh"]
        return python / self._python_hertz + faults / self.team.speedup(self.team.threads) / self.team.hertz

    def basis(self) -> str:
        return "Datasheet only, with efficiencies measured on three x86 CPUs."

    def interval(self, situation: str) -> tuple[float, float]:
        """It is wider on the kinds of CPU where no run has checked the formulas."""
        team = self.team
        is_checked = team.has("avx2") and not team.has("amx_int8") and team.threads <= _MOST_CHECKED_THREADS
        factor = efficiencies("interval")["usual" if is_checked else "untimed"]
        return 1 / factor, factor
