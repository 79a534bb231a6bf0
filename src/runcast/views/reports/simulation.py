"""The report of `simulate`, and what a plan for a rate shares with it."""

from collections.abc import Iterator, Sequence

from runcast.base.units import format_bytes
from runcast.jobs.serving.hours import Hour
from runcast.jobs.serving.simulation import Simulation, run_of
from runcast.views import wording
from runcast.views.notes import Notes, device_notes, error_notes, joined, joined_errors, price_notes
from runcast.views.report import Cells, Chart, Figure, Later, Report, Table, table_of
from runcast.views.simulation_text import (
    best_first,
    cost_unit,
    money_text,
    rental_of,
    simulation_verdict,
    unit_cost_text,
)
from runcast.views.wording import count_text, share_text, time_text

_MOST_DEVICES_SHOWN = 8
_LATENCIES = {"ttft": "Time to first token", "tpot": "Time per output token", "e2el": "Whole request"}
_DEVICE: Cells[Simulation] = {"Device": lambda each: each.device}


def simulation_report(simulations: Sequence[Simulation]) -> Report:
    def document() -> list[dict[str, object]]:
        return [each.to_dict() for each in simulations]

    ran = [each for each in simulations if not each.error]
    if not ran:
        return Report(document=document, refusal=joined_errors(simulations))
    first, shown = ran[0], _shown(ran)
    notes = joined(error_notes(simulations), serving_notes(ran, shown))
    return Report(
        title=first.model,
        subtitle=", ".join(filter(None, [describe_load(first), first.layout_text])),
        verdict=simulation_verdict(ran, len(simulations)),
        figures=serving_figures(first, Figure("Device", first.device, is_repeated=True)) if len(ran) == 1 else [],
        sections=[
            _summary_table(ran, shown),
            load_charts(ran, ran),
            *_latency_tables(ran),
            _throughput_table(ran),
            *_cache_tables(ran),
            *(hours_table(each, f"By the hour, on {each.device}") for each in ran if each.hours),
        ],
        next_steps=_next_steps(ran),
        notes=notes.key,
        detail_notes=notes.details,
        document=document,
    )


def _shown(simulations: Sequence[Simulation]) -> Sequence[Simulation]:
    if len(simulations) <= _MOST_DEVICES_SHOWN:
        return simulations
    return best_first(simulations)[:_MOST_DEVICES_SHOWN]


def _next_steps(simulations: Sequence[Simulation]) -> list[str]:
    if not any(each.overloaded for each in simulations):
        return []
    return ["For more capacity, add replicas with --dp. `runcast plan` finds how many this load needs."]


def _summary_table(simulations: Sequence[Simulation], shown: Sequence[Simulation]) -> Table:
    cells = tail_cells(simulations) | {">Highest rate": lambda each: count_text(each.max_requests_per_second)}
    if any(each.goodput_requests_per_second is not None for each in simulations):
        cells[">Goodput"] = lambda each: count_text(each.goodput_requests_per_second)
    elif not any(each.max_requests_per_second for each in simulations):
        cells[">Requests/s"] = lambda each: count_text(each.requests_per_second)
    cells[f">Cost/M {cost_unit(simulations[0])}"] = unit_cost_text
    excerpt = wording.first_rows(simulations, shown, "devices")
    cells = _DEVICE | wording.filled(cells, simulations)
    return table_of(simulations, cells, title="Devices", terse=True, excerpt=excerpt)


def tail_cells(simulations: Sequence[Simulation]) -> Cells[Simulation]:
    """The latencies that 99% of requests stay within."""
    if simulations[0].output_tokens_per_second is None:
        return {">Whole request, p99": lambda each: _tail_text(each, "e2el")}
    return {
        ">First token, p99": lambda each: _tail_text(each, "ttft"),
        ">Per token, p99": lambda each: time_text(each.tpot_p99_seconds),
    }


def _tail_text(simulation: Simulation, latency: str) -> str:
    p99 = getattr(simulation, f"{latency}_p99_seconds")
    return "overloaded" if p99 is None and simulation.overloaded else time_text(p99)


def describe_load(simulation: Simulation) -> str:
    """Such as "50 requests a second, 1,024 tokens in and 256 out, bf16, vllm 0.36"."""
    replica, traffic, _ = run_of(simulation)
    engine = f"{simulation.engine} {simulation.engine_version or ''}".strip()
    return ", ".join(filter(None, (traffic.describe(), *replica.formats, engine)))


def serving_figures(simulation: Simulation, first: Figure) -> list[Figure]:
    values = {
        "Whole request, p99": "-" if simulation.ttft_p99_seconds else time_text(simulation.e2el_p99_seconds),
        "First token, p99": time_text(simulation.ttft_p99_seconds),
        "Per token, p99": time_text(simulation.tpot_p99_seconds),
        "Output tokens per second": count_text(simulation.output_tokens_per_second),
        "Cost per million tokens": money_text(simulation, simulation.cost_per_million_tokens),
    }
    if simulation.output_tokens_per_second is None:
        values["Highest rate"] = count_text(simulation.max_requests_per_second)
        values["Cost per million requests"] = money_text(simulation, simulation.cost_per_million_requests)
    return [first, *(Figure(name, value, is_repeated=True) for name, value in values.items() if value != "-")]


