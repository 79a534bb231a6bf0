"""The report of `explain`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from runcast.base.units import format_money
from runcast.jobs.explaining.finding import Finding
from runcast.jobs.explaining.operator_times import OperatorTime
from runcast.jobs.explaining.result import Explanation, RankStep
from runcast.views import wording
from runcast.views.explanation_text import PARTS, shapes_text, short_name, short_place
from runcast.views.notes import Notes, device_notes, error_notes, joined, joined_errors, price_notes
from runcast.views.report import Cells, Column, Figure, Later, Report, Section, Table, table, table_of
from runcast.views.wording import bytes_text, counted, share_text, time_text

if TYPE_CHECKING:
    from runcast.jobs.prediction.trace_prediction import TracePrediction

_DOING = {
    "compute": "computing",
    "communication": "communication that nothing hides",
    "loading": "waiting for data",
    "host": "waiting for the host",
}
_FITS = {True: "yes", False: "no", None: "-"}
_FINDINGS_IN_WORDS = 3
_MOST_DEVICES = 8
_MOST_OPERATORS = 20
_SHAPES_ON_PAGE = 100
# An operator's few calls on shapes without a formula do not hide what is expected of the rest.
_LEAST_EXPECTED_SHARE = 0.98


def explanation_report(explanation: Explanation) -> Report:
    predictions = explanation.predictions
    predicted = [each for each in predictions if not each.error]
    if predictions and not predicted:
        return Report(document=explanation.to_dict, refusal=joined_errors(predictions))
    shown = sorted(predicted, key=_fitting_and_fast)[:_MOST_DEVICES] if len(predicted) > _MOST_DEVICES else predicted
    notes = joined(
        Notes(explanation.notes),
        error_notes(predictions),
        device_notes(predicted, lambda each: each.notes, shown),
        price_notes(each.rental for each in predicted),
    )
    return Report(
        title=Path(explanation.trace).name,
        subtitle=_subtitle(explanation),
        verdict=_verdict(explanation, predicted),
        figures=_figures(explanation),
        sections=[
            *_predictions_table(predicted, shown),
            _breakdown_table(explanation, is_detail=bool(predicted)),
            Later(lambda: _breakdown_chart(explanation), page_only=True),
            _findings_table(explanation),
            *_ranks_table(explanation),
            _operators_table(explanation),
            Later(lambda: _details(explanation), page_only=True, is_detail=True),
        ],
        notes=notes.key,
        detail_notes=notes.details,
        document=explanation.to_dict,
    )


def _fitting_and_fast(prediction: TracePrediction) -> tuple[bool, float]:
    return prediction.fits is False, prediction.seconds or 0.0


def _subtitle(explanation: Explanation) -> str:
    words = [counted(explanation.steps, "step")]
    if explanation.steps_found_by and explanation.steps_found_by != "ProfilerStep ranges":
        words[0] += f", found by {explanation.steps_found_by}"
    if explanation.ranks or (explanation.world_size or 1) > 1:
        words.append(f"rank {explanation.rank}" + (f" of {explanation.world_size}" if explanation.world_size else ""))
    return ", ".join(words)


def _verdict(explanation: Explanation, predicted: Sequence[TracePrediction]) -> str:
    parts = explanation.breakdown_seconds
    largest = max(parts, key=parts.__getitem__)
    what = "A step takes" if explanation.steps_found_by else "The trace spans"
    device = "the CPU" if explanation.device == "cpu" else explanation.device or explanation.gpu or "its GPU"
    doing = "Python and other work between operators" if (device, largest) == ("the CPU", "host") else _DOING[largest]
    clauses = [
        f"{what} {time_text(explanation.step_seconds)} on {device}, "
        f"and {_share(parts[largest], explanation.step_seconds)} of that is {doing}"
    ]
    if explanation.awaited_rank is not None:
        clauses.append(f"the others wait for rank {explanation.awaited_rank}")
    if predicted:
        clauses.append(_elsewhere(predicted))
    return f"{'; '.join(clauses)}."


def _elsewhere(predicted: Sequence[TracePrediction]) -> str:
    best = min(predicted, key=_fitting_and_fast)
    if best.fits is False:
        return f"it does not fit on {best.device if len(predicted) == 1 else 'any of the other devices'}"
    where = f"{best.device}, the fastest," if len(predicted) > 1 else best.device
    takes = f"on {where} it would take {wording.sure_time_text(best.seconds, best.low_seconds, best.high_seconds)}"
    if best.cost_per_thousand_steps:
        return f"{takes}, for {format_money(best.cost_per_thousand_steps, best.currency)} a thousand steps"
    return takes


def _share(part: float, whole: float) -> str:
    return share_text(part / whole if whole else None)


def _figures(explanation: Explanation) -> list[Figure]:
    figures = [
        Figure("Step", time_text(explanation.step_seconds), is_repeated=True),
        Figure("Kernels", time_text(explanation.kernel_seconds), is_repeated=True),
    ]
    if explanation.collective_seconds:
        figures.append(
            Figure("Collectives", time_text(explanation.collective_seconds), "hidden or not", is_detail=True)
        )
    if explanation.peak_memory_bytes is not None:
        reserved = f"{bytes_text(explanation.reserved_memory_bytes)} reserved"
        figures.append(Figure("Peak memory", bytes_text(explanation.peak_memory_bytes), reserved, is_detail=True))
    return figures


def _breakdown_table(explanation: Explanation, *, is_detail: bool) -> Table:
    names = PARTS | ({"host": "Between operators"} if explanation.device == "cpu" else {})
    rows = [
        [names[part], time_text(seconds if seconds >= 1e-9 else 0), _share(seconds, explanation.step_seconds)]
        for part, seconds in explanation.breakdown_seconds.items()
    ]
    return table(
        ["Where it goes", ">Time", ">Share"], rows, title="Breakdown", terse=True, half_width=True, is_detail=is_detail
    )


def _breakdown_chart(explanation: Explanation) -> Iterator[Section]:
    from runcast.views.charts.explanation import breakdown_chart

    yield breakdown_chart(explanation)


def _ranks_table(explanation: Explanation) -> Iterator[Table]:
    if not explanation.ranks:
        return
    cells: Cells[RankStep] = {
        "Rank": lambda each: str(each.rank),
        ">Step": lambda each: time_text(each.step_seconds),
        ">Computing": lambda each: time_text(each.breakdown_seconds["compute"]),
        ">Communication": lambda each: time_text(each.breakdown_seconds["communication"]),
        ">Data": lambda each: time_text(each.breakdown_seconds["loading"]),
        ">Host": lambda each: time_text(each.breakdown_seconds["host"]),
    }
    yield table_of(explanation.ranks, cells, title="Ranks", terse=True, is_detail=True)


def _predictions_table(predictions: Sequence[TracePrediction], shown: Sequence[TracePrediction]) -> Iterator[Table]:
    if not predictions:
        return
    always: Cells[TracePrediction] = {
        "Device": lambda each: each.device,
        ">Step": lambda each: time_text(each.seconds),
        ">80% interval": lambda each: wording.interval_text(each.low_seconds, each.high_seconds),
        ">Kernels": lambda each: time_text(each.kernel_seconds),
    }
    where_known: Cells[TracePrediction] = {
        ">Memory": lambda each: bytes_text(each.peak_memory_bytes),
        "Fits": lambda each: _FITS[each.fits],
        ">Cost/k steps": lambda each: format_money(each.cost_per_thousand_steps, each.currency),
    }
    replicas = predictions[0].dp
    yield table_of(
        predictions,
        always | wording.filled(where_known, predictions),
        title="Predicted" + (f", on {replicas} GPUs" if replicas > 1 else ""),
        excerpt=wording.first_rows(predictions, shown, "devices"),
    )


def _findings_table(explanation: Explanation) -> Table:
    findings = explanation.findings
    if not findings:
        return table(["Finding"], [], title="Nothing that was checked would save 2% of the step.")
    cells: Cells[Finding] = {
        Column("Saves up to", numeric=True, unbroken=True): lambda each: time_text(each.saved_seconds),
        "Finding": _finding_text,
    }
    notes = ["The savings overlap, and do not add up."] if len(findings) > 1 else []
    in_words = [
        f"Saves up to {time_text(each.saved_seconds)}: {_finding_text(each, num_places=1)}"
        for each in findings[:_FINDINGS_IN_WORDS]
    ]
    if others := len(findings) - len(in_words):
        in_words.append(f"--verbose has {counted(others, 'more finding')}.")
    return table_of(findings, cells, title="What would make it faster", notes=notes, in_words=in_words)


def _finding_text(finding: Finding, num_places: int | None = None) -> str:
    where = f" Where: {'; '.join(map(short_place, finding.places[:num_places]))}." if finding.places else ""
    return f"{finding.title} {finding.advice}{where}"


def _operators_table(explanation: Explanation) -> Table:
    by_name: dict[str, list[OperatorTime]] = defaultdict(list)
    for each in explanation.operators:
        by_name[each.name].append(each)
    groups = sorted(by_name.values(), key=_seconds, reverse=True)[:_MOST_OPERATORS]
    always: Cells[list[OperatorTime]] = {
        "Operator": lambda group: short_name(group[0].name),
        ">Calls": lambda group: _calls_text(sum(each.calls for each in group)),
        ">Time": lambda group: time_text(_seconds(group)),
        ">Share": lambda group: _share(_seconds(group), explanation.kernel_seconds),
    }
    return table_of(
        groups,
        always | wording.filled({">Expected": _expected_text}, groups),
        title=f"The slowest operators, of {time_text(explanation.kernel_seconds)} in kernels",
        is_detail=True,
    )


def _seconds(operators: Sequence[OperatorTime]) -> float:
    return sum(each.seconds for each in operators)


def _calls_text(calls: float) -> str:
    return f"{calls:,.0f}" if calls >= 10 else f"{calls:.2g}"


def _expected_text(operators: Sequence[OperatorTime]) -> str:
    priced = [each for each in operators if each.expected_seconds is not None]
    if not priced or _seconds(priced) < _LEAST_EXPECTED_SHARE * _seconds(operators):
        return "-"
    return time_text(sum(each.expected_seconds or 0.0 for each in priced))


def _details(explanation: Explanation) -> Iterator[Section]:
    from runcast.views.charts.explanation import roofline_charts

    yield from roofline_charts(explanation)
    shaped = [each for each in explanation.operators if each.shapes][:_SHAPES_ON_PAGE]
    if not shaped:
        return
    cells: Cells[OperatorTime] = {
        "Operator": lambda each: short_name(each.name),
        "Inputs": lambda each: f"{each.dtype or ''} {shapes_text(each)}".strip(),
        ">Calls": lambda each: _calls_text(each.calls),
        ">Time": lambda each: time_text(each.seconds),
        ">Expected": lambda each: time_text(each.expected_seconds),
        "Source": lambda each: short_place(each.source or "-"),
    }
    yield table_of(shaped, wording.filled(cells, shaped), title="The slowest operators, by shape", folded=True)
