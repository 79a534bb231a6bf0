"""Views of a calibrated device and of a recording."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from runcast.base.units import format_count, format_seconds
from runcast.hardware.device import Device
from runcast.measure.recordings import Measurement
from runcast.step.costs.calibrated.stored import calibration_of
from runcast.views.terminal.console import note, plain, show, table


@contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        note("Interrupted. What was measured is kept: run the same command again to resume.")
        raise


def calibration_json(device: Device) -> dict[str, Any]:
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


def show_calibration(device: Device) -> None:
    calibration = calibration_of(device)
    rates = [f"{format_count(rate)}FLOP/s in {dtype}" for dtype, rate in device.flops_per_second.items()]
    show(
        f"{device.name}: {device.title}",
        f"Reaches {', '.join([*rates, f'{format_count(device.memory_bytes_per_second)}B/s'])}.",
        "",
    )
    errors = table("Left out of the fit", ">Count", ">Mean error", ">Median", ">80% within")
    for label, held_out in (
        ("single operators", calibration.operators),
        ("small whole networks", calibration.networks),
    ):
        if held_out is not None:
            shares = (held_out.mean_error, held_out.median_error, held_out.p80_error)
            errors.add_row(label, f"{held_out.count:,}", *(f"{share:.1%}" for share in shares))
    show(errors if errors.rows else "There are too few measurements to leave any out, so the error is unknown.")


def recording_json(measurements: Sequence[Measurement]) -> dict[str, Any]:
    return {
        "rows": len(measurements),
        "failed": sum(bool(each.failure) for each in measurements),
        "hardware_ids": sorted({each.host["hardware_id"] for each in measurements if "hardware_id" in each.host}),
    }


def show_recording(measurements: Sequence[Measurement]) -> None:
    groups: defaultdict[tuple[str, str], list[Measurement]] = defaultdict(list)
    for each in measurements:
        groups[each.operator, each.which].append(each)
    summary = table("Operator", "Pass", ">Rows", ">Failed", ">Fastest", ">Slowest")
    for labels, members in groups.items():
        seconds = [each.seconds for each in members if each.samples_seconds]
        extremes = map(format_seconds, (min(seconds), max(seconds))) if seconds else ("", "")
        summary.add_row(*map(plain, labels), f"{len(members):,}", f"{len(members) - len(seconds):,}", *extremes)
    show(summary)
