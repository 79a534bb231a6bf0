"""Advice, as a section of a prediction's report."""

from collections.abc import Callable

from runcast.jobs.planning.advice import Advice, Suggestion
from runcast.views.prediction_text import rate_unit, unit_cost_text
from runcast.views.report import Cells, Span, Table, table, table_of
from runcast.views.wording import by_device, bytes_text, filled, price_notes, time_text

AdviceLink = Callable[[Suggestion], str]  # gives the address of a change's own prediction

_LOSSY = {"lora_rank": "LoRA", "quantize": "quantisation"}
_LONGEST_LINE_OF_FLAGS = 20


def advice_table(advice: Advice, from_saved_profile: bool, link: AdviceLink | None = None) -> Table:
    title, notes = advice_title(advice), _notes(advice, from_saved_profile)
    if not advice.changes:
        return table(["Change"], [], title=title, notes=notes)
    cells: Cells[Suggestion] = {
        "Change": lambda each: Span(each.title, link(each)) if link else each.title,
        ">Time": lambda each: time_text(each.prediction.seconds),
        ">Memory": lambda each: bytes_text(each.prediction.peak_memory_bytes),
    }
    unit = rate_unit(advice.changes[0].prediction)
    if advice.fits:
        cells[f">{unit.title()}/s"] = lambda each: f"{each.speedup:.2f}x"
    else:
        cells |= filled({f">Cost/M {unit}": lambda each: unit_cost_text(each.prediction)}, advice.changes)
    cells["Add"] = _flags
    return table_of(advice.changes, cells, title=title, notes=notes)


def advice_title(advice: Advice) -> str:
    if not advice.changes:
        return f"No change that was tried makes it {'5% faster' if advice.fits else 'fit'} on {advice.device}."
    if advice.fits:
        return f"To run faster on {advice.device}"
    return f"It does not fit on {advice.device}, but would with"


def _flags(change: Suggestion) -> str:
    """Many flags get a line each, so that a terminal does not part one from its value."""
    return change.flags.replace(" --", "\n--") if len(change.flags) > _LONGEST_LINE_OF_FLAGS else change.flags


def moved_price_notes(advice: Advice) -> list[str]:
    """The price of any other device that it names."""
    moved = [each.prediction for each in advice.changes if each.prediction.device != advice.device]
    return [f"{moved[0].device}: {text}" for text in by_device(moved, price_notes)]


def _notes(advice: Advice, from_saved_profile: bool) -> list[str]:
    notes = moved_price_notes(advice)
    if any("dp" in each.options for each in advice.changes):
        notes.append("With --dp, each GPU runs the batch, so a step does that many times the work.")
    if lossy := [name for key, name in _LOSSY.items() if any(key in each.options for each in advice.changes)]:
        notes.append(f"What {' or '.join(lossy)} does to the model's quality is not predicted.")
    if advice.untried:
        how = "Give the model instead of its profile." if from_saved_profile else "--advice tries them."
        notes.append(f"Not tried, for lack of a trace: {', '.join(advice.untried)}. {how}")
    return notes
