"""Quantities as people type and read them."""

import math
import re
from collections.abc import Callable, Mapping

from runcast.base.errors import RuncastError

DOLLARS = "USD"

_DIGITS, _MOST_DIGITS = 3, 17
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
_SECONDS |= dict.fromkeys(("hour", "hours"), 3600.0) | dict.fromkeys(("d", "day", "days"), 86400.0)
_BYTES = {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12, "kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}
_COUNTS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_QUANTITY = re.compile(r"((?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?)\s*(\D*)")


def _parse(text: str, scales: Mapping[str, float], what: str, example: str) -> float:
    match = _QUANTITY.fullmatch(text.strip().lower().replace("_", ""))
    if match is None or match[2] not in scales or not math.isfinite(value := float(match[1]) * scales[match[2]]):
        raise RuncastError(f'cannot read "{text}" as {what}. Write it like {example}.')
    return value


def parse_seconds(text: str) -> float:
    """Reads a time such as 200ms. A bare number is seconds."""
    return _parse(text, {**_SECONDS, "": 1.0}, "a time", "200ms, 1.5s or 2min")


def parse_bytes(text: str) -> int:
    return round(_parse(text, _BYTES, "a size", "24GB, 24GiB or 512MB"))


def parse_count(text: str) -> int:
    """A point without a unit may group thousands, as in 300.000, and a fraction is no count."""
    example = "5000, 20k, 300M or 2B"
    count = _parse(text, _COUNTS, "a count", example)
    if re.fullmatch(r"\d{1,3}\.\d{3}", text.strip()) or not math.isclose(count, round(count), rel_tol=1e-12):
        raise RuncastError(f'cannot read "{text}" as a count. Write it like {example}.')
    return round(count)


def parse_money(text: str) -> float:
    return _parse(text.strip().removeprefix("$"), _COUNTS, "an amount of money", "1.49, 5000 or 2M")


def parse_rate(text: str) -> float:
    """A count per second. Unlike a count, it may be a fraction."""
    return _parse(text.strip().removesuffix("/s"), _COUNTS, "a rate", "0.5, 50 or 5k")


def parse_share(text: str) -> float:
    """The percent sign is required, since "5" could mean 5% or five times."""
    return _parse(text, {"%": 0.01}, "a percentage", "5%")


def _format(value: float, steps: tuple[tuple[float, str], ...], digits: int) -> str:
    rounded = max(abs(value), float(f"{abs(value):.{digits}g}"))
    scale, unit = next((step for step in steps if rounded >= step[0]), steps[-1])
    scaled = value / scale
    return f"{scaled:,.0f} {unit}" if abs(scaled) >= 10 ** (digits - 1) else f"{scaled:,.{digits}g} {unit}"


def format_seconds(seconds: float, digits: int = _DIGITS) -> str:
    if seconds == 0:
        return "0 s"
    if seconds >= 3 * 86400:
        return _format(seconds, ((86400, "days"),), digits)
    return _format(seconds, ((3600, "h"), (60, "min"), (1, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns")), digits)


def format_bytes(size: float, digits: int = _DIGITS) -> str:
    """Binary units, in which accelerators report their memory."""
    return _format(size, ((2**40, "TiB"), (2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (1, "B")), digits)


def format_count(count: float, digits: int = _DIGITS) -> str:
    steps = ((1e18, "E"), (1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1, ""))
    return _format(count, steps, digits).strip()


def format_amount(amount: float | None, digits: int = _DIGITS) -> str:
    """In full, with no prefix such as k."""
    if amount is None:
        return "-"
    if amount >= 1000:
        return f"{amount:,.{digits - _DIGITS}f}"
    if amount >= 1 or amount == round(amount, 2):
        return f"{amount:.{digits - 1}f}"
    return f"{amount:.{digits - 1 - math.floor(math.log10(amount))}f}"


def format_money(amount: float | None, currency: str | None = None, digits: int = _DIGITS) -> str:
    """Such as "$2.50" or "EUR 2.50". Money that names no currency is in US dollars."""
    if amount is None:
        return "-"
    sign = "$" if currency in (None, DOLLARS) else f"{currency} "
    return sign + format_amount(amount, digits)


def format_apart(show: Callable[..., str], first: float, second: float) -> tuple[str, str]:
    """Two figures that are compared, with as many digits as it takes to tell them apart.

    `show` is one of the functions above.
    """
    for digits in range(_DIGITS, _MOST_DIGITS + 1):
        texts = show(first, digits=digits), show(second, digits=digits)
        if texts[0] != texts[1] or first == second:
            break
    return texts
