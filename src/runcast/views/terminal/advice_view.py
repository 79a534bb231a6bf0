"""Advice in the terminal, and the wording that its page shares."""

from collections.abc import Callable, Iterator

from rich.console import RenderableType
from rich.text import Text

from runcast.base.units import format_bytes, format_money
from runcast.jobs.planning.advice import Advice, Suggestion
from runcast.views.terminal.console import plain, table
from runcast.views.terminal.prediction_view import bullets, by_device, price_text, rate_unit, time_text, unit_cost

_LOSSY = {"lora_rank": "LoRA", "quantize": "quantisation"}


def advice_title(advice: Advice) -> str:
    if advice.changes:
        return (
            f"To run faster on {advice.device}"
            if advice.fits
            else f"It does not fit on {advice.device}, but would with"
        )
    return f"No change that was tried makes it {'5% faster' if advice.fits else 'fit'} on {advice.device}."


def advice_columns(advice: Advice) -> dict[str, Callable[[Suggestion], str]]:
    columns: dict[str, Callable[[Suggestion], str]] = {
        ">Time": lambda each: time_text(each.prediction.seconds),
        ">Memory": lambda each: format_bytes(each.prediction.peak_memory_bytes or 0),
    }
    unit = rate_unit(advice.changes[0].prediction)
    if advice.fits:
        columns[f">{unit.title()}/s"] = lambda each: f"{each.speedup:.2f}x"
    elif any(unit_cost(each.prediction) for each in advice.changes):
        columns[f">Cost/M {unit}"] = lambda each: format_money(unit_cost(each.prediction))
    return columns


def advice_notes(advice: Advice, how_to_try: str) -> list[str]:
    moved = [each.prediction for each in advice.changes if each.prediction.device != advice.device]
    notes = [f"{moved[0].device}: {text}" for text in by_device(moved, price_text)]
    if any("dp" in each.options for each in advice.changes):
        notes.append("With --dp, each GPU runs the batch, so a step does that many times the work.")
    if lossy := [name for key, name in _LOSSY.items() if any(key in each.options for each in advice.changes)]:
        notes.append(f"What {' or '.join(lossy)} does to the model's quality is not predicted.")
    if advice.untried:
        notes.append(f"Not tried, for lack of a trace: {', '.join(advice.untried)}. {how_to_try}")
    return notes


def advice_view(advice: Advice, how_to_try: str) -> Iterator[RenderableType]:
    yield from ("", Text(plain(advice_title(advice)), style="bold"))
    if advice.changes:
        columns = advice_columns(advice)
        rows = table("Change", *columns, "Add")
        for change in advice.changes:
            flags = plain(change.flags).replace(" --", "\n--") if len(change.flags) > 20 else plain(change.flags)
            rows.add_row(change.title, *(cell(change) for cell in columns.values()), flags)
        yield from ("", rows)
    if notes := advice_notes(advice, how_to_try):
        yield from ("", bullets(notes))
