"""Make devices of what a system says of itself."""

import math
import re
from dataclasses import replace
from typing import Any

from runcast.hardware.core_designs import known_instructions
from runcast.hardware.cpu_figures import is_known_cpu, most_cores
from runcast.hardware.datasheet import from_datasheet
from runcast.hardware.device import Device
from runcast.hardware.shipped import card_of_size, shipped_device
from runcast.hardware.system import System

LOCAL = "local"
_SOURCE = "What this machine says of itself, and the catalogue's figures for such a processor."
# Virtual machines often hide the model. These are the series of a server and of a desktop, by their newest instruction.
_SERIES = {
    "amd": (
        ("avx_vnni", "EPYC 9005", "Ryzen 9 9000"),
        ("avx512f", "EPYC 9004", "Ryzen 9 7000"),
        ("avx2", "EPYC 7003", "Ryzen 9 5000"),
        ("", "Xeon E5-2600 v2", "Core i7-3000"),
    ),
    "x86": (
        ("amx_int8", "Xeon Platinum 8400", "Xeon Platinum 8400"),
        ("avx512_vnni", "Xeon Platinum 8200", "Core i7-11000"),
        ("avx512f", "Xeon Platinum 8100", "Xeon Platinum 8100"),
        ("avx_vnni", "Xeon 6700E", "Core i7-12000"),
        ("avx2", "Xeon E5-2600 v4", "Core i7-8000"),
        ("", "Xeon E5-2600 v2", "Core i7-3000"),
    ),
    "arm": (
        ("sve", "Neoverse N2", "Neoverse N2"),
        ("asimddp", "Neoverse N1", "Neoverse N1"),
        ("", "Cortex-A72", "Cortex-A72"),
    ),
    "riscv": (("", "P550", "P550"),),
}
_APPLE_IMPLEMENTER = "0x61:"


def cpu_in(system: System) -> Device:
    """The cores and the memory that the process may use."""
    entry = _entry_of(system)
    name, guesses = entry.name if entry else system.cpu.name, []
    if entry and entry.name == "gb10":
        name = "gb10-cpu"
    elif not is_known_cpu(name):
        name = _series_of(system)
        guesses.append(f'a processor of the kind {name}, as "{system.cpu.name}" is not listed')
    cores = min(system.usable_cores, most_cores(name) or system.usable_cores)
    title = entry.title if entry else system.cpu.name
    sheet: dict[str, Any] = {
        "name": LOCAL,
        "title": f"{title}, {cores} {'core' if cores == 1 else 'cores'} (this machine)",
        "source": _SOURCE,
        "cpu": name,
        "cpu_cores": cores,
        "mem_gb": system.memory_bytes / 2**30,
    }
    if system.cpu.model:  # only Linux lists the flags
        sheet["instructions"] = known_instructions(system.cpu.vector_instructions) or "none"
    if system.peak_clock_mhz >= 100:
        sheet["clock_mhz"] = system.peak_clock_mhz
    device = from_datasheet(sheet)
    return replace(device, assumptions=(*guesses, *device.assumptions))


def machine_in(system: System) -> Device:
    """Its GPU if the catalogue has it, and otherwise its CPU. A GPU keeps its name, and is also called local."""
    cpu, entry = cpu_in(system), _entry_of(system)
    if entry and entry.is_unified:
        memory_bytes = system.memory_bytes + system.set_aside_bytes
        guesses = []
        if entry.vendor == "apple" and entry.multiprocessors != system.gpu_cores:
            guesses.append(f"{entry.multiprocessors} GPU cores")
        return replace(
            entry,
            aliases=(LOCAL,),
            processor=cpu.processor,
            memory_bytes=memory_bytes,
            gpu_limit_bytes=min(system.gpu_limit_bytes, memory_bytes),
            assumptions=tuple(guesses),
        )
    if not system.nvidia_gpus:
        return cpu
    gpu = system.nvidia_gpus[0]
    card = shipped_device(gpu.name)
    if card and gpu.memory_bytes:
        card = card_of_size(card, gpu.memory_bytes / 2**30)
    if card is None:
        unknown = f"only the CPU, as no {gpu.name} of this size is listed (`runcast devices add` it, and use its name)"
        return replace(cpu, assumptions=(unknown, *cpu.assumptions))
    return replace(card, aliases=(LOCAL,))


def _entry_of(system: System) -> Device | None:
    """The entry of a board, or of a chip that has the CPU in it."""
    chip = system.cpu.name.removesuffix(" (Virtual)")
    board = re.sub(r" (Engineering Reference )?Developer Kit", "", system.board)
    module_gib = 2 ** math.ceil(math.log2(system.memory_bytes / 2**30))
    names = [f"{board} {module_gib}gb", board, f"{chip} {system.gpu_cores}c", chip]
    names += [gpu.name for gpu in system.nvidia_gpus]
    entries = (shipped_device(name) for name in names)
    return next((entry for entry in entries if entry and entry.processor), None)


def _series_of(system: System) -> str:
    cpu = system.cpu
    if cpu.model.startswith(_APPLE_IMPLEMENTER):  # Linux on a Mac
        return "Apple silicon"
    if cpu.architecture.startswith(("aarch", "arm")):
        kind = "arm"
    elif cpu.architecture.startswith("riscv"):
        kind = "riscv"
    else:
        kind = "amd" if "AMD" in cpu.model + cpu.name else "x86"
    # A system that lists no flags has at least those of the last ten years.
    instructions = known_instructions(cpu.vector_instructions) if cpu.model else ("avx2", "asimddp")
    server, desktop = next(names for flag, *names in _SERIES[kind] if not flag or flag in instructions)
    return server if re.search("EPYC|Xeon", cpu.name) else desktop
