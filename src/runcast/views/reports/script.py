"""The report of `run`: a prediction's, with advice by source line and the verdict on its limits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from runcast.base.units import format_bytes, format_seconds
from runcast.jobs.planning.advice import ScriptAdvice, ScriptSuggestion
from runcast.jobs.planning.advice_wording import ScriptEdit
from runcast.jobs.prediction.largest_tensors import HeldTensors
from runcast.jobs.prediction.predictor import PricedJob
from runcast.jobs.prediction.script_prediction import ScriptPrediction
from runcast.jobs.script_check import FIGURE_NAMES
from runcast.views.prediction_text import rate_unit, unit_cost_text
from runcast.views.report import Cells, Column, Report, Section, Span, Table, Text, table, table_of
from runcast.views.reports.advice import advice_title, effect_text, moved_prices
from runcast.views.reports.growth import before_and_after, change_cell
from runcast.views.reports.prediction import prediction_report
from runcast.views.wording import bytes_text, filled, time_text


def script_report(results: Sequence[PricedJob], against: str | None) -> Report:
    """`against` names the saved run that they were compared with."""
    found = [each.prediction for each in results if isinstance(each.prediction, ScriptPrediction)]
    report = prediction_report(results, params=found[0].profile.params)
    if report.refusal:
        return report
    devices, *rest = report.sections
    missed = {each.device: each.check.missed for each in found if each.check}
    unchecked = {each.device: each.check.unchecked for each in found if each.check}
    report = replace(report, failure=_sentence("Failed", missed), unchecked=_sentence("Not checked", unchecked))
    checks: list[Section] = []
    if any(each.check for each in found):
        checks = list(_check_sections(found, against, report))
        report = replace(report, verdict=f"{_outcome(report)}; {report.verdict}")
    return replace(report, sections=[devices, *checks, *_advice_sections(found), *rest])


def _outcome(report: Report) -> str:
    if report.failure:
        return "A check failed"
    return "A check could not be made" if report.unchecked else "Every check passed"


def _sentence(verdict: str, reasons: Mapping[str, Sequence[str]]) -> str:
    """`reasons` are by device."""
    return " ".join(f"{verdict} on {device}: {'; '.join(own)}." for device, own in reasons.items() if own)


def _advice_sections(predictions: Sequence[ScriptPrediction]) -> Iterator[Section]:
    too_large = [each for each in predictions if each.largest_tensors]
    shown = [each for each in too_large if each.advice] or too_large[:1]
    has_price = any(each.rental for each in predictions)
    for each in predictions:
        if each in shown:
            yield _tensors_table(each)
        if each.advice:
            yield _advice_table(each.advice, each)
            yield from _how_to_edit(each.advice)
            yield from moved_prices(each.advice, has_price_note=has_price)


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
    return table(columns, rows, title=f"The largest tensors at the peak on {prediction.device}", is_detail=True)


def _advice_table(advice: ScriptAdvice, before: ScriptPrediction) -> Table:
    changes = _changes(advice)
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
    in_words = [_change_text(advice, each, changes[:number]) for number, each in enumerate(changes)]
    notes = list(_advice_notes(advice, changes))
    return table_of(changes, cells, title=advice_title(advice), notes=notes, in_words=in_words)


def _first_lines(change: ScriptSuggestion) -> str:
    return "\n".join(dict.fromkeys(edit.lines[0] for edit in change.edits if edit.lines))


def _change_text(advice: ScriptAdvice, change: ScriptSuggestion, earlier: Sequence[ScriptSuggestion]) -> str:
    """An edit that an earlier change explains is not explained again."""
    explained = {edit for each in earlier for edit in each.edits}
    edits = [_edit_text(edit) for edit in change.edits if edit not in explained]
    return " ".join([f"{change.title}: {effect_text(advice, change)}.", *edits])


def _edit_text(edit: ScriptEdit) -> str:
    return f"{edit.how.removesuffix('.')} ({', '.join(edit.lines)})." if edit.lines else edit.how


def _how_to_edit(advice: ScriptAdvice) -> Iterator[Text]:
    """For where the advice is a table, which has no room for this."""
    edits = {(edit.title, edit.how): edit for change in _changes(advice) for edit in change.edits}
    if edits:
        lines = [f"{edit.title}: {_edit_text(edit)}" for edit in edits.values()]
        yield Text(title=f"How to make the changes for {advice.device}", lines=lines, is_detail=True)


def _changes(advice: ScriptAdvice) -> list[ScriptSuggestion]:
    return [each for each in advice.changes if isinstance(each, ScriptSuggestion)]


def _advice_notes(advice: ScriptAdvice, changes: Sequence[ScriptSuggestion]) -> Iterator[str]:
    if advice.largest_batch:
        yield f"As the script is, the largest batch that fits is {advice.largest_batch:,}."
    if any("gpus" in each.options for each in changes):
        yield "Each GPU keeps the batch that it has, so more GPUs do more work in a step."
    if advice.untried:
        yield f"Not tried, since the recording cannot tell: {', '.join(advice.untried)}. Try it in the script."


def _check_sections(predictions: Sequence[ScriptPrediction], against: str | None, report: Report) -> Iterator[Section]:
    rows = []
    for prediction in predictions:
        for change in prediction.check.against if prediction.check else ():
            show = format_bytes if "bytes" in change.figure else format_seconds
            limit = prediction.check.max_increase
            figures = [*before_and_after(show, change, limit), change_cell(change, limit)]
            rows.append([prediction.device, FIGURE_NAMES[change.figure], *figures])
    if rows:
        in_words = [f"{name} on {device}: from {old} to {new}." for device, name, old, new, _ in rows]
        headers = ["Device", "Total", ">Before", ">After", ">Change"]
        yield table(headers, rows, title=f"Against {against}", in_words=in_words)
    verdicts = [Span(text, style="bad") for text in (report.failure, report.unchecked) if text]
    yield Text(lines=verdicts or [Span("Passed: every limit is met.", style="good")])