def serving_notes(simulations: Sequence[Simulation], shown: Sequence[Simulation] | None = None) -> Notes:
    """`shown` are the rows that a terminal prints."""
    return joined(device_notes(simulations, lambda each: each.notes, shown), price_notes(map(rental_of, simulations)))


def load_charts(simulations: Sequence[Simulation], over_time: Sequence[Simulation]) -> Later:
    def charts() -> Iterator[Chart]:
        from runcast.views.charts.simulation import simulation_charts

        return simulation_charts(simulations, over_time)

    return Later(charts, page_only=True)


def _latency_tables(simulations: Sequence[Simulation]) -> Iterator[Table]:
    for latency, title in _LATENCIES.items():
        if any(getattr(each, f"{latency}_seconds") is not None for each in simulations):
            cells = _DEVICE | wording.filled(_latency_cells(latency), simulations)
            yield table_of(simulations, cells, title=title, half_width=latency != "e2el", is_detail=True)


def _latency_cells(latency: str) -> Cells[Simulation]:
    def seconds(simulation: Simulation, statistic: str) -> float | None:
        return getattr(simulation, f"{latency}{statistic}_seconds", None)

    return {
        ">Mean": lambda each: time_text(seconds(each, "")),
        ">Median": lambda each: time_text(seconds(each, "_median")),
        ">99th percentile": lambda each: _tail_text(each, latency),
        ">80% interval of the mean": lambda each: wording.interval_text(seconds(each, "_low"), seconds(each, "_high")),
    }


def _throughput_table(simulations: Sequence[Simulation]) -> Table:
    cells: Cells[Simulation] = {
        ">Requests/s": lambda each: count_text(each.requests_per_second),
        ">Highest rate": lambda each: count_text(each.max_requests_per_second),
        ">Goodput": lambda each: count_text(each.goodput_requests_per_second),
        ">Output tokens/s": lambda each: count_text(each.output_tokens_per_second),
        ">Mean batch": lambda each: count_text(each.mean_batch),
        ">Cost/M tokens": lambda each: money_text(each, each.cost_per_million_tokens),
    }
    if "input_tokens" not in run_of(simulations[0]).traffic.lengths or simulations[0].output_tokens_per_second is None:
        cells[">Cost/M requests"] = lambda each: money_text(each, each.cost_per_million_requests)
    return table_of(simulations, _DEVICE | wording.filled(cells, simulations), title="Throughput", is_detail=True)


def _cache_tables(simulations: Sequence[Simulation]) -> Iterator[Table]:
    if simulations[0].kv_cache_bytes is not None:
        yield _cache_table(simulations)
    if any(each.prefix_hit_share for each in simulations):
        yield _prefix_table(simulations)
    if simulations[0].prefill_replicas:
        cells: Cells[Simulation] = {
            ">Cache of a device": lambda each: format_bytes(each.prefill_kv_cache_bytes or 0),
            ">Sending a prompt's cache": lambda each: time_text(each.kv_transfer_seconds),
        }
        yield table_of(simulations, _DEVICE | cells, title="Prefill pool", is_detail=True)


def _prefix_table(simulations: Sequence[Simulation]) -> Table:
    cells: Cells[Simulation] = {
        ">Hits": lambda each: share_text(each.prefix_hit_share),
        ">From the host": lambda each: share_text(each.cpu_cache_hit_share),
        ">Saved a request": lambda each: time_text(each.prefix_saved_seconds),
        ">Highest rate without": lambda each: count_text(each.uncached_max_requests_per_second),
    }
    return table_of(simulations, _DEVICE | wording.filled(cells, simulations), title="Prefix cache", is_detail=True)


def hours_table(simulation: Simulation, title: str) -> Table:
    hours = simulation.hours
    cells: Cells[Hour] = {
        ">Requests/s": lambda hour: count_text(hour.requests_per_second),
        ">First token, p99": lambda hour: time_text(hour.ttft_p99_seconds),
        ">Per token, p99": lambda hour: time_text(hour.tpot_p99_seconds),
        ">Whole request, p99": lambda hour: "-" if hour.ttft_p99_seconds else time_text(hour.e2el_p99_seconds),
        ">In limits": lambda hour: share_text(hour.goodput_share),
        ">Hits": lambda hour: share_text(hour.prefix_hit_share),
    }
    return table_of(
        hours, {"Hour": lambda hour: hour.start, **wording.filled(cells, hours)}, title=title, is_detail=True
    )


def _cache_table(simulations: Sequence[Simulation]) -> Table:
    cells: Cells[Simulation] = {
        ">Tokens": lambda each: _in_full(each.kv_cache_tokens),
        ">Requests": lambda each: _in_full(each.kv_cache_requests),
        ">Mean use": lambda each: share_text(each.kv_cache_mean_share),
        ">Peak use": lambda each: share_text(each.kv_cache_peak_share),
        ">Preemptions": lambda each: _in_full(each.preemptions),
    }
    return table_of(simulations, _DEVICE | wording.filled(cells, simulations), title="KV cache", is_detail=True)


def _in_full(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"
