"""The values that one parameter of a sweep takes, as typed in a flag or a TOML file."""

import math
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.files.tables import parse_number

MAX_SIZE = 2**40

_RANGE = re.compile(r"(-?\d{1,18})\s*(?::|\.\.)\s*(-?\d{1,18})(?:\s*:\s*(-?\d{1,18}))?")
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True, slots=True)
class ValueRange:
    """A range of whole numbers, with both ends.

    Without a step, a grid doubles and a sample is drawn evenly over the doublings.
    """

    low: int
    high: int
    step: int | None = None

    def grid(self) -> Sequence[int]:
        if self.step:
            return range(self.low, self.high + 1, self.step)
        return [self.low << shift for shift in range((self.high // self.low).bit_length())]

    def draw(self, generator: random.Random) -> int:
        if self.step:
            return generator.choice(self.grid())
        return min(self.high, math.floor(self.low * ((self.high + 1) / self.low) ** generator.random()))


def parse_values(name: str, written: Any, default: Any = None) -> list[Any]:
    """Single values and spans. The parameter's `default`, where it has one, tells their type."""
    items = written if isinstance(written, list) else [written]
    items = [part for item in items for part in (_split(item, default) if isinstance(item, str) else [item])]
    if not items:
        raise RuncastError(f"{name} has no values. Give some, such as 1,8,64 or 16:1024.")
    return [_value(name, item, default) for item in items]


def _split(text: str, default: Any) -> list[str]:
    parts = [part.strip() for part in re.split(r"[,;]", text.strip().strip("[]")) if part.strip()]
    if any(re.fullmatch(r"0\d+", part) for part in parts) or (
        isinstance(default, float) and re.fullmatch(r"0,\d+", text)
    ):
        raise RuncastError(f'"{text}" could be a list or one number. Write numbers like 1024 or 0.1.')
    return parts


def _value(name: str, item: Any, default: Any) -> Any:
    if isinstance(item, dict):
        item = _from_table(name, item)
    elif isinstance(item, str) and not isinstance(default, str):
        item = _from_text(name, item)
    if not isinstance(item, ValueRange | bool | int | float | str):
        raise RuncastError(f"{name} takes numbers, words or ranges, not {item!r}.")
    return _as_type_of(default, name, item)


def _from_table(name: str, table: dict[Any, Any]) -> Any:
    keys = {str(key).lower(): value for key, value in table.items()}
    if not {"min", "max"} <= keys.keys() <= {"min", "max", "step"} or {type(n) for n in keys.values()} != {int}:
        raise RuncastError(f"{name}: write a range as {{ min = 16, max = 1024 }}, with a whole step if you like.")
    return _span(name, keys["min"], keys["max"], keys.get("step"))


def _as_type_of(default: Any, name: str, item: Any) -> Any:
    if isinstance(default, bool):
        if not (isinstance(item, int) and item in (0, 1)):
            raise RuncastError(f"{name} must be true or false, not {item!r}.")
        return bool(item)
    if type(default) is int:
        if type(item) is float and item.is_integer():
            return int(item)
        if not isinstance(item, ValueRange) and type(item) is not int:
            raise RuncastError(f'{name} must be whole numbers or a range, such as 1,8,64 or 16:1024, not "{item}".')
    if type(default) is float and not isinstance(item, ValueRange | int | float):
        raise RuncastError(f'{name} must be a number, not "{item}".')
    return item


def _from_text(name: str, text: str) -> Any:
    if match := _RANGE.fullmatch(text.replace("_", "")):
        return _span(name, int(match[1]), int(match[2]), None if match[3] is None else int(match[3]))
    if re.fullmatch(r"-?\d[\d_]{0,17}", text):
        return int(text.replace("_", ""))
    try:
        return parse_number(text)
    except RuncastError:
        return _TRUTH.get(text.lower(), text)


def _span(name: str, low: int, high: int, step: int | None) -> ValueRange:
    if low > high:
        raise RuncastError(f"{name}: the range from {low} to {high} is empty. Put the smaller number first.")
    if step is not None and step < 1:
        raise RuncastError(f"{name}: a range's step must be at least 1, not {step}.")
    if (step is None and low < 1) or max(-low, high) > MAX_SIZE:
        raise RuncastError(f"{name}: a range must lie from 1 to {MAX_SIZE:,}, not from {low} to {high}.")
    return ValueRange(low, high, step)
