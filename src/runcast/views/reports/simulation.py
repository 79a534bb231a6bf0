"""The report of `simulate`, and what a plan for a rate shares with it."""

from collections.abc import Iterator, Sequence

from runcast.base.units import format_bytes, format_money
from runcast.jobs.serving.hours import Hour
from runcast.jobs.serving.simulation import Simulation, run_of
from runcast.views import wording
from runcast.views.report import Cells, Chart, Figure, Later, Report, Table, table_of
from runcast.views.wording import count_text, share_text, time_text

_LATENCIES = {"ttft": "Time to first token", "tpot": "Time per output token", "e2el": "Whole request"}
_DEVICE: Cells[Simulation] = {"Device": lambda each: each.device}


def simulation_report(simulations: Sequence[Simulation]) -> Report:
    def document() -> list[dict[str, object]]:
        return [each.to_dict() for each in simulations]

    ran = [each for each in simulations if not each.error]
    if not ran:
        return Report(document=document, refusal=wording.joined_errors(simulations))
    first = ran[0]
    return Report(
        title=first.model,
        subtitle=", ".join(filter(None, [describe_load(first), first.layout_text])),
        figures=serving_figures(first, Figure("Device", first.device, is_repeated=True)) if len(ran) == 1 else [],
        sections=[
            load_charts(ran, ran),
            *_latency_tables(ran),
            _throughput_table(ran),
            *_cache_tables(ran),
            *(hours_table(each, f"By the hour, on {each.device}") for each in ran if each.hours),
        ],
        notes=[*wording.error_notes(simulations), *serving_notes(ran)],
        document=document,
    )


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
        "Cost per million tokens": format_money(simulation.cost_per_million_tokens),
    }
    if simulation.output_tokens_per_second is None:
        values["Highest rate"] = count_text(simulation.max_requests_per_second)
        values["Cost per million requests"] = format_money(simulation.cost_per_million_requests)
    return [first, *(Figure(name, value, is_repeated=True) for name, value in values.items() if value != "-")]


def serving_notes(simulations: Sequence[Simulation]) -> list[str]:
    return wording.by_device(simulations, lambda each: [*each.notes, *wording.price_notes(each)])


def load_charts(simulations: Sequence[Simulation], over_time: Sequence[Simulation]) -> Later:
    def charts() -> Iterator[Chart]:
        from runcast.views.charts.simulation import simulation_charts

        return simulation_charts(simulations, over_time)

    return Later(charts, page_only=True)


def _latency_tables(simulations: Sequence[Simulation]) -> Iterator[Table]:
    for latency, title in _LATENCIES.items():
        if any(getattr(each, f"{latency}_seconds") is not None for each in simulations):
            cells = _DEVICE | wording.filled(_latency_cells(latency), simulations)
            yield table_of(simulations, cells, title=title, half_width=latency != "e2el")


def _latency_cells(latency: str) -> Cells[Simulation]:
    def seconds(simulation: Simulation, statistic: str) -> float | None:
        return getattr(simulation, f"{latency}{statistic}_seconds", None)

    def tail(simulation: Simulation) -> str:
        p99 = seconds(simulation, "_p99")
        return "overloaded" if p99 is None and simulation.overloaded else time_text(p99)

    return {
        ">Mean": lambda each: time_text(seconds(each, "")),
        ">Median": lambda each: time_text(seconds(each, "_median")),
        ">99th percentile": tail,
        ">80% interval of the mean": lambda each: wording.interval_text(seconds(each, "_low"), seconds(each, "_high")),
    }


def _throughput_table(simulations: Sequence[Simulation]) -> Table:
    cells: Cells[Simulation] = {
        ">Requests/s": lambda each: count_text(each.requests_per_second),
        ">Highest rate": lambda each: count_text(each.max_requests_per_second),
        ">Goodput": lambda each: count_text(each.goodput_requests_per_second),
        ">Output tokens/s": lambda each: count_text(each.output_tokens_per_second),
        ">Mean batch": lambda each: count_text(each.mean_batch),
        ">Cost/M tokens": lambda each: format_money(each.cost_per_million_tokens),
    }
    if "input_tokens" not in run_of(simulations[0]).traffic.lengths or simulations[0].output_tokens_per_second is None:
        cells[">Cost/M requests"] = lambda each: format_money(each.cost_per_million_requests)
    return table_of(simulations, _DEVICE | wording.filled(cells, simulations), title="Throughput")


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
        yield table_of(simulations, _DEVICE | cells, title="Prefill pool")


def _prefix_table(simulations: Sequence[Simulation]) -> Table:
    cells: Cells[Simulation] = {
        ">Hits": lambda each: share_text(each.prefix_hit_share),
        ">From the host": lambda each: share_text(each.cpu_cache_hit_share),
        ">Saved a request": lambda each: time_text(each.prefix_saved_seconds),
        ">Highest rate without": lambda each: count_text(each.uncached_max_requests_per_second),
    }
    return table_of(simulations, _DEVICE | wording.filled(cells, simulations), title="Prefix cache")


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
    return table_of(hours, {"Hour": lambda hour: hour.start, **wording.filled(cells, hours)}, title=title)


def _cache_table(simulations: Sequence[Simulation]) -> Table:
    cells: Cells[Simulation] = {
        ">Tokens": lambda each: _in_full(each.kv_cache_tokens),
        ">Requests": lambda each: _in_full(each.kv_cache_requests),
        ">Mean use": lambda each: share_text(each.kv_cache_mean_share),
        ">Peak use": lambda each: share_text(each.kv_cache_peak_share),
        ">Preemptions": lambda each: _in_full(each.preemptions),
    }
    return table_of(simulations, _DEVICE | wording.filled(cells, simulations), title="KV cache")


def _in_full(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"
