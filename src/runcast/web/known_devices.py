"""The devices that visitors can ask about: the server's own, and those shared with it."""

import threading
from collections.abc import Sequence
from typing import Any

from cachetools import LRUCache, cached

from runcast.base.errors import RuncastError, did_you_mean
from runcast.hardware.catalogue import is_named, listed_devices
from runcast.hardware.device import Device
from runcast.hardware.machines import built_in_device, machine_named
from runcast.hardware.names import name_key
from runcast.hardware.shipped import personal_devices, shipped_device, shipped_devices
from runcast.results.shared_devices import shared_device
from runcast.results.store.database import Database
from runcast.results.store.pool import shared_devices

_MAX_SHARED_DEVICES = 200


def known_devices(database: Database, *, own_devices: bool) -> list[Device]:
    """Without `own_devices`, those that the owner added or calibrated stay private."""
    devices = listed_devices() if own_devices else [*shipped_devices(), *personal_devices()]
    taken = {device.name for device in devices}
    files = shared_devices(database, limit=_MAX_SHARED_DEVICES)
    free = {id: file for id, file in files.items() if file["name"] not in taken and not built_in_device(file["name"])}
    return devices + [_parsed(id, file) for id, file in free.items()]


@cached(LRUCache(_MAX_SHARED_DEVICES), key=lambda id, file: id, lock=threading.Lock())
def _parsed(id: str, file: Any) -> Device:
    """A shared device's id is the hash of its file."""
    return shared_device(file, "a shared device")


def device_named(name: str, devices: Sequence[Device]) -> Device:
    """It takes suffixes, as in m4-pro-48gb. The server's machine is never described: "local" is only a calibration."""
    if device := machine_named(name, lambda entry: _entry_named(entry, devices)):
        return device
    raise RuncastError(f'unknown device "{name[:100]}".{did_you_mean(name[:100], (each.name for each in devices))}')


def _entry_named(name: str, devices: Sequence[Device]) -> Device | None:
    """A device's own name wins over another's alias."""
    key = name_key(name)
    if alike := [device for device in devices if name_key(device.name) == key]:
        return min(alike, key=lambda device: device.name != name)
    return shipped_device(name) or next((device for device in devices if is_named(device, name)), None)
