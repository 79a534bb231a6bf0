"""Finds the GPU of a trace in the catalogue."""

import re

from runcast.hardware.catalogue import all_devices, is_named
from runcast.hardware.device import Device
from runcast.sources.profiler.recorded import ProfiledGpu


def catalogue_name(gpu: ProfiledGpu, vendor: str) -> str | None:
    """Goes by the count of multiprocessors and the memory, as drivers give one GPU many names, or none.

    A slice of a GPU, or a laptop's, has the name of a larger one and matches nothing.
    """
    devices = [device for device in all_devices() if device.calibration is None]
    named = [device for device in devices if gpu.name and is_named(device, gpu.name)]
    if named and (not gpu.multiprocessors or _has_figures(named[0], gpu)):
        return named[0].name
    alike = [device for device in devices if device.vendor == vendor and _has_figures(device, gpu)]
    words = _words(gpu.name)
    models = {word for word in words if re.search(r"\d\d", word) and not word.endswith("gb")}
    if models:
        alike = [device for device in alike if models & _words(f"{device.name} {device.title}")]
    if not alike:
        return None
    # Only cards say PCIe in their name, so a tie goes to a module.
    return max(alike, key=lambda device: (len(words & _words(device.name)), "pcie" not in device.name)).name


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))


def _has_figures(device: Device, gpu: ProfiledGpu) -> bool:
    return device.multiprocessors == gpu.multiprocessors and 0.87 <= gpu.memory_bytes / device.memory_bytes <= 1.1
