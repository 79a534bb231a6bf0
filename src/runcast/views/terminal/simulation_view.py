"""Simulations in the terminal, and the wording that their page shares."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from runcast.base.units import format_count, format_money
from runcast.jobs.serving.simulation import Simulation
from runcast.views.terminal.console import plain, table
from runcast.views.terminal.prediction_view import about, bullets, time_text

Columns = dict[str, Callable[[Any], str]]


def count_text(value: float | None) -> str:
    return "-" if value is None else format_count(value)


def _share_text(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"


def interval_text(simulation: Simulation, name: str) -> str:
    low, high = (time_text(getattr(simulation, f"{name}_{end}_seconds", None)) for end in ("low", "high"))
    return "-" if low == "-" else f"{low.split()[0] if low.split()[1] == high.split()[1] else low}-{high}"


def _cell(simulation: Simulation, name: str, show: Callable[[Any], str]) -> str:
    value = getattr(simulation, name)
    return "overloaded" if value is None and simulation.overloaded and name.endswith("p99_seconds") else show(value)


def columns_of(simulations: Sequence[Simulation], offered: dict[str, tuple[str, Callable[[Any], str]]]) -> Columns:
    """`offered` has a field and its format under each header. Those that all the simulations lack are left out."""
    return {
        header: lambda each, name=name, show=show: _cell(each, name, show)  # type: ignore[misc]
        for header, (name, show) in offered.items()
        if any(getattr(each, name) is not None for each in simulations)
    }


def tables_of(simulations: Sequence[Simulation]) -> Iterator[tuple[str, Columns]]:
    for title, name in (("Time to first token", "ttft"), ("Time per output token", "tpot"), ("Whole request", "e2el")):
        statistics = {">Mean": "", ">Median": "_median", ">99th percentile": "_p99"}
        offered = {header: (f"{name}{tail}_seconds", time_text) for header, tail in statistics.items()}
        if columns := columns_of(simulations, dict(offered)):
            interval: Columns = {">80% interval of the mean": lambda each, name=name: interval_text(each, name)}  # type: ignore[misc]
            yield title, columns | (interval if name != "e2el" else {})
    throughput: dict[str, tuple[str, Callable[[Any], str]]] = {
        ">Requests/s": ("requests_per_second", count_text),
        ">Highest rate": ("max_requests_per_second", count_text),
        ">Goodput": ("goodput_requests_per_second", count_text),
        ">Output tokens/s": ("output_tokens_per_second", count_text),
        ">Cost/M tokens": ("cost_per_million_tokens", format_money),
    }
    yield "Throughput", columns_of(simulations, throughput)
    cache: dict[str, tuple[str, Callable[[Any], str]]] = {
        ">Tokens": ("kv_cache_tokens", "{:,}".format),
        ">Mean use": ("kv_cache_mean_share", _share_text),
        ">Peak use": ("kv_cache_peak_share", _share_text),
        ">Preemptions": ("preemptions", lambda count: "-" if count is None else f"{count:,}"),
    }
    if any(each.prefix_hit_share for each in simulations):
        cache[">Prefix hits"] = ("prefix_hit_share", _share_text)
    yield "KV cache", columns_of(simulations, cache)


def describe_serving(simulation: Simulation, *, layout: bool = True) -> str:
    """Such as "50 requests a second, 1,024 tokens in and 256 out, bf16, vllm 0.36, tp 2"."""
    assert simulation._run is not None
    replica, traffic, _ = simulation._run
    engine = f"{simulation.engine} {simulation.engine_version or ''}".strip()
    words = (traffic.describe(), *replica.formats, engine, simulation.layout_text * layout)
    return ", ".join(filter(None, words))


def shared_notes(simulations: Sequence[Simulation]) -> list[str]:
    """Each distinct note once, with the devices that it is about unless that is all of them."""
    devices: dict[str, list[str]] = {}
    for simulation in simulations:
        price = simulation.price_per_hour
        priced = [f"Cost at {format_money(price)} a device-hour ({simulation.price_basis})."] if price else []
        for text in (*simulation.notes, *priced):
            devices.setdefault(text, []).append(simulation.device)
    return [
        text if len(names) == len(simulations) else f"{', '.join(names)}: {text}" for text, names in devices.items()
    ]


def remarks(simulations: Sequence[Simulation]) -> list[str]:
    errors = [about(each.device, each.error) for each in simulations if each.error]
    return errors + shared_notes([each for each in simulations if not each.error])


def device_table(title: str | None, simulations: Sequence[Simulation], columns: Columns) -> Table:
    result = table("Device", *columns, title=title)
    for simulation in simulations:
        result.add_row(plain(simulation.device), *(cell(simulation) for cell in columns.values()))
    return result


def simulations_view(simulations: Sequence[Simulation]) -> Iterator[RenderableType]:
    """At least one of them has no error."""
    ran = [each for each in simulations if not each.error]
    yield Text(plain(f"{ran[0].model}: {describe_serving(ran[0])}"), style="bold")
    for title, columns in tables_of(ran):
        yield from ("", device_table(title, ran, columns))
    if lines := remarks(simulations):
        yield from ("", bullets(lines))
