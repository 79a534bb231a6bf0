"""A trace's step on another device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from runcast.base.errors import RuncastError
from runcast.hardware.catalogue import find_device
from runcast.hardware.cluster import Wiring, cluster_of
from runcast.hardware.device import Device
from runcast.runtimes.eager import eager_kernels
from runcast.runtimes.kernels import Kernel
from runcast.sources.profiler.priced.exchanges import Exchanges, carried_exchanges
from runcast.sources.profiler.priced.expected import profiled_model, seconds_of
from runcast.sources.profiler.priced.moving import moved_factors
from runcast.sources.profiler.priced.operators import MeasuredOperator, measured_operators
from runcast.sources.profiler.priced.replay import replayed_step_seconds
from runcast.sources.profiler.recorded import ProfiledKernel, ProfilerTrace
from runcast.step.costs.cost_model import CostModel
from runcast.step.costs.datasheet.profiled import ProfiledFit, shipped_profiled_fit

# A shorter copy or fill only starts and ends.
_BULK_BYTES = 2**20


@dataclass(frozen=True)
class CarriedStep:
    """The times are those of the mean step."""

    trace: ProfilerTrace
    model: CostModel
    operator_seconds: Mapping[MeasuredOperator, float]
    work_seconds: Mapping[ProfiledKernel, float]  # of each kernel, copy and fill that changes
    exchanges: Exchanges
    launch_seconds: float | None = None  # on the host, where a CPU's operators become a GPU's kernels

    @property
    def kernel_seconds(self) -> float:
        return sum(self.operator_seconds.values())

    @property
    def collective_seconds(self) -> float:
        return sum(self.exchanges.seconds.values()) / len(self.trace.steps)

    def seconds(self, kernel_factor: float = 1.0, link_factor: float = 1.0) -> float:
        """The whole step, if the device's own work and the collectives took so many times as long again."""
        trace = self.trace
        if trace.platform == "cpu":
            host = trace.step_seconds - trace.breakdown.compute
            kernels = kernel_factor * self.kernel_seconds
            if self.launch_seconds is None:
                return host + trace.breakdown.compute * kernels / (trace.kernel_seconds or 1)
            # The time between a CPU's operators and the time to launch a GPU's are mostly the same Python.
            between = trace.breakdown.host
            return max(host - between + max(between, self.launch_seconds), kernels)
        seconds = {kernel: kernel_factor * taken for kernel, taken in self.work_seconds.items()}
        seconds |= {kernel: link_factor * taken for kernel, taken in self.exchanges.seconds.items()}
        return replayed_step_seconds(trace, seconds, self.exchanges.added)


