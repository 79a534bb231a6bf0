"""The bare figures of a preset on one device, for the API and the accuracy page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from runcast.base.errors import RuncastError, did_you_mean
from runcast.base.options import refuse_unknown
from runcast.hardware.catalogue import device_document
from runcast.hardware.device import Device
from runcast.results.selection import name_key
from runcast.sources.workloads.pipeline_presets import PIPELINES
from runcast.sources.workloads.presets import PRESETS
from runcast.trace.workload_options import Options
from runcast.web.answer_queue import RunTask
from runcast.web.size_limits import check_sizes

PRESET_NAMES = (*PRESETS, *PIPELINES)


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


def forecast_question(model: str, workload: Mapping[str, Any], device: Device, engine: str) -> dict[str, Any]:
    """What the worker is asked. Anything but a preset's workload options, within the limits, is refused here."""
    preset = next((preset for preset in PRESET_NAMES if name_key(preset) == name_key(model)), None)
    if preset is None:
        hint = did_you_mean(model[:100], PRESET_NAMES)
        raise RuncastError(f'the server predicts only presets, and "{model[:100]}" is not one.{hint}')
    refuse_unknown(workload, Options)  # an uploaded record could name a loss, which is a file of code
    check_sizes(workload)
    options = {name: value for name, value in workload.items() if value is not None and name != "trust_remote_code"}
    return {"preset": preset, "options": options | {"engine": engine}, "device": device_document(device)}


def forecast(question: Mapping[str, Any], run_task: RunTask) -> Forecast:
    prediction = run_task("forecast", question)
    return Forecast(**{field.name: prediction[field.name] for field in fields(Forecast)})
