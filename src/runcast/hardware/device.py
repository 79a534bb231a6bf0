"""A device: datasheet figures, and what was measured on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from runcast.hardware.processor import Processor

# Architecture -> (vendor, the chip's process in nanometres). The process stands in for energy per operation.
ARCHITECTURES = {
    "maxwell": ("nvidia", 28),
    "pascal": ("nvidia", 16),
    "volta": ("nvidia", 12),
    "turing": ("nvidia", 12),
    "turing-gtx": ("nvidia", 12),  # without tensor cores
    "ampere": ("nvidia", 7),
    "ampere-rtx": ("nvidia", 8),
    "ada": ("nvidia", 5),
    "hopper": ("nvidia", 5),
    "blackwell": ("nvidia", 4),
    "blackwell-rtx": ("nvidia", 5),
    "gcn4": ("amd", 14),
    "gcn5": ("amd", 14),
    "cdna1": ("amd", 7),
    "cdna2": ("amd", 6),
    "cdna3": ("amd", 5),
    "cdna4": ("amd", 3),
    "rdna1": ("amd", 7),
    "rdna2": ("amd", 7),
    "rdna3": ("amd", 5),
    "rdna3.5": ("amd", 4),
    "rdna4": ("amd", 4),
    "alchemist": ("intel", 6),
    "xe2": ("intel", 5),
    "apple-m1": ("apple", 5),
    "apple-m2": ("apple", 5),
    "apple-m3": ("apple", 3),
    "apple-m4": ("apple", 3),
    "apple-m5": ("apple", 3),
    "cpu": ("cpu", 5),
    "unknown": ("unknown", 5),
}
# Bytes per second in each direction, for a device whose datasheet gives no figure of its own.
LINKS = {
    "nvlink": 300e9,
    "infinity-fabric": 300e9,
    "pcie3": 16e9,
    "pcie4": 32e9,
    "pcie5": 64e9,
    "infiniband": 50e9,
    "ethernet": 12.5e9,
}


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Device:
    name: str
    memory_bytes: int
    memory_bytes_per_second: float = 0.0
    # Dense peaks by compute type. "fp32" is the ordinary cores' rate; "fp32_matrix" is that of matrix cores.
    flops_per_second: Mapping[str, float] = field(default_factory=dict)
    title: str = ""
    architecture: str = "unknown"
    segment: str = "datacentre"  # or "workstation", "consumer", "laptop", "board"
    multiprocessors: int = 1
    clock_mhz: float = 0.0  # the boost clock, at which the fp32 peak is quoted
    l2_bytes: int = 0
    power_watts: float = 0.0  # 0: not known
    memory_kind: str = "gddr"  # or "hbm", "gddr-ecc", "lpddr", "ddr"
    link: str = "pcie4"  # how several of them are joined by default
    link_bytes_per_second: float = 0.0  # in each direction
    link_devices: int = 0  # how many that link joins, if not those of one node: 4 on a bridge, 72 in a rack
    bridge_bytes_per_second: float = 0.0  # of an optional NVLink bridge between two cards
    host_bytes_per_second: float = 0.0  # of its PCIe slot, if `link` is something else
    node_devices: int = 8  # in the usual machine
    network_bytes_per_second: float = 0.0  # its usual share of that machine's network; 0: not known
    processor: Processor | None = None  # a CPU's figures, or those of the CPU that shares this GPU's memory
    gpu_limit_bytes: int = 0  # what the GPU may take of unified memory; 0: the system's default
    aliases: tuple[str, ...] = ()
    source: str = ""
    assumptions: tuple[str, ...] = ()  # stand-ins for figures that the datasheet lacked
    # Set on a device that is priced from its own operator timings, such as a calibrated CPU. Plain JSON data.
    calibration: Mapping[str, Any] | None = None

    @property
    def vendor(self) -> str:
        """Of a GPU."""
        return ARCHITECTURES[self.architecture][0]

    @property
    def is_cpu(self) -> bool:
        """It has no GPU. A CPU that was calibrated has no `processor` either."""
        return self.architecture == "cpu"

    @property
    def is_unified(self) -> bool:
        """Its GPU and its CPU share one memory."""
        return self.processor is not None and not self.is_cpu

    @property
    def kind(self) -> str:
        """It is "cpu", "unified", or "gpu" for a separate one."""
        if self.is_cpu:
            return "cpu"
        return "unified" if self.is_unified else "gpu"

    @property
    def gpu_memory_bytes(self) -> int:
        """What the GPU may take: all of its own memory, or a share of unified memory. It is 0 on a CPU."""
        if self.is_cpu:
            return 0
        if not self.is_unified:
            return self.memory_bytes
        return self.gpu_limit_bytes or round(self.memory_bytes * _default_gpu_share(self))

    def supports(self, dtype: str) -> bool:
        """TF32 is only a permission, so a device without it runs fp32."""
        return self.calibration is not None or dtype in ("fp32", "tf32", "fp64") or dtype in self.flops_per_second


def _default_gpu_share(device: Device) -> float:
    if device.vendor == "apple":  # Metal's recommended working set
        return 3 / 4 if device.memory_bytes > 32 * 2**30 else 2 / 3
    if device.vendor == "nvidia":
        # CUDA may take whatever is free. A Jetson's size is the module's, of which its firmware and system keep a part.
        return max(0.5, 0.95 - 2**30 / device.memory_bytes) if device.segment == "board" else 1.0
    if device.architecture == "rdna3.5":  # the most that Variable Graphics Memory sets aside
        return 3 / 4
    return 1 / 2  # what Windows and Linux lend to integrated graphics
