"""Advice, as a section of a prediction's report."""

from collections.abc import Callable, Iterator

from runcast.jobs.planning.advice import Advice, Suggestion
from runcast.views.notes import price_notes
from runcast.views.prediction_text import rate_unit, unit_cost, unit_cost_text
from runcast.views.report import Cells, Section, Span, Table, Text, table, table_of
from runcast.views.wording import bytes_text, filled, time_text

AdviceLink = Callable[[Suggestion], str]  # gives the address of a change's own prediction

_LOSSY = {"lora_rank": "LoRA", "quantize": "quantisation"}
_LONGEST_LINE_OF_FLAGS = 20


def advice_sections(
    advice: Advice, from_saved_profile: bool, link: AdviceLink | None = None, *, has_price_note: bool = True
) -> Iterator[Section]:
    yield _advice_table(advice, _notes(advice, from_saved_profile), link)
    yield from moved_prices(advice, has_price_note=has_price_note)


def _advice_table(advice: Advice, notes: list[str], link: AdviceLink | None) -> Table:
    title = advice_title(advice)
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
    in_words = [f"{each.flags} ({_uncapitalised(each.title)}): {effect_text(advice, each)}" for each in advice.changes]
    return table_of(advice.changes, cells, title=title, notes=notes, in_words=in_words)


def _uncapitalised(title: str) -> str:
    """A name such as LoRA stays as it is."""
    return title[0].lower() + title[1:] if title.split()[0].istitle() else title


def advice_title(advice: Advice) -> str:
    if not advice.changes:
        return f"No change that was tried makes it {'5% faster' if advice.fits else 'fit'} on {advice.device}."
    if advice.fits:
        return f"To run faster on {advice.device}"
    return f"It does not fit on {advice.device}, but would with"


def effect_text(advice: Advice, change: Suggestion) -> str:
    """Such as "2.10x the tokens a second, in 12.3 GiB"."""
    after, unit = change.prediction, rate_unit(change.prediction)
    memory = bytes_text(after.peak_memory_bytes)
    if advice.fits:
        return f"{change.speedup:.2f}x the {unit} a second, in {memory}"
    cost = f", {unit_cost_text(after)}/M {unit}" if unit_cost(after) else ""
    return f"{memory}, {time_text(after.seconds)}{cost}"


def _flags(change: Suggestion) -> str:
    """Many flags get a line each, so that a terminal does not part one from its value."""
    return change.flags.replace(" --", "\n--") if len(change.flags) > _LONGEST_LINE_OF_FLAGS else change.flags


def moved_prices(advice: Advice, *, has_price_note: bool) -> Iterator[Text]:
    """The price of any other device that it names. `has_price_note`: the report says already where prices are from."""
    notes = price_notes(each.prediction.rental for each in advice.changes if each.prediction.device != advice.device)
    if notes.details:
        yield Text(lines=notes.details, is_detail=has_price_note)


def _notes(advice: Advice, from_saved_profile: bool) -> list[str]:
    notes = []
    if any("dp" in each.options for each in advice.changes):
        notes.append("With --dp N, each GPU runs the whole batch, so a step does N times the work.")
    if lossy := [name for key, name in _LOSSY.items() if any(key in each.options for each in advice.changes)]:
        notes.append(f"What {' or '.join(lossy)} does to the model's quality is not predicted.")
    if advice.untried:
        how = "To try them, give the model instead of its profile." if from_saved_profile else "--advice tries them."
        notes.append(f"Not tried, since they need a new trace: {', '.join(advice.untried)}. {how}")
    return notes
