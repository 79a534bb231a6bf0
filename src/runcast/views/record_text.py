"""Records in words, for the terminal and the pages alike."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from runcast.base.units import format_bytes, format_count, format_seconds
from runcast.results.benchmark_record import Record, flatten, process_samples
from runcast.results.sameness import Machine, machine_of
from runcast.results.selection import name_key
from runcast.views.wording import counted, time_text

PUBLISHED_NOTE = "* The source gives only its published percentile, not the median."
USUAL_IMAGE_SIZE = 224

_LEADING = ("mode", "batch", "seq", "new_tokens", "dtype")
# Stated in a record's detail, but too common to tell two rows apart.
_USUAL = {"attention": "sdpa", "optimizer": "adamw", "image_size": USUAL_IMAGE_SIZE}


def rate_text(record: Record) -> str:
    tokens = record.reported.get("tokens_per_second")
    if record.samples_per_second is not None and (tokens is None or "samples_per_second" in record.reported):
        return f"{format_count(record.samples_per_second)}/s"
    return "-" if tokens is None else f"{format_count(tokens)} tok/s"


def latency_text(record: Record) -> str:
    """The median, marked where it is really a published percentile."""
    median = time_text(record.median_seconds)
    return f"{median}*" if record.is_percentile else median


def machine_names(records: Sequence[Record]) -> dict[Machine, str]:
    """A name for each machine. Where several have one device, it has the first fact that tells them apart."""
    by_device: dict[str, dict[Machine, Record]] = defaultdict(dict)
    for record in records:
        by_device[name_key(record.device)].setdefault(machine_of(record), record)
    names = {}
    for alike in by_device.values():
        facts = zip(*map(_machine_facts, alike.values()), strict=True)
        telling = next((column for column in facts if len(set(column)) == len(alike)), None)
        numbered = [f"machine {number}" for number in range(1, len(alike) + 1)]
        for (machine, record), fact in zip(alike.items(), telling or numbered, strict=True):
            names[machine] = f"{record.device} ({fact})" if fact and len(alike) > 1 else record.device
    return names


def _machine_facts(record: Record) -> tuple[str, ...]:
    host = flatten(record.host)
    cores, memory_bytes, id = host.get("cpu.cores"), host.get("memory_bytes"), host.get("hardware_id")
    return (
        str(host.get("platform", "")),
        counted(cores, "core") if type(cores) is int else "",
        value_text("memory_bytes", memory_bytes) if memory_bytes else "",
        f"machine {id}" if id else "",
    )


def workload_text(record: Record) -> str:
    return options_text(record.options, record.choices)


def options_text(options: dict[str, Any], choices: dict[str, Any]) -> str:
    options = {name: options[name] for name in _LEADING if name in options} | options
    words = [_option(name, value) for name, value in options.items() if _USUAL.get(name) != value]
    if scenario := choices.get("scenario"):
        words.append(str(scenario))
    if (threads := choices.get("threads")) and choices.get("device", "cpu") == "cpu":
        words.append(counted(threads, "thread"))
    return ", ".join(words)


def _option(name: str, value: Any) -> str:
    if name in ("mode", "dtype"):
        return str(value)
    if name == "optimizer":
        return "no optimizer" if value == "none" else str(value)
    return name.replace("_", " ") + ("" if value is True else f" {value_text(name, value)}")


def value_text(name: str, value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value)) or "none"
    if type(value) in (int, float) and 0 <= value < 1e18:
        if name.endswith("seconds"):
            return format_seconds(value)
        if "bytes" in name:
            return format_bytes(value)
        return f"{value:,.10g}" if value >= 1e4 else f"{value:.6g}"
    return "-" if value is None else str(value)


def figures(record: Record) -> list[tuple[str, str]]:
    """The names and values of the times and rates that the record has."""
    processes = len(process_samples(record))
    samples = f"{len(record.samples_seconds):,} in {counted(processes, 'process', 'processes')}"
    named = {
        "Published percentile" if record.is_percentile else "Median": time_text(record.median_seconds),
        "Minimum": time_text(record.min_seconds),
        "90th percentile": time_text(record.p90_seconds),
        "Throughput": rate_text(record),
        "Samples": samples if record.samples_seconds and not record.is_percentile else "-",
    }
    return [(name, text) for name, text in named.items() if text != "-"]


def facts(record: Record) -> dict[str, list[tuple[str, str]]]:
    """Everything but the samples and layers, under headings."""
    details = {name: value for name, value in record.details.items() if name != "config"}
    origin = {"id": record.id, "source": record.source, "source id": record.source_id, "measured": date_text(record)}
    groups = {
        "Workload": {"model": record.model, **record.options, **record.choices},
        "Host": {"ran on": record.device, **record.host},
        "Versions": record.versions,
        "As reported": record.reported,
        "Record": {**origin, "status": record.status, **details},
    }
    rows = {
        title: [
            (name.removeprefix("settings."), value_text(name, value))
            for name, value in flatten(group).items()
            if value not in (None, "", "-")
        ]
        for title, group in groups.items()
    }
    return {title: group for title, group in rows.items() if group}


def date_text(record: Record) -> str:
    return record.measured_at[:16].replace("T", " ") if record.measured_at else "-"
