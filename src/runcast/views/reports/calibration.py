"""The reports of a calibrated device and of a recording."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runcast.base.units import format_count, format_seconds
from runcast.hardware.device import Device
from runcast.measure.recordings import Measurement
from runcast.step.costs.calibrated.stored import calibration_of
from runcast.views.report import Report, Section, Text, table
from runcast.views.wording import listed


def _document(device: Device) -> dict[str, Any]:
    calibration = calibration_of(device)
    held_out = {"operators": calibration.operators, "networks": calibration.networks}
    return {
        "name": device.name,
        "title": device.title,
        "hardware_id": calibration.host.get("hardware_id"),
        "torch_device": calibration.torch_device,
        "threads": calibration.threads,
        "kernels": len(calibration.kernel_rows),
        "flops_per_second": dict(device.flops_per_second),
        "memory_bytes_per_second": device.memory_bytes_per_second,
        "held_out": {name: errors and errors.model_dump() for name, errors in held_out.items()},
    }


def calibration_report(device: Device) -> Report:
    rates = [f"{format_count(rate)}FLOP/s in {dtype}" for dtype, rate in device.flops_per_second.items()]
    rates.append(f"{format_count(device.memory_bytes_per_second)}B/s")
    calibration = calibration_of(device)
    errors = calibration.networks or calibration.operators
    what = "small networks" if calibration.networks else "single operators"
    error = (
        f"{what} that were left out of the fit are off by {errors.mean_error:.0%} on average"
        if errors
        else "its error is unknown"
    )
    return Report(
        title=device.name,
        subtitle=device.title,
        verdict=f"{device.name} is calibrated: it reaches {listed(rates)}; {error}.",
        sections=[_errors(device)],
        document=lambda: _document(device),
    )


def _errors(device: Device) -> Section:
    calibration = calibration_of(device)
    rows = []
    for name, errors in (("single operators", calibration.operators), ("small whole networks", calibration.networks)):
        if errors is not None:
            shares = (errors.mean_error, errors.median_error, errors.p80_error)
            rows.append([name, f"{errors.count:,}", *(f"{share:.1%}" for share in shares)])
    if not rows:
        return Text(lines=["There are too few measurements to leave any out, so the error is unknown."])
    return table(["Left out of the fit", ">Count", ">Mean error", ">Median", ">80% within"], rows)


def recording_report(measurements: Sequence[Measurement], output: Path, resumed: int, notes: Sequence[str]) -> Report:
    """`resumed` counts the rows that an interrupted run had measured."""
    groups: defaultdict[tuple[str, str], list[Measurement]] = defaultdict(list)
    for each in measurements:
        groups[each.operator, each.which].append(each)
    rows = []
    for labels, members in groups.items():
        seconds = [each.seconds for each in members if each.samples_seconds]
        extremes = [format_seconds(min(seconds)), format_seconds(max(seconds))] if seconds else ["", ""]
        rows.append([*labels, f"{len(members):,}", f"{len(members) - len(seconds):,}", *extremes])
    earlier = f", {resumed:,} of them from the interrupted run" if resumed else ""
    document = {
        "output": str(output),
        "rows": len(measurements),
        "failed": sum(1 for each in measurements if each.failure),
        "hardware_ids": sorted({each.host["hardware_id"] for each in measurements if "hardware_id" in each.host}),
        "resumed": resumed,
        "notes": notes,
    }
    return Report(
        verdict=f"Wrote {len(measurements):,} rows to {output}{earlier}.",
        sections=[table(["Operator", "Pass", ">Rows", ">Failed", ">Fastest", ">Slowest"], rows)],
        document=lambda: document,
    )
