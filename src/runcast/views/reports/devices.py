"""The reports of `runcast devices`: the list, and one device."""

from collections.abc import Sequence
from typing import Any

from runcast.base.units import format_bytes
from runcast.hardware.device import Device
from runcast.step.costs.choosing import cost_model_for
from runcast.step.costs.datasheet.parameters import default_parameters
from runcast.views.report import Column, Report, Text, table


def _document(device: Device) -> dict[str, Any]:
    """The device as JSON. A calibrated one has no datasheet, so those figures are null."""
    return {
        "name": device.name,
        "title": device.title,
        "aliases": list(device.aliases),
        "architecture": device.architecture,
        "memory_bytes": device.memory_bytes,
        "memory_bytes_per_second": device.memory_bytes_per_second or None,
        "flops_per_second": dict(device.flops_per_second),
        "multiprocessors": device.multiprocessors,
        "clock_mhz": device.clock_mhz or None,
        "l2_bytes": device.l2_bytes or None,
        "power_watts": device.power_watts or None,
        "link": device.link if device.link_bytes_per_second else None,
        "link_bytes_per_second": device.link_bytes_per_second or None,
        "fitted": _is_fitted(device),
        "basis": cost_model_for(device).basis(),
        "measured": _measured_topics(device),
        "assumptions": list(device.assumptions),
        "source": device.source,
    }


def _figure(value: float | None, unit: float) -> str:
    if not value:
        return "-"
    return f"{value / unit:,.0f}" if value / unit >= 100 else f"{value / unit:.3g}"


def devices_report(devices: Sequence[Device]) -> Report:
    rows = [
        [
            device.name,
            _figure(device.memory_bytes, 2**30),
            _figure(device.memory_bytes_per_second, 1e9),
            *(_figure(device.flops_per_second.get(dtype), 1e12) for dtype in ("fp32", "fp16", "bf16", "fp8")),
            "measurements" if _is_fitted(device) else "datasheet only",
        ]
        for device in devices
    ]
    return Report(
        sections=[
            table(["device", ">GiB", ">GB/s", ">fp32", ">fp16", ">bf16", ">fp8", "rests on"], rows),
            Text(lines=["Peaks are dense TFLOPS. `runcast devices show NAME` gives a device's sources."]),
        ],
        document=lambda: [_document(device) for device in devices],
    )


def device_report(device: Device) -> Report:
    peaks = ", ".join(f"{dtype} {_figure(peak, 1e12)}" for dtype, peak in device.flops_per_second.items())
    facts = {
        "title": device.title,
        "also called": ", ".join(device.aliases),
        "architecture": device.architecture,
        "memory": format_bytes(device.memory_bytes),
    }
    if device.calibration is None:
        facts |= {
            "bandwidth": f"{_figure(device.memory_bytes_per_second, 1e9)} GB/s ({device.memory_kind})",
            "dense TFLOPS": peaks,
            "cores": f"{device.multiprocessors} multiprocessors at {device.clock_mhz:,.0f} MHz",
            "L2 cache": format_bytes(device.l2_bytes),
            "power": f"{device.power_watts:,.0f} W" if device.power_watts else "",
            "link": f"{device.link}, {_figure(device.link_bytes_per_second, 1e9)} GB/s each way",
        }
    facts |= {
        "rests on": cost_model_for(device).basis(),
        "measured": "; ".join(_measured_topics(device)),
        "assumed": ", ".join(device.assumptions),
        "source": device.source,
    }
    rows = [[name, text] for name, text in facts.items() if text]
    return Report(
        sections=[table([Column("device", unbroken=True), Column(device.name)], rows)],
        document=lambda: _document(device),
    )


def _measured_topics(device: Device) -> list[str]:
    return list(default_parameters().evidence.get(device.name, ()))


def _is_fitted(device: Device) -> bool:
    return device.calibration is not None or bool(_measured_topics(device))
