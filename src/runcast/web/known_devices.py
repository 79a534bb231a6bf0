"""The devices that visitors can ask about: the server's own, and those shared with it."""

import threading
from collections.abc import Sequence
from typing import Any

from cachetools import LRUCache, cached

from runcast.base.errors import RuncastError, did_you_mean
from runcast.hardware.catalogue import all_devices, is_named, shipped_devices
from runcast.hardware.device import Device
from runcast.results.shared_devices import shared_device
from runcast.results.store.database import Database
from runcast.results.store.pool import shared_devices

_MAX_SHARED_DEVICES = 200


def known_devices(database: Database, *, own_devices: bool) -> list[Device]:
    """Without `own_devices`, those that the owner added or calibrated stay private."""
    devices = list(all_devices() if own_devices else shipped_devices())
    taken = {device.name for device in devices}
    files = shared_devices(database, limit=_MAX_SHARED_DEVICES)
    return devices + [_parsed(id, file) for id, file in files.items() if file["name"] not in taken]


@cached(LRUCache(_MAX_SHARED_DEVICES), key=lambda id, file: id, lock=threading.Lock())
def _parsed(id: str, file: Any) -> Device:
    """A shared device's id is the hash of its file."""
    return shared_device(file, "a shared device")


def device_named(name: str, devices: Sequence[Device]) -> Device:
    """A device's own name wins over another's alias."""
    for device in sorted(devices, key=lambda device: device.name != name):
        if is_named(device, name):
            return device
    raise RuncastError(f'unknown device "{name[:100]}".{did_you_mean(name[:100], (each.name for each in devices))}')
