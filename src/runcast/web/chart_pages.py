"""The pages that chart many records: across devices, over time, and latency against throughput."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fastapi import APIRouter, Request, Response

from runcast.results.benchmark_record import Record
from runcast.results.sameness import machine_of, one_for_each_run
from runcast.results.selection import Filter, name_key
from runcast.results.store import queries
from runcast.results.store.database import Database
from runcast.views import record_text as text
from runcast.views.charts import records as charts
from runcast.views.report import Chart, Report, Section
from runcast.web.dependencies import Store
from runcast.web.record_pages import ROWS, filter_fields
from runcast.web.record_tables import record_link, records_table
from runcast.web.rendering import respond
from runcast.web.web_forms import form_in

router = APIRouter()

_CHARTED = 1000
_SERIES = 8
_HOW_IT_RAN = ("batch", "dtype", "quantize", "attention", "channels_last")  # these leave a sample's work as it is

# Draws the records. It adds to the list a note on each kind of result that it leaves off.
Draw = Callable[[list[Record], list[str]], Iterator[Section]]


@router.get("/devices")
def devices_page(request: Request, database: Store) -> Response:
    about = (
        "One workload on different hardware. Sources differ in software and in what they time: open a result to see."
    )
    return _chart_page(request, database, "Across devices", about, _across_devices)


@router.get("/history")
def history_page(request: Request, database: Store) -> Response:
    return _chart_page(request, database, "History", "How a workload's time has changed.", _over_time)


@router.get("/pareto")
def pareto_page(request: Request, database: Store) -> Response:
    about = "What a larger batch, or another device, buys and costs. Only results with both figures appear."
    return _chart_page(request, database, "Latency and throughput", about, _latency_and_throughput)


def _chart_page(request: Request, database: Database, title: str, about: str, draw: Draw) -> Response:
    """Draws the valid results that match the form. With no model chosen, it takes the commonest among the newest."""
    form = form_in(request, [field for field in filter_fields(database) if field.name != "status"], "Show")
    values = form.values()
    found = _timings(database, Filter(**values))
    if "model" not in values and found.records:
        commonest = _groups(found.records, lambda record: name_key(record.model))[0]
        values["model"] = form.typed["model"] = commonest[0].model
        found = _timings(database, Filter(**values))
    notes = [] if found.records else ["No valid result that matches has a time or a throughput."]
    sections = [replace(section, is_detail=True) for section in draw(found.records, notes)]
    if found.is_cut_short:
        notes.append(f"Only the newest {_CHARTED:,} matching results are used.")
    return respond(request, Report(title=title, subtitle=about, sections=sections, notes=notes), form=form)


class _Timings(NamedTuple):
    records: list[Record]
    is_cut_short: bool


def _timings(database: Database, wanted: Filter) -> _Timings:
    records = [entry.record for entry in queries.page(database, replace(wanted, status="ok"), limit=_CHARTED)]
    return _Timings([record for record in records if record.median_seconds or _rate(record)], len(records) == _CHARTED)


def _across_devices(records: list[Record], notes: list[str]) -> Iterator[Section]:
    def slowness(record: Record) -> float:
        return record.median_seconds or -_rate(record)

    records, dtypes = one_for_each_run(records)
    workloads = _groups(records, lambda record: (name_key(record.model), _workload(record), _figure(record)))
    for group in _first_few(workloads, "workloads", notes):
        runs = _groups(group, lambda record: (machine_of(record), dtypes[record.id]))
        best = sorted((min(each, key=slowness) for each in runs), key=slowness)
        shown, figure = best[:ROWS], _figure(group[0])
        caption = "The fastest result of each machine and dtype." + _about_image_sizes(shown)
        if len(best) > ROWS:
            caption += f" The first {ROWS} are shown."
        if any(record.is_percentile for record in shown):
            caption += f" {text.PUBLISHED_NOTE}"
        machines = text.machine_names(shown)
        rows = [
            charts.Ranked(each, _joined(machines[machine_of(each)], dtypes[each.id] or ""), record_link(each).link)
            for each in shown
        ]
        if figure == "time":
            plot = charts.devices_plot(rows)
        else:
            plot = charts.rates_plot(rows, [_rate(record) for record in shown], figure)
            caption += " These results have a throughput and no time."
        yield Chart(title=_joined(group[0].model, _workload(group[0])), caption=caption, plot=plot)
        yield records_table(shown, title="These results as a table", folded=True)


def _about_image_sizes(records: Sequence[Record]) -> str:
    """Those of the usual size are drawn with those that state none."""
    sizes = {record.options.get("image_size") is None for record in records}
    return f" A result that states no image size is taken to have {text.USUAL_IMAGE_SIZE}." if len(sizes) > 1 else ""


def _over_time(records: list[Record], notes: list[str]) -> Iterator[Section]:
    def setup(record: Record) -> object:
        return record.model, record.options, record.choices, machine_of(record)

    timed = _having(one_for_each_run(records).records, charts.median, "a time", notes)
    dated = _having(timed, lambda record: record.measured_at, "the date on which they were measured", notes)
    dated.sort(key=lambda record: record.measured_at or "")
    lines = _first_few(_groups(dated, setup), "lines", notes)
    drawn = sorted((each for runs in lines for each in runs), key=lambda each: each.measured_at or "", reverse=True)
    machines = text.machine_names(drawn)
    series: dict[str, list[Record]] = {}
    for runs in lines:
        name = _joined(runs[0].model, text.workload_text(runs[0]), machines[machine_of(runs[0])])
        series[f"{name} ({len(series) + 1})" if name in series else name] = runs
    if series:
        yield charts.history_chart(series, "One line for each workload and machine.")
        yield records_table(drawn, title="These results, the newest first", folded=len(drawn) > ROWS)


def _latency_and_throughput(records: list[Record], notes: list[str]) -> Iterator[Section]:
    def has_both(record: Record) -> bool:
        return bool(record.median_seconds and record.samples_per_second)

    def work(record: Record) -> str:
        return text.options_text({name: value for name, value in record.options.items() if name not in _HOW_IT_RAN}, {})

    rated = _having(one_for_each_run(records).records, has_both, "a latency or a throughput", notes)
    for group in _first_few(_groups(rated, lambda record: (name_key(record.model), work(record))), "charts", notes):
        front = _pareto_front(group)
        on_front = {record.id for record in front}
        beaten = sorted((record for record in group if record.id not in on_front), key=charts.median)
        yield Chart(
            title=_joined(group[0].model, work(group[0])),
            caption="Up and to the left is better." + _about_image_sizes(group),
            plot=charts.pareto_plot(front, beaten),
        )
        yield records_table(front, title="The results on the front")
        if beaten:
            yield records_table(beaten, title="The results that are beaten on both", folded=True)


def _pareto_front(records: Sequence[Record]) -> list[Record]:
    """Those that no other beats on both latency and throughput, from the lowest latency up."""
    front: list[Record] = []
    for record in sorted(records, key=lambda record: (charts.median(record), -_rate(record))):
        if not front or _rate(record) > _rate(front[-1]):
            front.append(record)
    return front


def _figure(record: Record) -> str:
    """What a record can be ranked by. A published result may have only a throughput."""
    if record.median_seconds:
        return "time"
    return "samples" if record.samples_per_second else "tokens"


def _rate(record: Record) -> float:
    rate: Any = record.samples_per_second or record.reported.get("tokens_per_second")
    return rate if type(rate) in (int, float) and rate > 0 else 0


def _workload(record: Record) -> str:
    """The workload without how it was run: the dtype, the threads and the library."""
    options = {name: value for name, value in record.options.items() if name != "dtype"}
    scenario = {"scenario": record.choices.get("scenario")} if record.batch is None else {}
    return text.options_text(options, scenario)


def _joined(*words: str) -> str:
    return ", ".join(filter(None, words))


def _having(records: list[Record], has: Callable[[Record], object], what: str, notes: list[str]) -> list[Record]:
    kept = list(filter(has, records))
    if lacking := len(records) - len(kept):
        notes.append(f"Left off, for lack of {what}: {lacking} of {len(records)} matching results.")
    return kept


def _groups(records: Sequence[Record], key: Callable[[Record], Any]) -> list[list[Record]]:
    """The records with equal keys, the largest group first."""
    groups = defaultdict(list)
    for record in records:
        groups[json.dumps(key(record), sort_keys=True)].append(record)
    return sorted(groups.values(), key=len, reverse=True)


def _first_few(groups: list[list[Record]], what: str, notes: list[str]) -> list[list[Record]]:
    if len(groups) > _SERIES:
        notes.append(f"{len(groups) - _SERIES} more {what} are left off; narrow the filter.")
    return groups[:_SERIES]
