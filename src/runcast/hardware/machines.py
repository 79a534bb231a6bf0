"""Machines that follow from an entry: its CPU alone, another size of its memory, a GPU's usual host, and this one."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from runcast.base.errors import RuncastError
from runcast.hardware.cpu_figures import cpu_device
from runcast.hardware.datasheet import from_datasheet
from runcast.hardware.device import Device
from runcast.hardware.names import plain_name
from runcast.hardware.shipped import RESERVED_SHARE, card_of_size, shipped_device

_MEMORY_SUFFIX = re.compile(r"(.*?[^\s_,(-])[\s_,(-]+(\d{1,6}(?:\.\d+)?)[ _-]?gi?b(?: ram)?\)?")
_CPU_SUFFIX = re.compile(r"(.*?[^\s_,(-])[\s_,(-]+cpu\)?")
_LEAST_GIB, _MOST_GIB = 0.25, 16384
# Apple sells these sizes of memory only with the smaller GPU, which also has less bandwidth.
_ONLY_WITH = {
    ("m3-max", 36): "m3-max-30c",
    ("m3-max", 96): "m3-max-30c",
    ("m4-max", 36): "m4-max-32c",
    ("m5-max", 36): "m5-max-32c",
}
_HOSTS = {
    "desktop": {
        "title": "a desktop with 8 cores and 32 GiB of DDR5-5600",
        "cpu": "ryzen-7-7700x",
        "mem_gb": 32,
        "mem_bw_gb_s": 89.6,
    },
    "older-desktop": {
        "title": "a desktop with 8 cores and 32 GiB of DDR4-3200",
        "cpu": "ryzen-7-5700x",
        "mem_gb": 32,
        "mem_bw_gb_s": 51.2,
    },
    "laptop": {
        "title": "a laptop with 8 cores and 32 GiB of DDR5-5600",
        "cpu": "ryzen-7-7840hs",
        "mem_gb": 32,
        "mem_bw_gb_s": 89.6,
    },
    "older-laptop": {
        "title": "a laptop with 8 cores and 16 GiB of DDR4-3200",
        "cpu": "ryzen-7-5800h",
        "mem_gb": 16,
        "mem_bw_gb_s": 51.2,
    },
    "workstation": {
        "title": "a workstation with 16 cores and 128 GiB of DDR5-5200",
        "cpu": "ryzen-9-7950x",
        "mem_gb": 128,
        "mem_bw_gb_s": 83.2,
    },
    "server": {
        "title": "a server with 32 cores and 256 GiB of DDR4-3200 in 8 channels",
        "cpu": "epyc-7543",
        "mem_gb": 256,
        "mem_bw_gb_s": 204.8,
    },
}
_BEFORE_DDR5 = ("maxwell", "pascal", "volta", "turing", "turing-gtx", "ampere-rtx", "gcn4", "gcn5", "rdna1", "rdna2")


def cpu_of(device: Device) -> Device:
    """The CPU of a machine with unified memory, as a device. A CPU gives itself."""
    if device.is_cpu:
        return device
    if device.processor is None:
        raise RuncastError(f"{device.name} is a separate GPU, with no CPU of its own. Name its host's CPU.")
    return replace(
        cpu_device(device.processor, device.memory_bytes, device.memory_bytes_per_second),
        name=f"{device.name}-cpu",
        title=f"{device.title or device.name}, its CPU",
        segment=device.segment,
        memory_kind=device.memory_kind,
        source=device.source,
        assumptions=device.assumptions,
    )


def usual_host(gpu: Device) -> Device:
    """A typical host for a separate GPU, whose title says what is assumed. Any other device gives its own CPU."""
    if gpu.is_cpu or gpu.is_unified:
        return cpu_of(gpu)
    if gpu.segment == "datacentre":
        return _host("server")
    if gpu.segment == "workstation":
        return _host("workstation")
    kind = "laptop" if gpu.segment == "laptop" else "desktop"
    return _host(f"older-{kind}" if gpu.architecture in _BEFORE_DDR5 else kind)


@cache
def _host(kind: str) -> Device:
    return from_datasheet({"name": f"usual-{kind}", **_HOSTS[kind]})


def with_memory(device: Device, gib: float) -> Device:
    """The same machine with another size of memory. A separate GPU takes only a size that it is sold in."""
    if not _LEAST_GIB <= gib <= _MOST_GIB:
        raise RuncastError(f"a machine's memory must be from {_LEAST_GIB:g} to {_MOST_GIB:,} GiB, not {gib:g}.")
    memory_bytes = round(gib * 2**30)
    if memory_bytes == device.memory_bytes:
        return device
    if device.processor is None:
        if card := card_of_size(device, gib):
            return card
        raise RuncastError(
            f"{device.name} has {device.memory_bytes / 2**30:.1f} GiB, and is not listed with {gib:g}. "
            "Add such a device with `runcast devices add`."
        )
    if device.name.startswith("gb10") and 1 - RESERVED_SHARE <= device.memory_bytes / memory_bytes <= 1:
        return device  # its entry has what is usable of its one size
    if smaller := shipped_device(_ONLY_WITH.get((device.name, round(gib)), "")):
        return with_memory(smaller, gib)
    stem = re.sub(r"-[\d.]+gb$", "", device.name)
    title = re.sub(r",? [\d.]+ Gi?B$", "", device.title or stem)
    return replace(
        device,
        name=f"{stem}-{gib:g}gb",
        title=f"{title}, {gib:g} GiB",
        aliases=(),
        memory_bytes=memory_bytes,
        gpu_limit_bytes=round(device.gpu_limit_bytes * memory_bytes / device.memory_bytes),
    )


def this_machine() -> Device:
    """This machine's GPU if the catalogue has it, and otherwise its CPU. No calibration is looked at."""
    from runcast.hardware import recognising, system  # only a question about this machine pays for importing psutil

    return recognising.machine_in(system.describe_system())


def this_cpu() -> Device:
    """This machine's CPU, with the cores and the memory that this process may use."""
    from runcast.hardware import recognising, system

    return recognising.cpu_in(system.describe_system())


def machine_named(name: str, entry_named: Callable[[str], Device | None] = shipped_device) -> Device | None:
    """The entry of this name, or what a suffix makes of one: m4-pro-48gb, m4-pro-cpu and m4-pro-48gb-cpu."""
    if entry := entry_named(name):
        return entry
    plain = plain_name(name)
    if (match := _CPU_SUFFIX.fullmatch(plain)) and (whole := machine_named(match[1], entry_named)):
        return cpu_of(whole)
    if (match := _MEMORY_SUFFIX.fullmatch(plain)) and (usual := machine_named(match[1], entry_named)):
        return with_memory(usual, float(match[2]))
    return None


def built_in_device(name: str) -> Device | None:
    """What the name stands for without the user's devices. A size that is not sold stands for none."""
    try:
        return machine_named(name)
    except RuncastError:
        return None
