"""Which notes could change a decision, and which are only details."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from runcast.base.units import format_money
from runcast.hardware.price_list import Price
from runcast.views.wording import about, counted

# Notes on how an answer was worked out, where nothing is in doubt. Any note that is not listed here is shown.
ROUTINE = (
    "Fitted on published timings of ",
    " kernels timed on this device ",
    "Measured in the trace.",
    "From the datasheet, and kernels' efficiencies that are fitted on public runs",
    "The others lie in line with them.",
    "Shapes are rescaled from a trace",
    " layouts were screened, and the best were predicted in full.",
    "Servers that share a node each need their own GPUs",
    ", as the checkpoint asks.",
    "there is no steady latency",  # the verdict and the table say that it is overloaded
)

_MOST_NAMED = 3


class OnDevice(Protocol):
    """An answer for one kind of device, such as a prediction or a simulation."""

    @property
    def device(self) -> str: ...

    @property
    def error(self) -> str | None: ...


A = TypeVar("A", bound=OnDevice)


class Notes(NamedTuple):
    """A report's `notes` and its `detail_notes`."""

    key: Sequence[str] = ()
    details: Sequence[str] = ()


def joined(*parts: Notes) -> Notes:
    key = dict.fromkeys(note for part in parts for note in part.key)
    details = dict.fromkeys(note for part in parts for note in part.details if note not in key)
    return Notes(list(key), list(details))


def is_routine(note: str) -> bool:
    return any(words in note for words in ROUTINE)


def sorted_notes(notes: Iterable[str]) -> Notes:
    notes = list(notes)
    return Notes([note for note in notes if not is_routine(note)], [note for note in notes if is_routine(note)])


def device_notes(answers: Sequence[A], texts: Callable[[A], Iterable[str]], shown: Sequence[A] | None = None) -> Notes:
    """Each distinct text once, led by the devices that it is about unless that is all of them.

    What is said of a device outside `shown`, the rows that a terminal prints, is a detail.
    """
    devices: dict[str, dict[str, None]] = {}
    for answer in answers:
        for text in filter(None, texts(answer)):
            devices.setdefault(text, {})[answer.device] = None
    everyone = {answer.device for answer in answers}
    in_table = everyone if shown is None else {answer.device for answer in shown}
    key: list[str] = []
    details: list[str] = []
    for text, names in devices.items():
        if len(names) == len(everyone):
            (details if is_routine(text) else key).append(text)
            continue
        noted = [] if is_routine(text) else [name for name in names if name in in_table]
        if noted:
            key.append(f"{', '.join(noted)}: {text}")
        if others := [name for name in names if name not in noted]:
            details.append(f"{', '.join(others)}: {text}")
    return Notes(key, details)


def as_details(notes: Notes) -> Notes:
    return Notes((), [*notes.key, *notes.details])


def error_notes(answers: Sequence[OnDevice]) -> Notes:
    """Of many devices that cannot run it, the first one's reason stands for all."""
    errors = list(dict.fromkeys(about(answer.device, answer.error) for answer in answers if answer.error))
    if len(errors) <= _MOST_NAMED:
        return Notes([f"Left out: {error}" for error in errors])
    return Notes([f"{counted(len(errors), 'device')} cannot run it. For example, {errors[0]}"], errors[1:])


def joined_errors(answers: Sequence[OnDevice]) -> str:
    """Each distinct error on a line, as the refusal of a question that no device can answer."""
    return "\n".join(dict.fromkeys(answer.error for answer in answers if answer.error))


def price_notes(prices: Iterable[Price | None]) -> Notes:
    """One note says where all the prices are from. Each device's own price and provider are details."""
    known = list({price.device: price for price in prices if price}.values())
    if not known:
        return Notes()
    details = [
        f"{price.device} costs {format_money(price.per_hour, price.currency)} an hour ({price.basis})."
        for price in known
    ]
    return Notes([_source_of(known)], details)


def _source_of(prices: Sequence[Price]) -> str:
    own = [price for price in prices if price.provider is None]
    listed = [price for price in prices if price.provider is not None]
    sources = []
    if own:
        sources.append(f"your price of {_rate(own[0])}" if len(own) == 1 else "your prices")
    if listed:
        which = _rate(listed[0]) if len(prices) == 1 else "listed prices"
        sources.append(f"{which}{' for the rest' if own else ''}: US dollars on demand, as of {dates_text(listed)}")
    return f"Costs use {', and '.join(sources)}."


def dates_text(listed: Sequence[Price]) -> str:
    dates = sorted({price.date or "" for price in listed})
    return dates[0] if len(dates) == 1 else f"{dates[0]} to {dates[-1]}"


def _rate(price: Price) -> str:
    return f"{format_money(price.per_hour, price.currency)} a device-hour"
