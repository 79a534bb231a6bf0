"""The report of `run`: a prediction's, with advice by source line and the verdict on its limits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from runcast.base.units import format_bytes, format_seconds
from runcast.jobs.planning.advice import ScriptAdvice, ScriptSuggestion
from runcast.jobs.prediction.largest_tensors import HeldTensors
from runcast.jobs.prediction.predictor import PricedJob
from runcast.jobs.prediction.script_prediction import ScriptPrediction
from runcast.jobs.script_check import FIGURE_NAMES
from runcast.views.prediction_text import rate_unit, unit_cost_text
from runcast.views.report import Cells, Column, Later, Report, Section, Span, Table, Text, table, table_of
from runcast.views.reports.advice import advice_title, moved_price_notes
from runcast.views.reports.growth import change_cell
from runcast.views.reports.prediction import prediction_report
from runcast.views.wording import bytes_text, filled, time_text


def script_report(results: Sequence[PricedJob], against: str | None) -> Report:
    """`against` names the saved run that they were compared with."""
    report = prediction_report(results)
    if report.refusal:
        return report
    found = [each.prediction for each in results if isinstance(each.prediction, ScriptPrediction)]
    devices, *rest = report.sections
    missed = {each.device: each.check.missed for each in found if each.check}
    unchecked = {each.device: each.check.unchecked for each in found if each.check}
    report = replace(report, failure=_sentence("Failed", missed), unchecked=_sentence("Not checked", unchecked))

    def closing() -> Iterator[Section]:
        yield from _advice_sections(found)
        if any(each.check for each in found):
            yield from _check_sections(found, against, report)

    return replace(report, sections=[devices, Later(closing), *rest])


def _sentence(verdict: str, reasons: Mapping[str, Sequence[str]]) -> str:
    """`reasons` are by device."""
    return " ".join(f"{verdict} on {device}: {'; '.join(own)}." for device, own in reasons.items() if own)


def _advice_sections(predictions: Sequence[ScriptPrediction]) -> Iterator[Section]:
    too_large = [each for each in predictions if each.largest_tensors]
    shown = [each for each in too_large if each.advice] or too_large[:1]
    for each in predictions:
        if each in shown:
            yield _tensors_table(each)
        if each.advice:
            yield _advice_table(each.advice, each)


def _tensors_text(held: HeldTensors) -> str:
    """Such as "12 x bf16[8,1024,768]"."""
    shape = f"[{','.join(map(str, held.shape))}]" if held.shape else ""
    return f"{held.count} x {held.dtype}{shape}" if held.count > 1 else f"{held.dtype}{shape}"


def _tensors_table(prediction: ScriptPrediction) -> Table:
    rows = (
        [
            format_bytes(each.size_bytes),
            _tensors_text(each),
            f"{each.what} in {each.module}" if each.module else each.what,
            each.line or "",
        ]
        for each in prediction.largest_tensors
    )
    columns: list[str | Column] = [
        Column("Size", numeric=True, unbroken=True),
        "Tensors",
        "What",
        Column("Line", unbroken=True),
    ]
    return table(columns, rows, title=f"The largest tensors at the peak on {prediction.device}")


def _advice_table(advice: ScriptAdvice, before: ScriptPrediction) -> Table:
    changes = [each for each in advice.changes if isinstance(each, ScriptSuggestion)]
    cells: Cells[ScriptSuggestion] = {"Change": lambda each: each.title}
    cells |= filled({Column("Line", unbroken=True): _first_lines}, changes)
    cells |= {
        ">Time": lambda each: time_text(each.prediction.seconds),
        ">Memory": lambda each: bytes_text(each.prediction.peak_memory_bytes),
    }
    unit = rate_unit(before)
    if advice.fits:
        cells[">Saves"] = lambda each: format_seconds(each.saved_seconds) if each.saved_seconds > 0 else "-"
        cells[f">{unit.title()}/s"] = lambda each: f"{each.speedup:.2f}x"
    else:
        cells[">Saves"] = lambda each: format_bytes(each.saved_bytes) if each.saved_bytes > 0 else "-"
        cells |= filled({f">Cost/M {unit}": lambda each: unit_cost_text(each.prediction)}, changes)
    return table_of(changes, cells, title=advice_title(advice), notes=list(_advice_notes(advice, changes)))


def _first_lines(change: ScriptSuggestion) -> str:
    return "\n".join(dict.fromkeys(edit.lines[0] for edit in change.edits if edit.lines))


def _advice_notes(advice: ScriptAdvice, changes: Sequence[ScriptSuggestion]) -> Iterator[str]:
    edits = {(edit.title, edit.how): edit for change in changes for edit in change.edits}
    for edit in edits.values():
        also = f" Also at {', '.join(edit.lines[1:])}." if len(edit.lines) > 1 else ""
        yield f"{edit.title}: {edit.how}{also}"
    if advice.largest_batch:
        yield f"As the script is, the largest batch that fits is {advice.largest_batch:,}."
    if any("gpus" in each.options for each in changes):
        yield "Each GPU keeps the batch that it has, so more GPUs do more work in a step."
    yield from moved_price_notes(advice)
    if advice.untried:
        yield f"Not tried, since the recording cannot tell: {', '.join(advice.untried)}. Try it in the script."


def _check_sections(predictions: Sequence[ScriptPrediction], against: str | None, report: Report) -> Iterator[Section]:
    rows = []
    for prediction in predictions:
        for change in prediction.check.against if prediction.check else ():
            show = format_bytes if "bytes" in change.figure else format_seconds
            figures = [show(change.old), show(change.new), change_cell(change, prediction.check.max_increase)]
            rows.append([prediction.device, FIGURE_NAMES[change.figure], *figures])
    if rows:
        yield table(["Device", "Total", ">Before", ">After", ">Change"], rows, title=f"Against {against}")
    verdicts = [Span(text, style="bad") for text in (report.failure, report.unchecked) if text]
    yield Text(lines=verdicts or [Span("Passed: every limit is met.", style="good")])
