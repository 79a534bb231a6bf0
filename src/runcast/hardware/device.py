"""A device: datasheet figures, and what was measured on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# Architecture -> (vendor, the chip's process in nanometres). The process stands in for energy per operation.
ARCHITECTURES = {
    "maxwell": ("nvidia", 28),
    "pascal": ("nvidia", 16),
    "volta": ("nvidia", 12),
    "turing": ("nvidia", 12),
    "ampere": ("nvidia", 7),
    "ampere-rtx": ("nvidia", 8),
    "ada": ("nvidia", 5),
    "hopper": ("nvidia", 5),
    "blackwell": ("nvidia", 4),
    "blackwell-rtx": ("nvidia", 5),
    "gcn5": ("amd", 14),
    "cdna1": ("amd", 7),
    "cdna2": ("amd", 6),
    "cdna3": ("amd", 5),
    "cdna4": ("amd", 3),
    "rdna3": ("amd", 5),
    "rdna4": ("amd", 4),
    "xe2": ("intel", 5),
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
    segment: str = "datacentre"  # or "workstation", "consumer"
    multiprocessors: int = 1
    clock_mhz: float = 0.0  # the boost clock, at which the fp32 peak is quoted
    l2_bytes: int = 0
    power_watts: float = 0.0  # 0: not known
    memory_kind: str = "gddr"  # or "hbm", "gddr-ecc", "lpddr"
    link: str = "pcie4"  # how several of them are joined by default
    link_bytes_per_second: float = 0.0  # in each direction
    link_devices: int = 0  # how many that link joins, if not those of one node: 4 on a bridge, 72 in a rack
    bridge_bytes_per_second: float = 0.0  # of an optional NVLink bridge between two cards
    host_bytes_per_second: float = 0.0  # of its PCIe slot, if `link` is something else
    node_devices: int = 8  # in the usual machine
    network_bytes_per_second: float = 0.0  # its usual share of that machine's network; 0: not known
    aliases: tuple[str, ...] = ()
    source: str = ""
    assumptions: tuple[str, ...] = ()  # stand-ins for figures that the datasheet lacked
    # Set on a device that is priced from its own operator timings, such as a calibrated CPU. Plain JSON data.
    calibration: Mapping[str, Any] | None = None

    @property
    def vendor(self) -> str:
        """Of a GPU."""
        return ARCHITECTURES[self.architecture][0]

    def supports(self, dtype: str) -> bool:
        """TF32 is only a permission, so a device without it runs fp32."""
        return self.calibration is not None or dtype in ("fp32", "tf32", "fp64") or dtype in self.flops_per_second
