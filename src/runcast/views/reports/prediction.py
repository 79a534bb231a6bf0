"""The report of `predict` and `run`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from runcast.base.units import format_bytes, format_money, format_seconds
from runcast.jobs.planning.advice import Advice
from runcast.jobs.prediction.predictor import PricedJob
from runcast.jobs.prediction.result import OperatorDifference, Prediction
from runcast.runtimes.caching_allocator import HEADROOM
from runcast.sources.kinds.profiler_trace import ProfiledRun
from runcast.views import prediction_text as text
from runcast.views import wording
from runcast.views.report import Cells, Chart, Figure, Later, Report, Section, Table, table, table_of
from runcast.views.reports.advice import AdviceLink, advice_table
from runcast.views.wording import bytes_text, share_text, time_text

_MODULES_SHOWN = 3
_MOST_DEVICES_BY_MODULE = 8
_MOST_FIGURES = 4
_FITS = {True: "yes", False: "no", None: "unknown"}

StoredTimings = Mapping[str, Sequence[Mapping[str, Any]]]  # by device


def prediction_report(
    results: Sequence[PricedJob],
    *,
    measured: StoredTimings | None = None,
    advise: Callable[[], Sequence[Advice]] = list,
    advice_link: AdviceLink | None = None,
) -> Report:
    """`advise` is called at most once, and only when its advice is about to be shown."""
    predictions, measured, advise = [each.prediction for each in results], measured or {}, cache(advise)
    priced = [each for each in results if not each.prediction.error]

    def document() -> list[dict[str, Any]]:
        return _document(predictions, measured, advise())

    if not priced:
        return Report(document=document, refusal=wording.joined_errors(predictions))
    job, ran = priced[0].job, [each.prediction for each in priced]
    if isinstance(job.source, ProfiledRun):
        return _replayed_report(job.trace.name, predictions, document)
    return Report(
        title=job.trace.name,
        subtitle=f"{text.describe_workload(job.trace)}, {_describe_setup(ran[0])}",
        figures=[Figure(each.device, time_text(each.seconds), is_repeated=True) for each in ran[:_MOST_FIGURES]],
        sections=[
            _devices_table(ran),
            Later(lambda: [advice_table(each, job.source.is_fixed, advice_link) for each in advise()]),
            *_differences_table(ran),
            *_breakdown_tables(ran),
            Later(lambda: _charts(priced), page_only=True),
        ],
        notes=[
            *wording.error_notes(predictions),
            *_measured_notes(measured),
            *_memory_notes(ran),
            *text.footnotes(ran),
        ],
        document=document,
    )


def _replayed_report(name: str, predictions: Sequence[Prediction], document: Callable[[], Any]) -> Report:
    ran = [each for each in predictions if not each.error]
    return Report(
        title=name,
        subtitle=", ".join(["A step that torch.profiler measured", *ran[0].layout.words()]),
        figures=[Figure(each.device, time_text(each.seconds), is_repeated=True) for each in ran[:_MOST_FIGURES]],
        sections=[_devices_table(ran)],
        notes=[*wording.error_notes(predictions), *text.footnotes(ran), "`runcast explain` says where its time goes."],
        document=document,
    )


def _document(
    predictions: Sequence[Prediction], measured: StoredTimings, advice: Sequence[Advice]
) -> list[dict[str, Any]]:
    rows = {each.device: each.to_dict() | {"measured": measured.get(each.device, [])} for each in predictions}
    for each in advice:
        rows[each.device]["advice"] = each.to_dict()
    return list(rows.values())


def _charts(priced: Sequence[PricedJob]) -> Iterator[Chart]:
    from runcast.views.charts.prediction import prediction_charts

    return prediction_charts(priced)


def _describe_setup(prediction: Prediction) -> str:
    """Such as "serving engine, tp 4"."""
    return ", ".join([f"{prediction.engine} engine", *prediction.layout.words(), *prediction.recipe.words()])


def _devices_table(predictions: Sequence[Prediction]) -> Table:
    unit = text.rate_unit(predictions[0])
    always: Cells[Prediction] = {
        "Device": lambda each: each.device,
        ">Time": lambda each: time_text(each.seconds),
        ">80% interval": lambda each: wording.interval_text(each.low_seconds, each.high_seconds),
        f">{unit.title()}/s": text.rate_text,
        ">Memory": lambda each: bytes_text(each.peak_memory_bytes),
        "Fits": lambda each: _FITS[each.fits],
        "Bound": lambda each: each.bound or "",
    }
    where_known: Cells[Prediction] = {
        ">First token": lambda each: time_text(each.prefill_seconds),
        ">Per token": lambda each: time_text(each.decode_step_seconds),
        ">Reserved": lambda each: bytes_text(each.reserved_memory_bytes),
        f">Cost/M {unit}": text.unit_cost_text,
        ">Job time": text.job_text,
        ">Job cost": lambda each: format_money(each.job_cost),
    }
    cells = always | wording.split_off(wording.filled(where_known, predictions))
    return table_of(predictions, cells, title="Devices", terse=True)


def _differences_table(predictions: Sequence[Prediction]) -> Iterator[Table]:
    """They are on the traced device, so all the predictions have the same."""
    if not (differences := next((each.differences for each in predictions if each.differences), ())):
        return
    cells: Cells[OperatorDifference] = {
        "Kernels": lambda each: each.operator,
        ">Launches": lambda each: f"{each.launches:,.0f}" if each.launches else "",
        ">Predicted": lambda each: format_seconds(each.predicted_seconds),
        ">Measured": lambda each: format_seconds(each.measured_seconds),
        ">Ratio": lambda each: (
            f"{each.measured_seconds / each.predicted_seconds:.2f}" if each.predicted_seconds else ""
        ),
    }
    title = f"Where the trace differs from the prediction on {differences[0].device}"
    yield table_of(differences, cells, title=title, caption="In one step, before the correction.")


def _breakdown_tables(predictions: Sequence[Prediction]) -> Iterator[Section]:
    if any(predictions[0].phase_seconds.values()):
        yield _phases_table(predictions)
    if len(predictions) <= _MOST_DEVICES_BY_MODULE:
        yield _modules_table(predictions)


def _phases_table(predictions: Sequence[Prediction]) -> Table:
    phases = [name for name in predictions[0].phase_seconds if any(each.phase_seconds[name] for each in predictions)]
    return table(
        ["Device", *(f">{name.title()}" for name in phases), ">MFU"],
        (
            [each.device, *(time_text(each.phase_seconds[name]) for name in phases), share_text(each.mfu)]
            for each in predictions
        ),
        title="Where a step goes",
        caption="Communication counts only where nothing hides it.",
        terse=True,
    )


def _modules_table(predictions: Sequence[Prediction]) -> Table:
    rows = []
    for prediction in predictions:
        device = prediction.device
        for path, seconds in list(prediction.module_seconds.items())[:_MODULES_SHOWN]:
            share = seconds / (prediction.seconds or 1)
            rows.append([device, path or "(top level)", time_text(seconds), share_text(share)])
            device = ""  # only its first row names it
    return table(["Device", "Costliest modules", ">Time", ">Share"], rows, title="By module", terse=True)


def _measured_notes(measured: StoredTimings) -> Iterator[str]:
    for device, records in measured.items():
        for record in records:
            origin = ", ".join(str(record[key]) for key in ("source", "library", "dtype") if record.get(key))
            seconds = format_seconds(record["median_seconds"])
            source = f"{origin}; record {record['id'][:12]}"
            yield f"{device}: Measured, and not used in the prediction: {seconds} ({source})."


def _memory_notes(predictions: Sequence[Prediction]) -> list[str]:
    where = " on each device" if predictions[0].layout.devices > 1 else ""
    peaks = wording.by_device(predictions, lambda each: [f"At the memory peak{where}: {text.memory_text(each)}."])
    return [*peaks, f"To fit, it must leave {HEADROOM}.", *wording.by_device(predictions, _memory_sum)]


def _memory_sum(prediction: Prediction) -> list[str]:
    peak, headroom = prediction.peak_memory_bytes or 0, prediction.headroom_bytes or 0
    if peak + headroom <= (available := prediction.device_memory_bytes or 0):
        return []
    needed = f"{format_bytes(peak)} at the peak + {format_bytes(headroom)} left free = {format_bytes(peak + headroom)}"
    return [f"It needs {needed}, against the device's {format_bytes(available)}."]
