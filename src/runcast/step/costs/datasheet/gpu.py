"""The limits that all kernels share: clock, power, cache and memory bandwidth."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from runcast.hardware.cluster import Cluster
from runcast.hardware.device import ARCHITECTURES, Device
from runcast.runtimes.kernels import DTYPE_BYTES
from runcast.step.costs.cost_model import Array, HostCosts

Amount: TypeAlias = Array | float

MICRO = 1e-6
_WAITING = ("serving_step", "training_pass", "training_step")
_REFERENCE_NANOMETRES = 5
USUAL_MATRIX_SHARE = 0.85  # in the training of a large model
_LEAST_MATRIX_SHARE = 0.05


class GroupCost(NamedTuple):
    """For each kernel of a group. `seconds` leaves out the gap between kernels."""

    seconds: Array
    compute_bound: NDArray[np.bool_] | bool
    host_seconds: Amount


def soft_max(a: Amount, b: Amount, sharpness: float) -> Array:
    """Two limits that overlap imperfectly: their sum at sharpness 1, and the larger as sharpness grows."""
    return np.asarray((a**sharpness + b**sharpness) ** (1 / sharpness))


def round_up(value: Amount, step: Amount) -> Array:
    return np.asarray(np.ceil(value / step) * step)


@dataclass(frozen=True, slots=True)
class Gpu:
    """A device with its fitted numbers, as it is set up for one prediction."""

    cluster: Cluster
    fitted: Mapping[str, float]
    clock_mhz: float | None = None
    matrix_share: float = USUAL_MATRIX_SHARE  # of the time that kernels take
    serving: bool = False  # a serving engine chooses the kernels
    looped_copies: int = 0  # of its weights, that a timing loop takes in turn; 0 in a model

    @property
    def device(self) -> Device:
        return self.cluster.device

    @property
    def cycles_per_second(self) -> float:
        """Of one multiprocessor, at the listed clock."""
        return self.device.clock_mhz * 1e6

    @property
    def clock_share(self) -> float:
        """The clock while power allows, against the listed one."""
        return self.clock_mhz / self.device.clock_mhz if self.clock_mhz else self.fitted["clock.boost"]

    def gap_seconds(self) -> float:
        """Between two kernels. Part of it is the chip's own work, which a locked clock slows."""
        slower = 1 + self.fitted["launch.clocked_share"] * (1 / self.clock_share - 1) if self.clock_mhz else 1
        return self.fitted["launch.gap_us"] * slower * MICRO

    def runs_as(self, dtype: str) -> str:
        """The unit that does the arithmetic. Without matrix cores, half precision is widened to fp32."""
        peaks = self.device.flops_per_second
        if dtype == "tf32":
            return dtype if dtype in peaks else "fp32"
        return "fp32" if dtype in ("fp16", "bf16") and peaks[dtype] < 1.5 * peaks["fp32"] else dtype

    def peak(self, unit: str) -> float:
        peaks = self.device.flops_per_second
        if unit == "fp32":
            return peaks.get("fp32_matrix", peaks["fp32"])
        return peaks.get(unit, peaks["fp32"] / 64)  # fp64 runs at 1/64 of fp32 on chips that do not advertise it

    def busy_seconds(self, cycles: Amount) -> Array:
        """For work that spreads evenly over all multiprocessors."""
        # Even moving data draws power in proportion to the chip's size, which slows a large chip on a small budget.
        watts = self._joules_per_flop() * self.device.flops_per_second["fp32"] * self.fitted["power.stream_cost"]
        return np.asarray(cycles * (self._slowdown(watts) / (self.device.multiprocessors * self.cycles_per_second)))

    def throttled(self, seconds: Array, flops: Array, unit: str) -> Array:
        """Time at the listed clock -> time at the clock that is set, or that the power limit leaves."""
        cost = DTYPE_BYTES[unit] / 2 * (self.fitted["power.scalar_cost"] if unit in ("fp32", "fp64") else 1)
        cooled = 1 if self.clock_mhz else self.fitted["clock.cooled_share"]
        if unit not in ("fp32", "fp64", "tf32"):
            cooled /= self.sustained_cost()
        return seconds * self._slowdown(self._joules_per_flop() * cost * flops / seconds) / cooled

    def sustained_cost(self) -> float:
        """The limit is on a step's mean power, so products may draw what the kernels between them leave."""

        def allowance(matrix_share: float) -> float:
            return (1 - (1 - matrix_share) * self.fitted["power.stream_share"]) / matrix_share

        usual = self.fitted["matrix.sustained_cost"]
        if usual <= 1:
            return usual
        more_power = allowance(max(self.matrix_share, _LEAST_MATRIX_SHARE)) / allowance(USUAL_MATRIX_SHARE)
        return float(max(1.0, usual / more_power ** self.fitted["power.clock_exponent"]))

    def _joules_per_flop(self) -> float:
        """In half precision on matrix cores, at the listed clock."""
        process = ARCHITECTURES[self.device.architecture][1] / _REFERENCE_NANOMETRES
        return float(
            self.fitted["power.picojoules_per_flop"] * 1e-12 * process ** self.fitted["power.process_exponent"]
        )

    def _slowdown(self, watts: Amount) -> Array:
        """Voltage falls with the clock, so the clock falls by less than the power must."""
        peaks, limit = self.device.flops_per_second, self.device.power_watts
        if not limit:
            limit = self._joules_per_flop() * peaks.get("fp16", peaks["fp32"] * 8) / self.fitted["power.typical_load"]
        return soft_max(1 / self.clock_share, (watts / limit) ** self.fitted["power.clock_exponent"], 8)

    def dram_seconds(self, size_bytes: Amount) -> Array:
        rate = self.device.memory_bytes_per_second * min(1.0, self.fitted["memory.efficiency"])
        return np.asarray(size_bytes / rate)

    def resident_seconds(self, size_bytes: Amount) -> Array:
        """For weights and states, which were last read a whole step ago. Only a timing loop finds them in the cache."""
        dram, fitted = self.dram_seconds(size_bytes), self.fitted
        if not self.looped_copies:
            return dram
        filled = size_bytes * self.looped_copies / (self.device.l2_bytes * fitted["table.cache_share"])
        hits = 1 / (1 + filled ** fitted["table.cache_falloff"])
        cached = np.minimum(self.busy_seconds(size_bytes / fitted["table.cache_bytes_per_cycle"]), dram)
        return np.asarray(hits * cached + (1 - hits) * dram)

    def traffic_seconds(self, size_bytes: Amount) -> Array:
        """For activations, which a kernel finds in the L2 cache if they are small enough."""
        dram = self.dram_seconds(size_bytes)
        cached = self.busy_seconds(size_bytes / self.fitted["cache.bytes_per_cycle"])
        hits = 1 / (
            1
            + (size_bytes / (self.device.l2_bytes * self.fitted["cache.useful_share"])) ** self.fitted["cache.falloff"]
        )
        return soft_max(dram * (1 - hits), cached, 6)

    def waves(self, blocks: Array) -> Array:
        """A partly filled last wave costs more than its share, though less than a whole one."""
        full = np.maximum(blocks / self.device.multiprocessors, 1)
        return np.asarray(full + min(1.0, self.fitted["waves.tail_share"]) * (np.ceil(full) - full))

    def host_seconds(self, name: str) -> float:
        # What an engine or a framework adds to a step is mostly waiting and copying, whatever the host.
        slowness = 1 if name in _WAITING else self.fitted["host.slowness"]
        return self.fitted[f"host.{name}_us"] * slowness * MICRO

    def host_costs(self) -> HostCosts:
        seconds = {name: self.host_seconds(name) for name in HostCosts._fields if "overlap" not in name}
        byte = self.fitted["collective.overlap_traffic"] / self.device.memory_bytes_per_second
        return HostCosts(**seconds, overlap_share=self.fitted["collective.overlap_share"], overlap_byte=byte)
