"""The limits that a roofline plot is drawn against."""

from dataclasses import dataclass

from runcast.hardware.catalogue import find_device
from runcast.hardware.device import Device
from runcast.trace.workload_options import Options

# A profile that was not measured has no times, so its charts borrow this device's limits and say so.
REFERENCE_DEVICE = "h100-sxm"


@dataclass(frozen=True, slots=True)
class Roof:
    name: str
    flops_per_second: float
    bytes_per_second: float

    def seconds(self, flops: float, bytes_moved: float) -> float:
        return max(flops / self.flops_per_second, bytes_moved / self.bytes_per_second)


def roof_of(device: Device, options: Options) -> Roof | None:
    """The device's peaks in the workload's dtype, or None if it has no datasheet."""
    dtype = options.compute_dtype if options.compute_dtype in device.flops_per_second else "fp32"
    if not device.memory_bytes_per_second or dtype not in device.flops_per_second:
        return None
    return Roof(f"{device.name} {dtype} peak", device.flops_per_second[dtype], device.memory_bytes_per_second)


def reference_roof(options: Options) -> Roof:
    roof = roof_of(find_device(REFERENCE_DEVICE), options)
    assert roof is not None
    return roof
