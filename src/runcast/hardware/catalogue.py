"""Every device by name: those that ship, and those that the user added or calibrated."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from runcast.base.errors import RuncastError, did_you_mean
from runcast.base.files.documents import check_format, read_json, validated
from runcast.base.files.home import home
from runcast.base.files.writing import StrPath, check_output, write_text
from runcast.hardware.datasheet import NAME, device_name
from runcast.hardware.device import ARCHITECTURES, LINKS, Device
from runcast.hardware.machines import built_in_device, machine_named, this_cpu, this_machine
from runcast.hardware.names import name_key
from runcast.hardware.processor import Processor
from runcast.hardware.shipped import personal_devices, shipped_device, shipped_devices

__all__ = [
    "FORMAT",
    "VERSION",
    "all_devices",
    "check_new_name",
    "device_document",
    "find_device",
    "is_named",
    "listed_devices",
    "load_device",
    "parse_device",
    "save_device",
    "shipped_devices",
    "user_device_path",
    "write_device",
]

FORMAT, VERSION = "runcast-device", 3
_WIRING = (
    "link_devices",
    "bridge_bytes_per_second",
    "host_bytes_per_second",
    "node_devices",
    "network_bytes_per_second",
)
_MACHINE = ("processor", "gpu_limit_bytes")


def user_device_path(name: str) -> Path:
    return home() / "devices" / f"{device_name(name)}.json"


def _user_paths() -> list[Path]:
    return sorted((home() / "devices").glob("[!.]*.json"))


def all_devices() -> list[Device]:
    """What "all" stands for in a job of PyTorch or a serving engine: the GPUs of the main table, and the user's own."""
    return _with_own(shipped_devices())


def listed_devices() -> list[Device]:
    """Every device that has an entry, with the Macs, CPUs, boards and further GPUs."""
    return _with_own((*shipped_devices(), *personal_devices()))


def _with_own(shipped: tuple[Device, ...]) -> list[Device]:
    """A user's device hides a shipped one of the same name, which a later release may have added."""
    own = [load_device(path) for path in _user_paths()]
    taken = {name_key(device.name) for device in own}
    return [device for device in shipped if name_key(device.name) not in taken] + own


def find_device(name: str) -> Device:
    if device := machine_named(name, _entry_named):
        return device
    key = name_key(name)
    names = [device.name for device in listed_devices()]
    starting = [known for known in names if name_key(known).startswith(key)][:3] if name.strip() else []
    hint = f" Did you mean {' or '.join(starting)}?" if starting else did_you_mean(name, names)
    raise RuncastError(f'unknown device "{name}".{hint} `runcast devices` lists them all.')


def _entry_named(name: str) -> Device | None:
    key = name_key(name)
    # Going by file name first lets one damaged file leave the other devices usable.
    for path in _user_paths():
        if name_key(path.stem) == key:
            return load_device(path)
    if shipped := shipped_device(name):
        return shipped
    if key == "local":
        machine = this_machine()
        # PyTorch's kernels are priced on no Mac's GPU, so there "local" is the CPU.
        return this_cpu() if machine.vendor == "apple" else machine
    if key == "localcpu":
        return replace(this_cpu(), name="local-cpu")
    return next((device for device in _with_own(()) if key and is_named(device, name)), None)


def check_new_name(name: str, *, overwrite: bool) -> Path:
    """Checks that a user's device may take this name, and gives the path where it would be saved."""
    if shipped := built_in_device(name):
        raise RuncastError(f'"{name}" already names the built-in {shipped.name}. Choose another, such as my-{name}.')
    if name_key(name) == "all":
        raise RuncastError('"all" stands for every device. Choose another name.')
    same = [path for path in _user_paths() if name_key(path.stem) == name_key(name)]
    if same and not overwrite:
        raise RuncastError(f'you already have a device "{same[0].stem}". Choose another name, or pass --overwrite.')
    return check_output(same[0] if same else user_device_path(name), overwrite=overwrite)


def save_device(device: Device, *, overwrite: bool = False) -> Path:
    """Add a device to the user's own."""
    for alias in device.aliases:
        check_new_name(alias, overwrite=True)
    path = check_new_name(device.name, overwrite=overwrite)
    write_device(device, path)
    return path


def is_named(device: Device, name: str) -> bool:
    return name_key(name) in {name_key(known) for known in (device.name, device.title, *device.aliases) if known}


def device_document(device: Device) -> dict[str, Any]:
    """Gives the content of a device's file.

    It takes the oldest version that holds the device, so that older releases go on reading what they can. Version 2
    added how a device is wired, and version 3 its CPU.
    """
    blank = asdict(Device(name="", memory_bytes=0))
    later = (*_WIRING, *_MACHINE)
    figures = {key: value for key, value in asdict(device).items() if key not in later or value != blank[key]}
    version = 1
    if not figures.keys().isdisjoint(_MACHINE):
        version = 3
    elif not figures.keys().isdisjoint(_WIRING):
        version = 2
    return {"format": FORMAT, "version": version, **figures}


def write_device(device: Device, path: StrPath) -> None:
    write_text(path, json.dumps(device_document(device), indent=1) + "\n")


def load_device(path: StrPath) -> Device:
    return parse_device(read_json(path), path)


def parse_device(document: Any, source: object) -> Device:
    """Reads a device from the content of its file. `source` names the document in errors."""
    check_format(document, source, name=FORMAT, version=VERSION)
    damaged = f"{source} is a damaged device file"
    device = validated(Device, document, damaged)
    figures: list[float] = [device.memory_bytes, device.node_devices]
    if device.calibration is None:
        figures += [device.flops_per_second.get("fp32", 0), *device.flops_per_second.values(), device.l2_bytes]
        figures += [device.memory_bytes_per_second, device.multiprocessors, device.clock_mhz]
        figures += [device.link_bytes_per_second, device.architecture in ARCHITECTURES, device.link in LINKS]
        figures.append(device.processor is not None or not device.is_cpu)
    if device.processor is not None:
        figures += [*_processor_figures(device.processor), 0 <= device.gpu_limit_bytes <= device.memory_bytes]
    if not all(0 < figure < float("inf") for figure in figures) or not NAME.fullmatch(device.name):
        raise RuncastError(
            f"{damaged}: its name, link, architecture or a figure is impossible. Remove it or add it again."
        )
    return device


def _processor_figures(processor: Processor) -> list[float]:
    """Figures and conditions that must all be above zero."""
    figures: list[float] = [len(processor.cores), processor.instruction_set in ("x86", "arm", "riscv")]
    for cores in processor.cores:
        figures += [cores.count, cores.clock_mhz, cores.vector_bits]
    optional = (processor.cache_bytes, processor.fabric_bytes_per_second, processor.read_bytes_per_second)
    return figures + [figure for figure in optional if figure != 0]
