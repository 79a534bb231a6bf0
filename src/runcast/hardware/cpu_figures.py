"""Fill in a CPU's figures from its name, and make a processor and a device of them."""

import math
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from runcast.base.errors import RuncastError
from runcast.hardware.core_designs import DESIGNS, INSTRUCTIONS
from runcast.hardware.device import LINKS, Device
from runcast.hardware.names import name_key, plain_name
from runcast.hardware.processor import Cores, Processor
from runcast.hardware.tables import table_rows

_TEXTS = ("name", "title", "segment", "cpu_design", "efficiency_design")
_NUMBERS = ("cpu_cores", "cpu_clock_mhz", "efficiency_cores", "efficiency_clock_mhz", "l3_mb", "chiplets")
_RATES = ("fabric_gb_s", "mem_bw_gb_s")
_X86_SHARE_OF_PEAK_CLOCK = 0.9  # with all cores busy; Arm's cores hold theirs
_USUAL_CLOCK_MHZ = 3000
_USUAL_L3_MB_PER_CORE = 2
_READ_SHARE_OF_BANDWIDTH = 0.85
_AMX_BF16_FLOPS_PER_CYCLE = 1024


def model_keys(row: Mapping[str, str]) -> set[str]:
    """The keys of all the names of a row's processor, with short ones such as i9-13900k, 13900k and 7950x."""
    name = row["name"]
    names = [name, row["title"], *row.get("aliases", "").split()]
    if name.startswith(("core-", "ryzen-")):
        names.append(name.removeprefix("core-"))
        if number := re.search(r"-(\d{3,5}[a-z]\w*)$", name):
            names += [number[1], f"{name.split('-')[0]} {number[1]}"]
        if name.endswith(("k", "400")):  # the same without graphics
            names += [f"{each}f" for each in names]
    if name.startswith("xeon-"):
        names.append(re.sub(r"platinum|gold", "", name))
    return {name_key(each) for each in names}


@cache
def _models_by_key() -> dict[str, Mapping[str, str]]:
    rows = table_rows("processors.csv")
    # A chip's bare name is its largest size, which comes first.
    chips = {key: row for row in reversed(table_rows("unified.csv")) for key in model_keys(row)}
    return chips | {key: row for row in rows for key in model_keys(row)}


def _known_model(cpu: str) -> Mapping[str, str] | None:
    exact = next((row for row in table_rows("processors.csv") if row["name"] == cpu), None)
    return exact or _models_by_key().get(name_key(cpu))


def usual_member(cpu: str) -> str | None:
    """The listed processor that stands for the family of one that is not listed."""
    words = re.sub(r"[\s_-]+", " ", plain_name(cpu))
    families = table_rows("cpu_families.csv")
    return next((row["usual_member"] for row in families if re.search(row["pattern"], words)), None)


def is_known_cpu(cpu: str) -> bool:
    return _known_model(cpu) is not None or usual_member(cpu) is not None


def most_cores(cpu: str) -> int | None:
    """Those of a listed processor that is never in a machine with another."""
    model = _known_model(cpu)
    return int(model["cpu_cores"]) if model and model["segment"] != "datacentre" else None