class Carrier:
    """Carries one trace to any number of devices."""

    def __init__(self, trace: ProfilerTrace, traced_on: Device | None = None, fit: ProfiledFit | None = None) -> None:
        self.trace = trace
        self.device = traced_on or (find_device(trace.device) if trace.device else None)
        self.fit = fit or shipped_profiled_fit()
        if self.device and is_cpu(self.device) != (trace.platform == "cpu"):
            kind = "a CPU" if trace.platform == "cpu" else "a GPU"
            raise RuncastError(f"{trace.path} was taken on {kind}, which {self.device.name} is not.")

    @cached_property
    def operators(self) -> list[MeasuredOperator]:
        return measured_operators(self.trace)

    def carry(
        self, device: Device, dp: int | None = None, wiring: Wiring | None = None, clock_mhz: float | None = None
    ) -> CarriedStep:
        """Raises RuncastError if the device cannot run the step, or if the trace does not say enough."""
        target = profiled_model(device, wiring, self.fit, clock_mhz)
        if self.trace.platform == "cpu":
            return self._from_cpu(target, dp)
        if is_cpu(device):
            raise RuncastError(f"a GPU's trace is carried only to GPUs, and {device.name} is a CPU.")
        source = profiled_model(self.known_device(), fit=self.fit)
        work, by_operator = self._copies(source.device, device), {}
        factors = moved_factors(self.operators, source, target, self.fit)
        for operator, of_runs in zip(self.operators, factors, strict=True):
            moved = {
                kernel: kernel.seconds * factor
                for run, factor in zip(operator.runs, of_runs.tolist(), strict=True)
                for kernel in run
            }
            work |= moved
            by_operator[operator] = sum(moved.values()) / len(self.trace.steps)
        return CarriedStep(self.trace, target, by_operator, work, carried_exchanges(self.trace, source, target, dp))

    def known_device(self) -> Device:
        if self.device:
            return self.device
        gpu = self.trace.gpu
        reason = f'its GPU, "{gpu.name}", is not in the catalogue' if gpu and gpu.name else "it does not name its GPU"
        raise UnnamedGpuError(f"{self.trace.path} cannot be carried to another device: {reason}.")

    def _copies(self, source: Device, target: Device) -> dict[ProfiledKernel, float]:
        """Copies and fills go at the rate of the memory, or of the link that they cross."""
        within = (source.memory_bytes_per_second or 1) / (target.memory_bytes_per_second or 1)
        if source.calibration or target.calibration:
            within = 1.0
        slot = cluster_of(source).slot_bytes_per_second / cluster_of(target).slot_bytes_per_second
        peer = (source.link_bytes_per_second or 1) / (target.link_bytes_per_second or source.link_bytes_per_second or 1)
        factors = dict.fromkeys(("copy", "bucket_copy", "fill"), within)
        factors |= {"upload": slot, "download": slot, "peer_copy": peer}
        # The host's own memory sets the pace of a copy that is not pinned.
        return {
            kernel: kernel.seconds * factors[kernel.kind]
            for kernel in self.trace.step_kernels()
            if kernel.kind in factors and (kernel.bytes or 0) >= _BULK_BYTES and "Pageable" not in kernel.name
        }

    def _from_cpu(self, target: CostModel, dp: int | None) -> CarriedStep:
        """A CPU's times say nothing of a GPU's, so there each operator takes what the model gives its shapes."""
        trace, operators, steps = self.trace, self.operators, len(self.trace.steps)
        if dp and dp != (trace.world_size or 1):
            raise RuncastError("dp cannot be changed for a trace that was taken on a CPU.")
        if is_cpu(target.device):
            return CarriedStep(trace, target, self._on_cpu(target), {}, Exchanges())
        if not any(each.calls for each in operators):
            raise RuncastError(
                f"{trace.path} was taken on a CPU, and has no shapes. Record it with record_shapes=True."
            )
        groups = [_gpu_kernels(each) for each in operators]
        by_operator = {
            each: taken * len(each.runs) / steps
            for each, taken in zip(operators, seconds_of(groups, target).tolist(), strict=True)
        }
        launched = [(kernel, len(each.runs)) for each, group in zip(operators, groups, strict=True) for kernel in group]
        launching = target.price([kernel for kernel, _ in launched]).host_seconds @ [runs for _, runs in launched]
        return CarriedStep(trace, target, by_operator, {}, Exchanges(), float(launching) / steps)

    def _on_cpu(self, target: CostModel) -> dict[MeasuredOperator, float]:
        """Without the name of the traced CPU, it is taken to be this one."""
        groups: Sequence[Sequence[Kernel]] = [each.kernels for each in self.operators]
        here = seconds_of(groups, profiled_model(self.device) if self.device else target)
        there = seconds_of(groups, target)
        usual = there.sum() / here.sum() if here.any() else 1.0
        return {
            each: each.seconds / len(self.trace.steps) * float(moved / expected if expected else usual)
            for each, expected, moved in zip(self.operators, here, there, strict=True)
        }


class UnnamedGpuError(RuncastError):
    """Each command adds its own way to name the GPU."""


def is_cpu(device: Device) -> bool:
    return device.architecture == "cpu"


def _gpu_kernels(operator: MeasuredOperator) -> list[Kernel]:
    return [kernel for call in operator.calls for kernel in eager_kernels(call)]
