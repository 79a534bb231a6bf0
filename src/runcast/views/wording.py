"""Figures and remarks in words, as several kinds of report share them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

from runcast.base.units import format_bytes, format_count, format_money, format_seconds
from runcast.views.report import Cells, Column

T = TypeVar("T")


class OnDevice(Protocol):
    """An answer for one kind of device, such as a prediction or a simulation."""

    @property
    def device(self) -> str: ...

    @property
    def error(self) -> str | None: ...

    @property
    def price_per_hour(self) -> float | None: ...

    @property
    def price_basis(self) -> str | None: ...


A = TypeVar("A", bound=OnDevice)


def time_text(seconds: float | None) -> str:
    return "-" if seconds is None else format_seconds(seconds)


def count_text(count: float | None) -> str:
    return "-" if count is None else format_count(count)


def bytes_text(size: float | None) -> str:
    return "-" if size is None else format_bytes(size)


def share_text(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def interval_text(low_seconds: float | None, high_seconds: float | None) -> str:
    """Such as "12-15 ms", or "900 ms-1.2 s" where the units differ."""
    if low_seconds is None or high_seconds is None:
        return "-"
    low, high = format_seconds(low_seconds), format_seconds(high_seconds)
    number, unit = low.split()
    return f"{number}-{high}" if unit == high.split()[1] else f"{low}-{high}"


def counted(count: int, singular: str, plural: str = "") -> str:
    """Such as "1 thread" or "2 threads"."""
    return f"{count} {singular}" if count == 1 else f"{count} {plural or singular + 's'}"


def about(device: str, text: str) -> str:
    """The text, led by the device unless it names it already."""
    return text if device in text else f"{device}: {text}"


def by_device(answers: Sequence[A], texts: Callable[[A], Iterable[str]]) -> list[str]:
    """Each distinct text once, with the devices that it is about unless that is all of them."""
    devices: dict[str, dict[str, None]] = {}
    for answer in answers:
        for text in texts(answer):
            devices.setdefault(text, {})[answer.device] = None
    everyone = len({answer.device for answer in answers})
    return [text if len(names) == everyone else f"{', '.join(names)}: {text}" for text, names in devices.items()]


def price_notes(answer: OnDevice) -> list[str]:
    if not answer.price_per_hour:
        return []
    return [f"Cost at {format_money(answer.price_per_hour)} a device-hour ({answer.price_basis})."]


def error_notes(answers: Sequence[OnDevice]) -> list[str]:
    return [about(answer.device, answer.error) for answer in answers if answer.error]


def joined_errors(answers: Sequence[OnDevice]) -> str:
    """Each distinct error once, as the refusal of a question that no device can answer."""
    return " ".join(dict.fromkeys(answer.error for answer in answers if answer.error))


def filled(cells: Cells[T], items: Sequence[T]) -> Cells[T]:
    """Those of the columns in which some item has more than a dash."""
    return {header: cell for header, cell in cells.items() if any(cell(item) != "-" for item in items)}


def split_off(cells: Cells[T]) -> Cells[T]:
    """The same columns, which a terminal prints as a table of their own under those before them."""
    if not cells:
        return {}
    (first, cell), *rest = cells.items()
    return {replace(Column.of(first), splits=True): cell, **dict(rest)}
