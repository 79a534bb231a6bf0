"""Figures and remarks in words, as several kinds of report share them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from runcast.base.units import format_bytes, format_count, format_seconds
from runcast.views.report import Cells, Column, Excerpt

T = TypeVar("T")

_STEPS = {"train": "a training step", "forward": "a forward pass", "generate": "a whole generation"}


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


def sure_time_text(seconds: float | None, low_seconds: float | None, high_seconds: float | None) -> str:
    """Such as "about 13 ms (80% interval 12-15 ms)"."""
    if low_seconds is None or high_seconds is None:
        return f"about {time_text(seconds)}"
    return f"about {time_text(seconds)} (80% interval {interval_text(low_seconds, high_seconds)})"


def step_name(mode: str) -> str:
    return _STEPS.get(mode, "a step")


def listed(clauses: Sequence[str]) -> str:
    """Such as "this, that, and the other"."""
    return ", and ".join(filter(None, [", ".join(clauses[:-1]), *clauses[-1:]]))


def some_devices(count: int, total: int) -> str:
    """Such as "2 of 5 devices" or "both devices"."""
    if count < total:
        return f"{count} of {total} devices"
    return "both devices" if total == 2 else f"all {total} devices"


def any_device(total: int) -> str:
    return "either device" if total == 2 else f"any of the {total} devices"


def counted(count: int, singular: str, plural: str = "") -> str:
    """Such as "1 thread" or "2 threads"."""
    return f"{count} {singular}" if count == 1 else f"{count} {plural or singular + 's'}"


def about(device: str, text: str) -> str:
    """The text, led by the device unless it names it already."""
    return text if device in text else f"{device}: {text}"


def filled(cells: Cells[T], items: Sequence[T]) -> Cells[T]:
    """Those of the columns in which some item has more than a dash."""
    return {header: cell for header, cell in cells.items() if any(cell(item) != "-" for item in items)}


def as_detail(cells: Cells[T]) -> Cells[T]:
    """The same columns, which a terminal prints only with --verbose, as a table of their own under the others."""
    return {
        replace(Column.of(header), is_detail=True, splits=number == 0): cell
        for number, (header, cell) in enumerate(cells.items())
    }


def first_rows(items: Sequence[T], shown: Sequence[T], others: str) -> Excerpt | None:
    """The rows of `shown`, in its order. `others` says what the remaining items are, as in "devices"."""
    if len(shown) == len(items):
        return None
    numbers = {id(item): number for number, item in enumerate(items)}
    note = f"These are {len(shown)} of {len(items)} {others}. --verbose lists them all."
    return Excerpt([numbers[id(item)] for item in shown], note)
