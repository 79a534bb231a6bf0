"""Devices on their way to a pool and back."""

from dataclasses import replace
from typing import Any

from runcast.base.errors import RuncastError, describe
from runcast.hardware import catalogue
from runcast.hardware.datasheet import device_name
from runcast.hardware.device import Device
from runcast.hardware.machines import built_in_device
from runcast.results.benchmark_record import content_id
from runcast.step.costs.calibrated.stored import calibration_of, measured_on, portable_name


def for_sharing(own_name: str, shared_name: str | None) -> dict[str, Any]:
    """The file of one of the user's devices, under the name that others will know it by."""
    device = catalogue.find_device(own_name)
    if shared_name is None and device.name == "local" and device.calibration is not None:
        shared_name = portable_name(device.title, calibration_of(device).machine[0])
    document = catalogue.device_document(replace(device, name=device_name(shared_name or device.name), aliases=()))
    shared_device(document, own_name)
    return document


def shared_device(document: Any, source: str) -> Device:
    """Someone else's device must never stand in for this machine, or for one that ships."""
    device = catalogue.parse_device(document, source)
    try:
        content_id(document)
    except ValueError as error:
        raise RuncastError(f"{source} is a damaged device file ({describe(error)}).") from None
    if device.calibration is not None:
        measured_on(device)
    taken = built_in_device(device.name) is not None
    if taken or catalogue.is_named(device, "local") or device.aliases or device.name != device_name(device.name):
        raise RuncastError(f'a shared device needs a name of its own and no aliases, so "{device.name}" will not do.')
    return device


def install(document: Any, *, overwrite: bool) -> str | None:
    """Gives the device's name, or None if the user already has exactly this device."""
    device = shared_device(document, "a pulled device")
    path = catalogue.user_device_path(device.name)
    if path.exists() and catalogue.device_document(catalogue.load_device(path)) == catalogue.device_document(device):
        return None
    catalogue.save_device(device, overwrite=overwrite)
    return device.name