def with_known_figures(cpu: str, stated: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Adds what the processor's name tells to the stated figures. Also gives what was assumed."""
    assumptions: list[str] = []
    known: dict[str, Any] = {}
    is_listed = False
    if model := _known_model(cpu) if cpu else None:
        known, is_listed = _figures_of(model), True
    elif member := usual_member(cpu) if cpu else None:
        known = _figures_of(_known_model(member) or {})
        assumptions.append(f"the cores and caches of {member}, which is of the same family")
    elif "cpu_design" not in stated:
        cause = f'unknown cpu "{cpu[:100]}"' if cpu else "cpu is missing"
        raise RuncastError(
            f'{cause}. Name a processor, such as "AMD Ryzen 9 7950X", or give the nearest cpu_design of '
            f"{', '.join(DESIGNS)}."
        )
    if not is_listed and "cpu_cores" not in stated:
        raise RuncastError("cpu_cores is missing, and the processor is not listed. Give its physical cores.")
    if known:
        known = _with_cores(known, round(stated.get("cpu_cores", known["cpu_cores"])), is_listed, assumptions)
    figures = known | dict(stated)
    if "cpu_clock_mhz" not in stated:
        _assume_clock(figures, is_listed, assumptions)
    if "l3_mb" not in figures:
        figures["l3_mb"] = _USUAL_L3_MB_PER_CORE * figures["cpu_cores"]
        assumptions.append(f"l3_mb = {figures['l3_mb']:g}")
    _settle_bandwidth(figures, stated, assumptions)
    return figures, assumptions


def _figures_of(row: Mapping[str, str]) -> dict[str, Any]:
    numbers = {key: float(row[key]) for key in (*_NUMBERS, *_RATES) if key in row}
    return {key: row[key] for key in _TEXTS if key in row} | numbers


def _with_cores(socket: dict[str, Any], cores: int, is_listed: bool, assumptions: list[str]) -> dict[str, Any]:
    """The figures of a slice of a processor, of a relative with other cores, or of several sockets."""
    figures = socket | {"cpu_cores": cores}
    share = cores / socket["cpu_cores"]
    if share == 1:
        return figures
    if is_listed and share > 1:
        if socket["segment"] != "datacentre":
            raise RuncastError(
                f"{socket['name']} has {socket['cpu_cores']:g} cores, not {cores}. Count physical cores, not threads."
            )
        sockets = math.ceil(share)
        figures["mem_bw_gb_s"] *= sockets
        figures["l3_mb"] *= sockets
        assumptions.append(f"{sockets} sockets")
    if "chiplets" in socket:
        used = math.ceil(share * socket["chiplets"]) / socket["chiplets"]
        figures["fabric_gb_s"] = socket["fabric_gb_s"] * used
        figures["l3_mb"] = socket["l3_mb"] * used
    if "efficiency_cores" in socket:
        figures["efficiency_cores"] = max(0, cores - (socket["cpu_cores"] - socket["efficiency_cores"]))
    return figures


def _assume_clock(figures: dict[str, Any], is_listed: bool, assumptions: list[str]) -> None:
    """Sets the clock that all cores hold. `clock_mhz` is the peak of one."""
    peak = figures.get("clock_mhz")
    if peak is None and is_listed:
        return
    if peak is None:
        clock = figures.get("cpu_clock_mhz", _USUAL_CLOCK_MHZ)
    elif is_listed:
        clock = min(peak, figures["cpu_clock_mhz"])
    else:
        is_x86 = DESIGNS[figures["cpu_design"]].instruction_set == "x86"
        clock = round(peak * _X86_SHARE_OF_PEAK_CLOCK) if is_x86 else peak
    figures["cpu_clock_mhz"] = clock
    assumptions.append(f"{clock:,.0f} MHz with all cores busy")


def _settle_bandwidth(figures: dict[str, Any], stated: Mapping[str, Any], assumptions: list[str]) -> None:
    """A measured rate overrules any limit that was only assumed."""
    read = figures.get("read_gb_s", 0)
    if "fabric_gb_s" not in stated and read > figures.get("fabric_gb_s", math.inf):
        del figures["fabric_gb_s"]
    if "mem_bw_gb_s" in stated:
        if read > stated["mem_bw_gb_s"]:
            raise RuncastError("read_gb_s is above mem_bw_gb_s. Measure it on a buffer far larger than the caches.")
        return
    if read > figures.get("mem_bw_gb_s", 0):
        figures["mem_bw_gb_s"] = round(read / _READ_SHARE_OF_BANDWIDTH, 1)
    if "mem_bw_gb_s" not in figures:
        raise RuncastError("mem_bw_gb_s is missing. It is the memory's MT/s times its channels' bytes, over 1,000.")
    assumptions.append(f"mem_bw_gb_s = {figures['mem_bw_gb_s']:g}")


def processor_from(figures: Mapping[str, Any]) -> Processor:
    """Takes the figures that `with_known_figures` gives."""
    design = DESIGNS[figures["cpu_design"]]
    instructions = figures.get("instructions", design.instructions)
    if foreign := [flag for flag in instructions if flag not in INSTRUCTIONS[design.instruction_set]]:
        raise RuncastError(f"{figures['cpu_design']} is an {design.instruction_set} core, so it has no {foreign[0]}.")
    small_count = round(figures.get("efficiency_cores", 0))
    if small_count >= figures["cpu_cores"]:
        raise RuncastError("efficiency_cores are counted in cpu_cores, so they must be fewer.")
    clock = figures["cpu_clock_mhz"]
    cores = [_cores(figures["cpu_design"], round(figures["cpu_cores"]) - small_count, clock)]
    if small_count:
        if "efficiency_design" not in figures or "efficiency_clock_mhz" not in figures:
            raise RuncastError("efficiency_cores needs efficiency_design and efficiency_clock_mhz.")
        cores.append(_cores(figures["efficiency_design"], small_count, min(clock, figures["efficiency_clock_mhz"])))
    fabric = figures.get("fabric_gb_s", math.inf)
    return Processor(
        instruction_set=design.instruction_set,
        cores=tuple(cores),
        instructions=instructions,
        cache_bytes=round(figures["l3_mb"] * 2**20),
        fabric_bytes_per_second=fabric * 1e9 if fabric < figures["mem_bw_gb_s"] else 0.0,
        read_bytes_per_second=figures.get("read_gb_s", 0) * 1e9,
    )


def _cores(design: str, count: int, clock_mhz: float) -> Cores:
    return Cores(design=design, count=count, clock_mhz=clock_mhz, vector_bits=DESIGNS[design].vector_bits)


def cpu_device(processor: Processor, memory_bytes: int, memory_bytes_per_second: float) -> Device:
    """A device of this processor alone, yet without a name."""
    return Device(
        name="",
        architecture="cpu",
        processor=processor,
        memory_bytes=memory_bytes,
        memory_bytes_per_second=memory_bytes_per_second,
        memory_kind="ddr",
        flops_per_second=_peaks(processor),
        multiprocessors=processor.core_count,
        clock_mhz=processor.cores[0].clock_mhz,
        l2_bytes=processor.cache_bytes,
        link="ethernet",
        link_bytes_per_second=LINKS["ethernet"],
        node_devices=1,
    )


def _peaks(processor: Processor) -> dict[str, float]:
    """A type without instructions of its own is widened to fp32, and has that peak."""
    has = set(processor.instructions)
    cycles = sum(cores.count * cores.clock_mhz * 1e6 for cores in processor.cores)
    fp32 = sum(cores.count * cores.clock_mhz * 1e6 * 2 * cores.vector_bits / 32 for cores in processor.cores)
    peaks = {"fp32": fp32, "fp16": fp32, "bf16": fp32, "int8": fp32, "fp64": fp32 / 2}
    if "asimddp" in has:  # these cores all have half-precision arithmetic too
        peaks["fp16"] = 2 * fp32
    if has & {"avx512_bf16", "bf16"}:
        peaks["bf16"] = 2 * fp32
    if "amx_int8" in has:
        peaks["bf16"] = cycles * _AMX_BF16_FLOPS_PER_CYCLE
        peaks["int8"] = 2 * peaks["bf16"]
    elif "i8mm" in has:
        peaks["int8"] = 8 * fp32
    elif has & {"avx_vnni", "avx512_vnni", "asimddp"}:
        peaks["int8"] = 4 * fp32
    elif "avx2" in has:
        peaks["int8"] = 2 * fp32
    return peaks
