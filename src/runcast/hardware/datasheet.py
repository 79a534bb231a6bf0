"""Turn datasheet figures, from the catalogue or a user's TOML file, into a device."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from runcast.base.errors import RuncastError, did_you_mean
from runcast.base.files.documents import read_toml
from runcast.base.files.tables import column_name, parse_number
from runcast.base.files.writing import StrPath
from runcast.hardware.device import ARCHITECTURES, LINKS, Device

DTYPES = ("fp32", "fp32_matrix", "tf32", "fp16", "bf16", "fp8", "fp4", "int8", "fp64")

# Key -> (unit, least, most). The ranges are wide, and catch a figure given in the wrong unit.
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
}
_CHOICES = {
    "architecture": tuple(ARCHITECTURES),
    "segment": ("datacentre", "workstation", "consumer"),
    "mem_kind": ("hbm", "gddr", "gddr-ecc", "lpddr"),
    "link": tuple(LINKS),
}
_KEYS = ("name", "title", "aliases", "source", *_CHOICES, *_NUMBERS)
_OTHER_NAMES = {"device": "name", "memory_gb": "mem_gb", "bandwidth_gb_s": "mem_bw_gb_s", "int8_tops": "int8_tflops"}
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
    sheet = _known_keys(entries)
    for key in ("name", "mem_gb", "mem_bw_gb_s", "fp32_tflops"):
        if key not in sheet:
            raise RuncastError(f"{key} is missing. A device needs name, mem_gb, mem_bw_gb_s and fp32_tflops.")
    figures = {key: _number(key, value) for key, value in sheet.items() if key in _NUMBERS}
    chosen = {key: _choice(key, value) for key, value in sheet.items() if key in _CHOICES}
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
        name=device_name(_text("name", sheet["name"])),
        title=_text("title", sheet.get("title", "")),
        aliases=_aliases(sheet.get("aliases", ())),
        source=_text("source", sheet.get("source", "")),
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


def _aliases(value: object) -> tuple[str, ...]:
    names: Iterable[object] = value if isinstance(value, list | tuple) else _text("aliases", value).split()
    return tuple(device_name(_text("each alias", name)) for name in names)
