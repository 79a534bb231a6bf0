"""The reports of `runcast devices`: the list, and one device."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from runcast.base.units import format_bytes
from runcast.hardware.device import Device
from runcast.hardware.processor import Processor
from runcast.step.costs.choosing import cost_model_for, is_only_for_local_engines
from runcast.step.costs.datasheet.parameters import default_parameters
from runcast.views.report import Column, Report, Table, Text, table
from runcast.views.wording import listed

_KINDS = {"gpu": "GPUs", "unified": "machines with unified memory", "cpu": "CPUs"}


def _document(device: Device) -> dict[str, Any]:
    """The device as JSON. A calibrated one has no datasheet, so those figures are null."""
    return {
        "name": device.name,
        "title": device.title,
        "aliases": list(device.aliases),
        "kind": device.kind,
        "architecture": device.architecture,
        "segment": device.segment,
        "memory_bytes": device.memory_bytes,
        "gpu_memory_bytes": device.gpu_memory_bytes,
        "memory_bytes_per_second": device.memory_bytes_per_second or None,
        "flops_per_second": dict(device.flops_per_second),
        "multiprocessors": device.multiprocessors,
        "clock_mhz": device.clock_mhz or None,
        "l2_bytes": device.l2_bytes or None,
        "power_watts": device.power_watts or None,
        "link": device.link if device.link_bytes_per_second else None,
        "link_bytes_per_second": device.link_bytes_per_second or None,
        "processor": asdict(device.processor) if device.processor else None,
        "fitted": _is_fitted(device),
        "basis": _basis(device),
        "measured": _measured_topics(device),
        "assumptions": list(device.assumptions),
        "source": device.source,
    }


def _figure(value: float | None, unit: float) -> str:
    if not value:
        return "-"
    return f"{value / unit:,.0f}" if value / unit >= 100 else f"{value / unit:.3g}"


def _group_of(device: Device) -> str:
    if device.is_unified:
        return "Macs and iPhones" if device.vendor == "apple" else "Other machines with unified memory"
    if not device.is_cpu:
        return {"datacentre": "Data-centre GPUs", "laptop": "Laptop GPUs"}.get(device.segment, "Desktop GPUs")
    if device.calibration is not None:
        return "Calibrated CPUs"
    groups = {"datacentre": "Server CPUs", "laptop": "Laptop CPUs", "board": "Boards"}
    return groups.get(device.segment, "Desktop CPUs")


def _gpu_cells(device: Device) -> dict[str, str]:
    peaks = {
        f">{dtype}": _figure(device.flops_per_second.get(dtype), 1e12) for dtype in ("fp32", "fp16", "bf16", "fp8")
    }
    return peaks | {"rests on": "measurements" if _is_fitted(device) else "datasheet only"}


def _unified_cells(device: Device) -> dict[str, str]:
    return {
        ">for GPU": _figure(device.gpu_memory_bytes, 2**30),
        ">GPU cores": str(device.multiprocessors),
        ">fp16": _figure(device.flops_per_second.get("fp16"), 1e12),
        ">CPU cores": _core_counts(device.processor),
    }


def _cpu_cells(device: Device) -> dict[str, str]:
    return {
        ">fp32": _figure(device.flops_per_second.get("fp32"), 1e12),
        ">cores": _core_counts(device.processor),
        "design": device.processor.cores[0].design if device.processor else "-",
    }


def _core_counts(processor: Processor | None) -> str:
    return "+".join(str(cores.count) for cores in processor.cores) if processor else "-"


def _group_table(title: str, devices: Sequence[Device]) -> Table:
    own_cells = {"gpu": _gpu_cells, "unified": _unified_cells, "cpu": _cpu_cells}[devices[0].kind]
    rows = [
        {
            "device": device.name,
            ">GiB": _figure(device.memory_bytes, 2**30),
            ">GB/s": _figure(device.memory_bytes_per_second, 1e9),
            **own_cells(device),
        }
        for device in devices
    ]
    return table(rows[0], (row.values() for row in rows), title=title, is_detail=True)


def devices_report(devices: Sequence[Device]) -> Report:
    groups: dict[str, list[Device]] = {}
    for device in sorted(devices, key=lambda device: ("gpu", "unified", "cpu").index(device.kind)):
        groups.setdefault(_group_of(device), []).append(device)
    kinds = Counter(device.kind for device in devices)
    counts = listed([f"{kinds[kind]} {name}" for kind, name in _KINDS.items() if kinds[kind]])
    tables = [_group_table(title, members) for title, members in groups.items()]
    names = [Text(title=title, lines=[", ".join(each.name for each in members)]) for title, members in groups.items()]
    return Report(
        verdict=f"runcast predicts for {counts}.",
        sections=[*names, *tables],
        next_steps=["`runcast devices show NAME` gives one device's figures, and --verbose those of all."],
        notes=["m4-pro-48gb is m4-pro with 48 GB, m4-pro-cpu is its CPU alone, and local is this machine."],
        detail_notes=["The columns fp32, fp16, bf16 and fp8 are peak TFLOPS, without sparsity."],
        document=lambda: [_document(device) for device in devices],
    )


def _processor_facts(processor: Processor) -> dict[str, str]:
    groups = (f"{cores.count} {cores.design} cores at {cores.clock_mhz:,.0f} MHz" for cores in processor.cores)
    rates = {"cores' links": processor.fabric_bytes_per_second, "measured reads": processor.read_bytes_per_second}
    return {
        "CPU": ", ".join(groups),
        "instructions": " ".join(processor.instructions),
        "CPU's cache": format_bytes(processor.cache_bytes) if processor.cache_bytes else "",
        **{name: f"{_figure(rate, 1e9)} GB/s" for name, rate in rates.items() if rate},
    }


def device_report(device: Device) -> Report:
    peaks = ", ".join(f"{dtype} {_figure(peak, 1e12)}" for dtype, peak in device.flops_per_second.items())
    facts = {
        "title": device.title,
        "also called": ", ".join(device.aliases),
        "architecture": device.architecture,
        "memory": format_bytes(device.memory_bytes),
        "for the GPU": format_bytes(device.gpu_memory_bytes) if device.is_unified else "",
    }
    if device.calibration is None:
        facts |= {
            "bandwidth": f"{_figure(device.memory_bytes_per_second, 1e9)} GB/s ({device.memory_kind})",
            "dense TFLOPS": peaks,
        }
    if device.calibration is None and not device.is_cpu:
        facts |= {
            "cores": f"{device.multiprocessors} multiprocessors at {device.clock_mhz:,.0f} MHz",
            "L2 cache": format_bytes(device.l2_bytes),
            "power": f"{device.power_watts:,.0f} W" if device.power_watts else "",
        }
    if device.processor:
        facts |= _processor_facts(device.processor)
    elif device.calibration is None:
        facts["link"] = f"{device.link}, {_figure(device.link_bytes_per_second, 1e9)} GB/s each way"
    facts |= {
        "rests on": _basis(device),
        "measured": "; ".join(_measured_topics(device)),
        "assumed": ", ".join(device.assumptions),
        "source": device.source,
    }
    rows = [[name, text] for name, text in facts.items() if text]
    return Report(
        verdict=_device_verdict(device),
        sections=[table([Column("device", unbroken=True), Column(device.name)], rows)],
        document=lambda: _document(device),
    )


def _device_verdict(device: Device) -> str:
    rests_on = "measurements of it" if _is_fitted(device) else "its datasheet"
    bandwidth = f" at {_figure(device.memory_bytes_per_second, 1e9)} GB/s" if device.memory_bytes_per_second else ""
    memory = format_bytes(device.memory_bytes)
    return f"{device.name} has {memory} of memory{bandwidth}, and predictions for it rest on {rests_on}."


def _basis(device: Device) -> str:
    """What a prediction of PyTorch rests on."""
    if is_only_for_local_engines(device):
        return "Its datasheet, for llama.cpp and MLX. PyTorch is priced only on its CPU."
    return cost_model_for(device).basis()


def _measured_topics(device: Device) -> list[str]:
    return list(default_parameters().evidence.get(device.name, ()))


def _is_fitted(device: Device) -> bool:
    return device.calibration is not None or bool(_measured_topics(device))
