"""`nvidia-smi`, answered from the catalogue. The GPUs are idle and empty."""

import sys
from collections.abc import Callable
from time import strftime
from typing import NoReturn

from runcast.sources.emulation.commands.gpu_counts import Launch
from runcast.sources.emulation.commands.options import split_options

DRIVER_VERSION, CUDA_VERSION = "580.65.06", "13.0"
_SWITCHES = ("L", "list-gpus", "q", "query", "a", "x", "xml-format", "version", "h", "help")
_UNITS = {"memory": "MiB", "utilization": "%", "power": "W"}
_SYNONYMS = {"gpu_name": "name", "gpu_uuid": "uuid", "gpu_bus_id": "pci.bus_id"}


def uuid_of(index: int) -> str:
    return f"GPU-00000000-0000-0000-0000-{index:012d}"


def bus_id_of(index: int) -> str:
    return f"00000000:{index + 1:02X}:00.0"


def nvidia_smi(launch: Launch, words: list[str]) -> NoReturn:
    options, rest = split_options(words, _SWITCHES, {"i": "id", "L": "list-gpus"})
    indices = list(range(launch.count().node_gpus))
    if chosen := options.get("id"):
        indices = [at for at in indices if {str(at), uuid_of(at), bus_id_of(at)} & set(chosen.split(","))]
    if not indices:
        print("No devices were found")
        sys.exit(6)
    if "query-gpu" in options:
        _print_csv(launch, options, indices)
    elif "list-gpus" in options:
        print(*(f"GPU {at}: {launch.fact('name')} (UUID: {uuid_of(at)})" for at in indices), sep="\n")
    elif not rest and not any(name.startswith("query-") for name in options):  # no process and no link is listed
        _print_summary(launch, indices)
    sys.exit(0)


def _value(launch: Launch, field: str, index: int) -> object:
    answers: dict[str, Callable[[], object]] = {
        "index": lambda: index,
        "count": lambda: launch.count().node_gpus,
        "name": lambda: launch.fact("name"),
        "uuid": lambda: uuid_of(index),
        "pci.bus_id": lambda: bus_id_of(index),
        "driver_version": lambda: DRIVER_VERSION,
        "compute_cap": lambda: f"{launch.fact('major')}.{launch.fact('minor')}",
        "timestamp": lambda: strftime("%Y/%m/%d %H:%M:%S.000"),
        **dict.fromkeys(("memory.total", "memory.free"), lambda: int(launch.fact("total_memory")) // 2**20),
        **dict.fromkeys(("memory.used", "memory.reserved", "utilization.gpu", "utilization.memory"), lambda: 0),
        **dict.fromkeys(("temperature.gpu", "power.draw", "power.limit", "fan.speed"), lambda: 0),
    }
    return answers[field]() if field in answers else None


def _print_csv(launch: Launch, options: dict[str, str], indices: list[int]) -> None:
    fields = [_SYNONYMS.get(name, name) for name in options["query-gpu"].replace(" ", "").split(",")]
    units = [_UNITS.get(field.partition(".")[0]) for field in fields]
    form = options.get("format", "").replace(" ", "").split(",")
    if "noheader" not in form:
        print(", ".join(f"{field} [{unit}]" if unit else field for field, unit in zip(fields, units, strict=True)))
    for index in indices:
        cells = []
        for field, unit in zip(fields, units, strict=True):
            value = _value(launch, field, index)
            suffix = f" {unit}" if unit and "nounits" not in form else ""
            cells.append("[N/A]" if value is None else f"{value}{suffix}")
        print(", ".join(cells))


def _print_summary(launch: Launch, indices: list[int]) -> None:
    name, mebibytes = _value(launch, "name", 0), _value(launch, "memory.total", 0)
    rows = [
        f"NVIDIA-SMI {DRIVER_VERSION}    Driver Version: {DRIVER_VERSION}    CUDA Version: {CUDA_VERSION}",
        f"GPU  {'Name':<32}{'Bus-Id':<18}Memory-Usage",
        *(f"{at:>3}  {name:<32}{bus_id_of(at):<18}0MiB / {mebibytes}MiB" for at in indices),
    ]
    border = f"+{'-' * 78}+"
    print(border, *(f"| {row:<76} |" for row in rows), border, sep="\n")
