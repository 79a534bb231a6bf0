"""Figures for the API and the accuracy page: presets only, of bounded size, one at a time."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any

from runcast.base.errors import RuncastError, did_you_mean
from runcast.hardware.catalogue import all_devices, device_document, is_named, shipped_devices
from runcast.hardware.device import Device
from runcast.results.benchmark_record import content_id
from runcast.results.matching import stated_options
from runcast.results.selection import name_key
from runcast.results.shared_devices import shared_device
from runcast.results.store.database import Database
from runcast.results.store.pool import shared_devices
from runcast.trace.workload_options import Options

LIMITS = {"batch": 4096, "seq": 131_072, "new_tokens": 8192, "image_size": 2048, "lora_rank": 1024}
MAX_TOKENS = 2**20

_MAX_SHARED_DEVICES = 200
_REMEMBERED = 4096

# A preset, its workload options, a device and an engine. What it gives has the fields of `Forecast`.
Predict = Callable[[str, dict[str, Any], Device, str], Any]


@dataclass(frozen=True, slots=True)
class Forecast:
    seconds: float
    low_seconds: float
    high_seconds: float
    peak_memory_bytes: int
    fits: bool
    prefill_seconds: float | None
    decode_step_seconds: float | None
    notes: Sequence[str]


def check_sizes(options: Mapping[str, Any]) -> None:
    sizes = {name: options.get(name) or 1 for name in LIMITS}
    if isinstance(lengths := sizes["seq"], list):
        sizes |= {"seq": max(lengths), "batch": len(lengths)}
    for name, limit in LIMITS.items():
        if sizes[name] > limit:
            raise RuncastError(f"{name} is over this server's limit of {limit:,}. Run the command yourself.")
    if sizes["batch"] * (sizes["seq"] + sizes["new_tokens"]) > MAX_TOKENS:
        raise RuncastError(f"the batch is over this server's limit of {MAX_TOKENS:,} tokens in all.")


class Forecaster:
    def __init__(self, presets: Sequence[str], predict: Predict, *, own_devices: bool = True) -> None:
        self._listed = all_devices if own_devices else shipped_devices
        self.presets = presets
        self._predict = predict
        self._tracing = threading.Lock()  # tracing changes state that torch keeps for the whole process
        self._remembered = lru_cache(_REMEMBERED)(self._estimate)
        self._known: dict[str, Device] = {}

    def devices(self, database: Database) -> list[Device]:
        """The server's own, and those shared with it. One that has not changed stays the same object, for the cache."""
        own = {content_id(device_document(device)): device for device in self._listed()}
        known = {id: self._known.get(id, device) for id, device in own.items()}
        taken = {device.name for device in own.values()}
        for id, file in shared_devices(database, limit=_MAX_SHARED_DEVICES).items():
            if file["name"] not in taken:
                known[id] = self._known.get(id) or shared_device(file, "a shared device")
        self._known = known
        return list(known.values())

    def device(self, database: Database, name: str) -> Device:
        devices = self.devices(database)
        for device in sorted(devices, key=lambda device: device.name != name):
            if is_named(device, name):
                return device
        raise RuncastError(f'unknown device "{name[:100]}".{did_you_mean(name[:100], (d.name for d in devices))}')

    def estimate(self, model: str, values: Mapping[str, Any], device: Device, engine: str) -> Forecast:
        preset = next((preset for preset in self.presets if name_key(preset) == name_key(model)), None)
        if preset is None:
            hint = did_you_mean(model[:100], self.presets)
            raise RuncastError(f'the server predicts only presets, and "{model[:100]}" is not one.{hint}')
        options = Options.from_dict({**values, "trust_remote_code": False})
        if not (
            isinstance(options.task, str | None) and type(options.checkpointing) is type(options.channels_last) is bool
        ):
            raise RuncastError("task must be a name, and checkpointing and channels_last must be true or false.")
        check_sizes(options.to_dict())
        return self._remembered(preset, options, device, engine)

    def _estimate(self, preset: str, options: Options, device: Device, engine: str) -> Forecast:
        with self._tracing:
            prediction = self._predict(preset, stated_options(options), device, engine)
        return Forecast(**{field.name: getattr(prediction, field.name) for field in fields(Forecast)})
