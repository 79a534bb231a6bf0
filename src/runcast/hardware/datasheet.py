"""Turn datasheet figures, from the catalogue or a user's TOML file, into a device."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from runcast.base.errors import RuncastError, did_you_mean
from runcast.base.files.documents import read_toml
from runcast.base.files.tables import column_name, parse_number
from runcast.base.files.writing import StrPath
from runcast.hardware.core_designs import DESIGNS, read_instructions
from runcast.hardware.cpu_figures import cpu_device, processor_from, with_known_figures
from runcast.hardware.device import ARCHITECTURES, LINKS, Device
from runcast.hardware.processor import Processor

DTYPES = ("fp32", "fp32_matrix", "tf32", "fp16", "bf16", "fp8", "fp4", "int8", "fp64")

# Key -> (unit, least, most). The ranges are wide, and catch a figure given in the wrong unit.
_CPU_NUMBERS = {
    "cpu_cores": ("cores", 1, 4096),
    "cpu_clock_mhz": ("MHz", 100, 10000),
    "efficiency_cores": ("cores", 0, 4096),
    "efficiency_clock_mhz": ("MHz", 100, 10000),
    "l3_mb": ("MiB", 0.1, 16384),
    "chiplets": ("chiplets", 1, 256),
    "fabric_gb_s": ("GB/s", 1, 1e5),
    "read_gb_s": ("GB/s", 0.5, 1e5),
    "gpu_mem_gb": ("GiB", 0.1, 16384),
}
_NUMBERS = {
    "mem_gb": ("GiB", 0.1, 16384),
    "mem_bw_gb_s": ("GB/s", 10, 1e6),
    "sm_count": ("multiprocessors", 1, 4096),
    "clock_mhz": ("MHz", 100, 10000),
    "l2_mb": ("MiB", 0.1, 16384),
    "power_w": ("W", 1, 20000),
    "link_gb_s": ("GB/s", 0.1, 1e5),
    "link_devices": ("devices", 1, 65536),
    "bridge_gb_s": ("GB/s", 0.1, 1e5),
    "host_link_gb_s": ("GB/s", 0.1, 1e5),
    "node_devices": ("devices", 1, 65536),
    "network_gb_s": ("GB/s", 0.01, 1e5),
    **{f"{dtype}_tflops": ("TFLOPS", 0.001, 1e6) for dtype in DTYPES},
    **_CPU_NUMBERS,
}
_CHOICES = {
    "architecture": tuple(ARCHITECTURES),
    "segment": ("datacentre", "workstation", "consumer", "laptop", "board"),
    "mem_kind": ("hbm", "gddr", "gddr-ecc", "lpddr", "ddr"),
    "link": tuple(LINKS),
    "cpu_design": tuple(DESIGNS),
    "efficiency_design": tuple(DESIGNS),
}
_KEYS = ("name", "title", "aliases", "source", "cpu", "instructions", *_CHOICES, *_NUMBERS)
_CPU_KEYS = ("cpu", "instructions", "cpu_design", "efficiency_design", *_CPU_NUMBERS)
_GPU_KEYS = ("sm_count", "gpu_mem_gb", *(f"{dtype}_tflops" for dtype in DTYPES))
_COUNTS = ("cpu_cores", "efficiency_cores", "chiplets")
_OTHER_NAMES = {
    "gpu_cores": "sm_count",
    "processor": "cpu",
    "device": "name",
    "memory_gb": "mem_gb",
    "bandwidth_gb_s": "mem_bw_gb_s",
    "int8_tops": "int8_tflops",
}
NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,79}")
_ASSUMED_CLOCK_MHZ = 1800
_ASSUMED_FLOPS_PER_CYCLE = 256  # of one multiprocessor: 128 lanes that each multiply and add


def device_name(text: str) -> str:
    """A name as it is stored and shown: lower case, with hyphens."""
    name = re.sub(r"[\s_]+", "-", text.strip().lower())
    if not NAME.fullmatch(name) or name.endswith("."):
        raise RuncastError(f'"{text[:100]}" cannot name a device. Use up to 80 letters, digits, hyphens and points.')
    return name


def read_datasheet(path: StrPath) -> Device:
    document = read_toml(path)
    if len(document) == 1 and isinstance(inner := next(iter(document.values())), dict):
        document = inner  # everything under one heading, such as [device]
    try:
        return from_datasheet(document)
    except RuncastError as error:
        raise RuncastError(f"{path}: {error}") from None


def from_datasheet(entries: Mapping[str, Any]) -> Device:
    """A sheet describes a GPU, a CPU, or both of them on one memory."""
    sheet = _known_keys(entries)
    figures = {key: _number(key, value) for key, value in sheet.items() if key in _NUMBERS}
    chosen = {key: _choice(key, value) for key, value in sheet.items() if key in _CHOICES}
    has_cpu = chosen.get("architecture") == "cpu" or any(key in sheet for key in _CPU_KEYS)
    has_gpu = chosen.get("architecture", "cpu") != "cpu" or any(key in sheet for key in _GPU_KEYS)
    if not has_cpu:
        device = _gpu(sheet, figures, chosen)
    elif has_gpu:
        device = _unified(sheet, figures, chosen)
    else:
        device = _cpu(sheet, figures, chosen)
    return replace(
        device,
        name=device_name(_text("name", sheet["name"])),
        title=_text("title", sheet.get("title", "")),
        aliases=_aliases(sheet.get("aliases", ())),
        source=_text("source", sheet.get("source", "")),
    )


def _processor(sheet: Mapping[str, Any], stated: dict[str, Any]) -> tuple[Processor, dict[str, Any], list[str]]:
    """Gives the CPU, all its figures, and those among them that were assumed."""
    if "instructions" in sheet:
        stated["instructions"] = read_instructions(_words("instructions", sheet["instructions"]))
    figures, assumptions = with_known_figures(_text("cpu", sheet.get("cpu", "")), stated)
    return processor_from(figures), figures, assumptions


def _cpu(sheet: Mapping[str, Any], stated: dict[str, float], chosen: dict[str, str]) -> Device:
    for key in ("name", "mem_gb"):
        if key not in sheet:
            raise RuncastError(f"{key} is missing. A CPU needs name, mem_gb, and cpu or cpu_design.")
    processor, figures, assumptions = _processor(sheet, {**stated, **chosen})
    return replace(
        cpu_device(processor, round(figures["mem_gb"] * 2**30), figures["mem_bw_gb_s"] * 1e9),
        segment=figures.get("segment", "consumer"),
        memory_kind=chosen.get("mem_kind", "ddr"),
        power_watts=figures.get("power_w", 0.0),
        assumptions=tuple(assumptions),
    )


def _unified(sheet: Mapping[str, Any], figures: dict[str, float], chosen: dict[str, str]) -> Device:
    if chosen.get("architecture") == "cpu":
        raise RuncastError(
            "a CPU's peaks follow from its cores. Leave the GPU's figures out, or name its architecture."
        )
    stated = {key: value for key, value in {**figures, **chosen}.items() if key != "clock_mhz"}  # that is the GPU's
    usual = {"mem_kind": "lpddr", "link": "pcie4", "segment": "consumer"}
    gpu = _gpu(sheet, {"node_devices": 1, **figures}, usual | chosen)
    if figures.get("gpu_mem_gb", 0) > figures["mem_gb"]:
        raise RuncastError("gpu_mem_gb is the GPU's share of mem_gb, so it cannot be more than that.")
    processor, _, assumptions = _processor(sheet, stated)
    return replace(
        gpu,
        processor=processor,
        gpu_limit_bytes=round(figures.get("gpu_mem_gb", 0) * 2**30),
        assumptions=(*gpu.assumptions, *assumptions),
    )


def _gpu(sheet: Mapping[str, Any], figures: dict[str, float], chosen: dict[str, str]) -> Device:
    for key in ("name", "mem_gb", "mem_bw_gb_s", "fp32_tflops"):
        if key not in sheet:
            raise RuncastError(
                f"{key} is missing. A GPU needs name, mem_gb, mem_bw_gb_s and fp32_tflops. "
                "A CPU needs name, mem_gb and cpu."
            )
    peaks = {dtype: figures[f"{dtype}_tflops"] * 1e12 for dtype in DTYPES if f"{dtype}_tflops" in figures}
    assumptions = []

    def assume(values: dict[str, Any], key: str, value: Any) -> Any:
        if key not in values:
            values[key] = value
            assumptions.append(f"{key} = {value}")
        return values[key]

    if "bf16" in peaks:
        peaks["fp16"] = assume(figures, "fp16_tflops", figures["bf16_tflops"]) * 1e12
    if "fp8" in peaks and chosen.get("architecture") in ("blackwell", "blackwell-rtx", "cdna4"):
        peaks.setdefault("fp4", 2 * peaks["fp8"])
    lane_mhz = peaks["fp32"] / _ASSUMED_FLOPS_PER_CYCLE / 1e6
    count = assume(figures, "sm_count", max(1, round(lane_mhz / figures.get("clock_mhz", _ASSUMED_CLOCK_MHZ))))
    link = assume(chosen, "link", "nvlink" if figures.get("link_gb_s", 0) > 128 else "pcie4")
    if "power_w" not in figures:
        assumptions.append("a typical power limit")
    return Device(
        name="",
        architecture=assume(chosen, "architecture", "unknown"),
        segment=chosen.get("segment", "datacentre"),
        memory_bytes=round(figures["mem_gb"] * 2**30),
        memory_bytes_per_second=figures["mem_bw_gb_s"] * 1e9,
        memory_kind=assume(chosen, "mem_kind", "hbm" if figures["mem_bw_gb_s"] > 1800 else "gddr"),
        flops_per_second=peaks,
        multiprocessors=round(count),
        clock_mhz=assume(figures, "clock_mhz", round(lane_mhz / count) or 1),
        l2_bytes=round(assume(figures, "l2_mb", 32) * 2**20),
        power_watts=figures.get("power_w", 0.0),
        link=link,
        link_bytes_per_second=figures.get("link_gb_s", 0) * 1e9 or LINKS[link],
        link_devices=round(figures.get("link_devices", 0)),
        bridge_bytes_per_second=figures.get("bridge_gb_s", 0) * 1e9,
        host_bytes_per_second=figures.get("host_link_gb_s", 0) * 1e9,
        node_devices=round(figures.get("node_devices", 8)),
        network_bytes_per_second=figures.get("network_gb_s", 0) * 1e9,
        assumptions=tuple(assumptions),
    )


def _known_keys(entries: Mapping[str, Any]) -> dict[str, Any]:
    sheet: dict[str, Any] = {}
    for written, value in entries.items():
        key = written if written in _KEYS else _OTHER_NAMES.get(column_name(written), column_name(written))
        if key not in _KEYS:
            raise RuncastError(f'unknown key "{written}".{did_you_mean(key, _KEYS)} The keys: {", ".join(_KEYS)}.')
        if key in sheet:
            raise RuncastError(f"{key} is given twice. Remove one.")
        if value != "":
            sheet[key] = value
    return sheet


def _number(key: str, value: object) -> float:
    unit, least, most = _NUMBERS[key]
    if isinstance(value, str):
        try:
            value = parse_number(re.sub(rf"(?i)\s*({unit}|{unit.replace('i', '')})\s*$", "", value))
        except RuncastError as error:
            raise RuncastError(f"{key} (in {unit}): {error}") from None
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise RuncastError(f"{key} must be a number from {least:g} to {most:,.0f}, in {unit}, not {value!r}.")
    if key in _COUNTS and value != round(value):
        raise RuncastError(f"{key} must be a whole number, not {value!r}.")
    return value


def _choice(key: str, value: object) -> str:
    text = re.sub(r"[\s_]+", "-", str(value).strip().lower()).replace("datacenter", "datacentre")
    if text not in _CHOICES[key]:
        raise RuncastError(f'unknown {key} "{value}". Choose the nearest of {", ".join(_CHOICES[key])}.')
    return text


def _text(key: str, value: object) -> str:
    if not isinstance(value, str):
        raise RuncastError(f"{key} must be text in quotes, not {value!r}.")
    return value.strip()


def _words(key: str, value: object) -> list[str]:
    """Takes a list, or text with spaces between the words."""
    words: Iterable[object] = value if isinstance(value, list | tuple) else _text(key, value).split()
    return [_text(f"each of the {key}", word) for word in words]


def _aliases(value: object) -> tuple[str, ...]:
    return tuple(device_name(name) for name in _words("aliases", value))
