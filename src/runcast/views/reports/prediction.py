"""The report of `predict` and `run`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from runcast.base.units import format_apart, format_bytes, format_seconds
from runcast.jobs.planning.advice import Advice
from runcast.jobs.prediction.predictor import PricedJob
from runcast.jobs.prediction.result import OperatorDifference, Prediction
from runcast.runtimes.caching_allocator import HEADROOM
from runcast.sources.kinds.profiler_trace import ProfiledRun
from runcast.views import prediction_text as text
from runcast.views import wording
from runcast.views.notes import Notes, as_details, device_notes, error_notes, joined, joined_errors
from runcast.views.prediction_verdict import prediction_verdict
from runcast.views.report import Cells, Chart, Figure, Later, Report, Section, Table, table, table_of
from runcast.views.reports.advice import AdviceLink, advice_sections
from runcast.views.wording import bytes_text, share_text, step_name, time_text

_MODULES_SHOWN = 3
_MOST_DEVICES_BY_MODULE = 8
_MOST_DEVICES_UNCUT = 12
_DEVICES_SHOWN = 8  # of a longer list
_MOST_FIGURES = 4
_TIGHT_SHARE = 0.95  # of a device's memory
_FITS = {True: "yes", False: "no", None: "unknown"}

StoredTimings = Mapping[str, Sequence[Mapping[str, Any]]]  # by device


def prediction_report(
    results: Sequence[PricedJob],
    *,
    measured: StoredTimings | None = None,
    advise: Callable[[], Sequence[Advice]] = list,
    advice_link: AdviceLink | None = None,
    params: int | None = None,
) -> Report:
    """`advise` is called at most once, and only when its advice is about to be shown. The verdict states `params`."""
    predictions, measured, advise = [each.prediction for each in results], measured or {}, cache(advise)
    priced = [each for each in results if not each.prediction.error]

    def document() -> list[dict[str, Any]]:
        return _document(predictions, measured, advise())

    if not priced:
        return Report(document=document, refusal=joined_errors(predictions))
    job, ran = priced[0].job, [each.prediction for each in priced]
    if isinstance(job.source, ProfiledRun):
        return _replayed_report(job.trace.name, predictions, document)
    shown, has_price = _shown(ran), any(each.rental for each in ran)

    def advice() -> Iterator[Section]:
        for each in advise():
            yield from advice_sections(each, job.source.is_fixed, advice_link, has_price_note=has_price)

    notes = joined(
        error_notes(predictions),
        Notes(list(_measured_notes(measured))),
        _memory_notes(ran, shown),
        text.footnotes(ran, shown),
    )
    return Report(
        title=job.trace.name,
        subtitle=f"{text.describe_workload(job.trace)}, {_describe_setup(ran[0])}",
        verdict=prediction_verdict(job.trace.name, step_name(job.trace.options.mode), predictions, params),
        figures=_figures(shown),
        sections=[
            _devices_table(ran, shown),
            Later(advice),
            *_differences_table(ran),
            *_breakdown_tables(ran),
            Later(lambda: _charts(priced), page_only=True),
        ],
        notes=notes.key,
        detail_notes=notes.details,
        document=document,
    )


def _replayed_report(name: str, predictions: Sequence[Prediction], document: Callable[[], Any]) -> Report:
    ran = [each for each in predictions if not each.error]
    shown = _shown(ran)
    notes = joined(error_notes(predictions), text.footnotes(ran, shown))
    return Report(
        title=name,
        subtitle=", ".join(["A step that torch.profiler measured", *ran[0].layout.words()]),
        verdict=prediction_verdict(name, "a step", predictions),
        figures=_figures(shown),
        sections=[_devices_table(ran, shown)],
        next_steps=["`runcast explain` says where the step's time goes."],
        notes=notes.key,
        detail_notes=notes.details,
        document=document,
    )


def _shown(predictions: Sequence[Prediction]) -> Sequence[Prediction]:
    """Of many devices: the fastest that it fits on and the cheapest of all those, or else the largest."""
    if len(predictions) <= _MOST_DEVICES_UNCUT:
        return predictions
    fitting = sorted((each for each in predictions if each.fits is not False), key=lambda each: each.seconds or 0)
    cheapest = sorted((each for each in fitting if text.unit_cost(each)), key=lambda each: text.unit_cost(each) or 0)
    too_small = [each for each in predictions if each.fits is False]
    too_small.sort(key=lambda each: -(each.device_memory_bytes or 0))
    names = dict.fromkeys(each.device for each in (*cheapest[: _DEVICES_SHOWN // 2], *fitting, *too_small))
    chosen = list(names)[:_DEVICES_SHOWN]
    return [each for each in (*fitting, *too_small) if each.device in chosen]


def _figures(predictions: Sequence[Prediction]) -> list[Figure]:
    figures = []
    for each in predictions[:_MOST_FIGURES]:
        if each.fits is False:
            value, detail = "Does not fit", f"it needs {format_bytes(text.needed_bytes(each))}"
        else:
            value, detail = time_text(each.seconds), "" if each.fits else "if it fits"
        figures.append(Figure(each.device, value, detail, is_repeated=True))
    return figures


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


def _devices_table(predictions: Sequence[Prediction], shown: Sequence[Prediction]) -> Table:
    unit = text.rate_unit(predictions[0])
    always: Cells[Prediction] = {
        "Device": lambda each: each.device,
        "Fits": lambda each: _FITS[each.fits],
        ">Memory": lambda each: bytes_text(each.peak_memory_bytes),
        ">Time": lambda each: time_text(each.seconds),
        ">80% interval": lambda each: wording.interval_text(each.low_seconds, each.high_seconds),
    }
    per_unit: Cells[Prediction] = {f">{unit.title()}/s": text.rate_text, f">Cost/M {unit}": text.unit_cost_text}
    per_job: Cells[Prediction] = {">Job time": text.job_text, ">Job cost": text.job_cost_text}
    main, others = (per_job, per_unit) if any(each.job_hours for each in predictions) else (per_unit, per_job)
    others |= {
        "Bound": lambda each: each.bound or "-",
        ">First token": lambda each: time_text(each.prefill_seconds),
        ">Per token": lambda each: time_text(each.decode_step_seconds),
        ">Reserved": lambda each: bytes_text(each.reserved_memory_bytes),
    }
    cells = always | wording.filled(main, predictions) | wording.as_detail(wording.filled(others, predictions))
    excerpt = wording.first_rows(predictions, shown, "devices")
    return table_of(predictions, cells, title="Devices", terse=True, excerpt=excerpt)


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
    yield table_of(differences, cells, title=title, caption="In one step, before the correction.", is_detail=True)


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
        is_detail=True,
    )


def _modules_table(predictions: Sequence[Prediction]) -> Table:
    rows = []
    for prediction in predictions:
        device = prediction.device
        for path, seconds in list(prediction.module_seconds.items())[:_MODULES_SHOWN]:
            share = seconds / (prediction.seconds or 1)
            rows.append([device, path or "(top level)", time_text(seconds), share_text(share)])
            device = ""  # only its first row names it
    return table(
        ["Device", "Costliest modules", ">Own time", ">Share"], rows, title="By module", terse=True, is_detail=True
    )


def _measured_notes(measured: StoredTimings) -> Iterator[str]:
    for device, records in measured.items():
        for record in records:
            origin = ", ".join(str(record[key]) for key in ("source", "library", "dtype") if record.get(key))
            seconds = format_seconds(record["median_seconds"])
            source = f"{origin}; record {record['id'][:12]}"
            yield f"{device}: Measured, and not used in the prediction: {seconds} ({source})."


def _memory_notes(predictions: Sequence[Prediction], shown: Sequence[Prediction]) -> Notes:
    """What takes the memory matters where it does not fit. The sum matters where the peak alone would mislead."""
    where = " on each device" if predictions[0].layout.devices > 1 else ""
    too_large = [each for each in shown if each.fits is False]
    peaks = device_notes(predictions, lambda each: [f"At the memory peak{where}: {text.memory_text(each)}."], too_large)
    sums = device_notes(predictions, _memory_sum, [each for each in shown if _is_close(each)])
    return joined(
        peaks if too_large else as_details(peaks),
        sums if len(predictions) == 1 or any(map(_is_close, shown)) else as_details(sums),
        Notes(["Where it does not fit, the times are those that enough memory would give."] if too_large else []),
        Notes(details=[f"To fit, it must leave {HEADROOM}."]),
    )


def _is_close(prediction: Prediction) -> bool:
    """It takes nearly all of the device's memory, or only the room that must stay free keeps it from fitting."""
    available = prediction.device_memory_bytes or 0
    return (prediction.peak_memory_bytes or 0) <= available < text.needed_bytes(prediction) / _TIGHT_SHARE


def _memory_sum(prediction: Prediction) -> list[str]:
    needed_bytes, available_bytes = text.needed_bytes(prediction), prediction.device_memory_bytes or 0
    if needed_bytes <= _TIGHT_SHARE * available_bytes:
        return []
    needed, available = format_apart(format_bytes, needed_bytes, available_bytes)
    if needed_bytes <= available_bytes:
        return [f"It only just fits: with the room that must stay free, it needs {needed} of {available}."]
    peak, headroom = bytes_text(prediction.peak_memory_bytes), bytes_text(prediction.headroom_bytes)
    return [f"It needs {peak} at the peak + {headroom} left free = {needed}, against the device's {available}."]
