"""Predictions in the terminal, and the wording that their page shares."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from runcast.base.units import format_bytes, format_count, format_money, format_seconds
from runcast.jobs.prediction.result import Prediction
from runcast.runtimes.caching_allocator import HEADROOM
from runcast.trace.describing import describe_options
from runcast.trace.trace import Trace
from runcast.views.terminal.console import plain, table

_MODULES_SHOWN = 3
_MOST_DEVICES_IN_DETAIL = 8
_FITS = {True: "yes", False: "no", None: "unknown"}
_MEMORY_PARTS = {
    "weights_bytes": "weights",
    "gradients_bytes": "gradients",
    "optimizer_bytes": "optimizer state",
    "activations_bytes": "activations",
    "kv_cache_bytes": "KV cache",
}

Cell = Callable[[Prediction], str]


def describe_setup(prediction: Prediction) -> str:
    """Such as "serving engine, tp 4"."""
    return ", ".join([f"{prediction.engine} engine", *prediction.layout.words(), *prediction.recipe.words()])


def rate_unit(prediction: Prediction) -> str:
    return "tokens" if prediction.tokens_per_second else "samples"


def rate_text(prediction: Prediction) -> str:
    rate = prediction.tokens_per_second or prediction.samples_per_second
    return format_count(rate) if rate else "-"


def unit_cost(prediction: Prediction) -> float | None:
    return prediction.cost_per_million_tokens or prediction.cost_per_million_samples


def time_text(seconds: float | None) -> str:
    return "-" if seconds is None else format_seconds(seconds)


def job_text(prediction: Prediction) -> str:
    return time_text(prediction.job_hours and prediction.job_hours * 3600)


def _interval(prediction: Prediction) -> str:
    low, high = time_text(prediction.low_seconds), time_text(prediction.high_seconds)
    return f"{low.split()[0] if low.split()[1] == high.split()[1] else low}-{high}"


def main_columns(sample: Prediction) -> dict[str, Cell]:
    return {
        ">Time": lambda each: time_text(each.seconds),
        ">80% interval": _interval,
        f">{rate_unit(sample).title()}/s": rate_text,
        ">Memory": lambda each: format_bytes(each.peak_memory_bytes or 0),
        "Fits": lambda each: _FITS[each.fits],
        "Bound": lambda each: each.bound or "",
    }


def further_columns(predictions: Sequence[Prediction]) -> dict[str, Cell]:
    offered: list[tuple[str, Callable[[Prediction], object], Cell]] = [
        (">First token", lambda each: each.prefill_seconds, lambda each: time_text(each.prefill_seconds)),
        (">Per token", lambda each: each.decode_step_seconds, lambda each: time_text(each.decode_step_seconds)),
        (
            ">Reserved",
            lambda each: each.reserved_memory_bytes,
            lambda each: format_bytes(each.reserved_memory_bytes or 0),
        ),
        (f">Cost/M {rate_unit(predictions[0])}", unit_cost, lambda each: format_money(unit_cost(each))),
        (">Job time", lambda each: each.job_hours, job_text),
        (">Job cost", lambda each: each.job_cost, lambda each: format_money(each.job_cost)),
    ]
    return {header: cell for header, value, cell in offered if any(map(value, predictions))}


def phase_columns(predictions: Sequence[Prediction]) -> dict[str, Cell]:
    """Empty unless they train."""

    def cell(name: str) -> Cell:
        return lambda each: time_text(each.phase_seconds[name])

    shown = [name for name in predictions[0].phase_seconds if any(each.phase_seconds[name] for each in predictions)]
    columns = {f">{name.title()}": cell(name) for name in shown}
    return columns and columns | {">MFU": mfu_text}


def mfu_text(prediction: Prediction) -> str:
    return "-" if prediction.mfu is None else f"{prediction.mfu:.0%}"


def memory_text(prediction: Prediction) -> str:
    sizes = {name: getattr(prediction.memory, field) for field, name in _MEMORY_PARTS.items()}
    return ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items() if size) or "nothing"


def about(device: str, text: str) -> str:
    return text if device in text else f"{device}: {text}"


def by_device(predictions: Sequence[Prediction], texts: Callable[[Prediction], Sequence[str]]) -> Iterator[str]:
    """Each distinct text once, with the devices that it is about unless that is all of them."""
    devices: dict[str, list[str]] = {}
    for prediction in predictions:
        for text in texts(prediction):
            devices.setdefault(text, []).append(prediction.device)
    everyone = len({prediction.device for prediction in predictions})
    for text, names in devices.items():
        named = list(dict.fromkeys(names))
        yield text if len(named) == everyone else f"{', '.join(named)}: {text}"


def footnotes(predictions: Sequence[Prediction]) -> list[str]:
    bases = by_device(predictions, lambda each: [each.basis or ""])
    return [*by_device(predictions, price_text), *bases, *by_device(predictions, lambda each: each.notes)]


def price_text(prediction: Prediction) -> list[str]:
    price = prediction.price_per_hour
    return [f"Cost at {format_money(price)} a device-hour ({prediction.price_basis})."] if price else []


def bullets(lines: Sequence[str]) -> Table:
    grid = Table.grid(padding=(0, 1))
    grid.add_column()
    grid.add_column(overflow="fold")
    for line in lines:
        grid.add_row("-", plain(line))
    return grid


def _table(predictions: Sequence[Prediction], columns: dict[str, Cell]) -> Table:
    result = table("Device", *columns)
    for prediction in predictions:
        result.add_row(plain(prediction.device), *(cell(prediction) for cell in columns.values()))
    return result


def _modules(predictions: Sequence[Prediction]) -> Table:
    result = table("Device", "Costliest modules", ">Time", ">Share")
    for prediction in predictions:
        costliest = list(prediction.module_seconds.items())[:_MODULES_SHOWN]
        for row, (path, seconds) in enumerate(costliest):
            share = f"{seconds / (prediction.seconds or 1):.0%}"
            result.add_row(
                "" if row else plain(prediction.device), plain(path or "(top level)"), time_text(seconds), share
            )
    return result


def _measured(record: Mapping[str, Any]) -> str:
    origin = ", ".join(str(record[key]) for key in ("source", "library", "dtype") if record.get(key))
    seconds = format_seconds(record["median_seconds"])
    return f"Measured, and not used in the prediction: {seconds} ({origin}; record {record['id'][:12]})."


def predictions_view(
    trace: Trace, predictions: Sequence[Prediction], records: Mapping[str, Sequence[Mapping[str, Any]]]
) -> Iterator[RenderableType]:
    """At least one of the predictions has a time."""
    ran = [prediction for prediction in predictions if not prediction.error]
    yield Text(plain(f"{trace.name}: {describe_options(trace)}, {describe_setup(ran[0])}"), style="bold")
    yield from ("", _table(ran, main_columns(ran[0])))
    for columns in filter(None, (further_columns(ran), phase_columns(ran))):
        yield from ("", _table(ran, columns))
    if len(ran) <= _MOST_DEVICES_IN_DETAIL:
        yield from ("", _modules(ran))
    each_device = " on each device" if ran[0].layout.devices > 1 else ""
    lines = [
        *(about(prediction.device, prediction.error) for prediction in predictions if prediction.error),
        *(f"{device}: {_measured(record)}" for device, found in records.items() for record in found),
        *by_device(ran, lambda each: [f"At the memory peak{each_device}: {memory_text(each)}."]),
        f"To fit, it must leave {HEADROOM}.",
        *footnotes(ran),
    ]
    yield from ("", bullets(lines))
