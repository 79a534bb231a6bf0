"""Every device by name: those that ship, and those that the user added or calibrated."""

import csv
import json
import re
import tomllib
from dataclasses import asdict, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from runcast.base.errors import RuncastError, did_you_mean
from runcast.base.files.documents import check_format, read_json, validated
from runcast.base.files.home import home
from runcast.base.files.writing import StrPath, check_output, write_text
from runcast.hardware.datasheet import NAME, device_name, from_datasheet
from runcast.hardware.device import ARCHITECTURES, LINKS, Device

FORMAT, VERSION = "runcast-device", 2
_WIRING = (
    "link_devices",
    "bridge_bytes_per_second",
    "host_bytes_per_second",
    "node_devices",
    "network_bytes_per_second",
)

_BRANDS = re.compile(r"^((nvidia|geforce|tesla|amd|instinct|radeon|intel)[\W_]*)+")


@lru_cache(maxsize=2048)
def _key(name: str) -> str:
    """What is left of a name when case, spacing and brand are ignored."""
    return re.sub(r"[\W_]+", "", _BRANDS.sub("", name.strip().casefold())) or name


@cache
def shipped_devices() -> tuple[Device, ...]:
    folder = Path(__file__).parent
    sources = tomllib.loads((folder / "sources.toml").read_text("utf-8"))
    with (folder / "catalogue.csv").open(encoding="utf-8", newline="") as file:
        sheets = [from_datasheet(row) for row in csv.DictReader(file)]
    return tuple(replace(sheet, source=_cite(sheet.source.split(), sources)) for sheet in sheets)


def _cite(keys: list[str], sources: dict[str, str]) -> str:
    if "vendor" not in keys:
        keys = [*keys, "other"]
    return " ".join(sources[key] for key in keys)


@cache
def _shipped_by_key() -> dict[str, Device]:
    titled = {_key(device.title): device for device in shipped_devices()}
    return titled | {_key(name): device for device in shipped_devices() for name in (device.name, *device.aliases)}


def user_device_path(name: str) -> Path:
    return home() / "devices" / f"{device_name(name)}.json"


def _user_paths() -> list[Path]:
    return sorted((home() / "devices").glob("[!.]*.json"))


def all_devices() -> list[Device]:
    """A user's device hides a shipped one of the same name, which a later release may have added."""
    own = [load_device(path) for path in _user_paths()]
    taken = {_key(device.name) for device in own}
    return [device for device in shipped_devices() if _key(device.name) not in taken] + own


def find_device(name: str) -> Device:
    key = _key(name)
    # Going by file name first lets one damaged file leave the other devices usable.
    for path in _user_paths():
        if _key(path.stem) == key:
            return load_device(path)
    if key in _shipped_by_key():
        return _shipped_by_key()[key]
    if key == "local":
        raise RuncastError('"local" is this machine, which is not calibrated yet. Run `runcast calibrate` first.')
    devices = all_devices()
    for device in devices:
        if key and is_named(device, name):
            return device
    names = [device.name for device in devices]
    starting = [known for known in names if _key(known).startswith(key)][:3] if name.strip() else []
    hint = f" Did you mean {' or '.join(starting)}?" if starting else did_you_mean(name, names)
    raise RuncastError(f'unknown device "{name}".{hint} `runcast devices` lists them all.')


def check_new_name(name: str, *, overwrite: bool) -> Path:
    """Checks that a user's device may take this name, and gives the path where it would be saved."""
    if shipped := _shipped_by_key().get(_key(name)):
        raise RuncastError(f'"{name}" already names the built-in {shipped.name}. Choose another, such as my-{name}.')
    if _key(name) == "all":
        raise RuncastError('"all" stands for every device. Choose another name.')
    same = [path for path in _user_paths() if _key(path.stem) == _key(name)]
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
    return _key(name) in {_key(known) for known in (device.name, device.title, *device.aliases) if known}


def device_document(device: Device) -> dict[str, Any]:
    """Gives the content of a device's file.

    Only a device that states how it is wired needs version 2, so older releases go on reading the others.
    """
    blank = asdict(Device(name="", memory_bytes=0))
    figures = {key: value for key, value in asdict(device).items() if key not in _WIRING or value != blank[key]}
    return {"format": FORMAT, "version": 1 if figures.keys().isdisjoint(_WIRING) else VERSION, **figures}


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
    if not all(0 < figure < float("inf") for figure in figures) or not NAME.fullmatch(device.name):
        raise RuncastError(
            f"{damaged}: its name, link, architecture or a figure is impossible. Remove it or add it again."
        )
    return device
