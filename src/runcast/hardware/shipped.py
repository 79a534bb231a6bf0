"""The devices that ship, by their names."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from runcast.hardware.cpu_figures import model_keys
from runcast.hardware.datasheet import from_datasheet
from runcast.hardware.device import Device
from runcast.hardware.names import name_key
from runcast.hardware.tables import table_rows

_PERSONAL_TABLES = ("unified.csv", "personal_gpus.csv", "processors.csv")
RESERVED_SHARE = 0.1  # the most that ECC and the driver take of a card's size


@cache
def shipped_devices() -> tuple[Device, ...]:
    """The main table: the GPUs that PyTorch's and the serving engines' jobs are compared on."""
    return tuple(_device(row) for row in table_rows("catalogue.csv"))


@cache
def personal_devices() -> tuple[Device, ...]:
    """The machines with unified memory, the further GPUs, and the CPUs."""
    return tuple(_personal_device(name) for name in _personal_rows())


def shipped_device(name: str) -> Device | None:
    """The entry of this name. Only a name that the main table lacks has the other tables read."""
    key = name_key(name)
    if key in _main_by_key():
        return _main_by_key()[key]
    if key in _personal_names_by_key():
        return _personal_device(_personal_names_by_key()[key])
    return None


def card_of_size(card: Device, gib: float) -> Device | None:
    """This separate GPU if it has that much memory, or else its version that has."""
    stem = re.sub(r"-\d+gb$", "", card.name)
    for each in (card, shipped_device(f"{stem}-{round(gib)}gb"), shipped_device(stem)):
        if each is not None and abs(1 - each.memory_bytes / (gib * 2**30)) <= RESERVED_SHARE:
            return each
    return None


@cache
def _main_by_key() -> dict[str, Device]:
    devices = shipped_devices()
    titled = {name_key(device.title): device for device in devices}
    return titled | {name_key(name): device for device in devices for name in (device.name, *device.aliases)}


@cache
def _personal_rows() -> dict[str, Mapping[str, str]]:
    return {row["name"]: row for table in _PERSONAL_TABLES for row in table_rows(table)}


@cache
def _personal_names_by_key() -> dict[str, str]:
    return {key: name for name, row in _personal_rows().items() for key in model_keys(row)}


@cache
def _personal_device(name: str) -> Device:
    return _device(_personal_rows()[name])


def _device(row: Mapping[str, str]) -> Device:
    keys = row["source"].split()
    if "vendor" not in keys:
        keys.append("other")
    return replace(from_datasheet(row), source=" ".join(_sources()[key] for key in keys))


@cache
def _sources() -> dict[str, str]:
    return tomllib.loads((Path(__file__).parent / "sources.toml").read_text("utf-8"))
