"""The table of formulas."""

from collections.abc import Callable
from typing import TypeAlias

from runcast.trace.work import FAMILIES, Count

# Called with the call's arguments by name, and with `out`, the tuple of its outputs.
Formula: TypeAlias = Callable[..., Count]

FORMULAS: dict[str, tuple[str, Formula]] = {}


def formula(family: str, names: str) -> Callable[[Formula], Formula]:
    """`names` lists operators, separated by white space."""
    if family not in FAMILIES:
        raise ValueError(f"{family} is not a family of operators")

    def register(function: Formula) -> Formula:
        for name in names.split():
            if name in FORMULAS:
                raise ValueError(f"{name} has two formulas")
            FORMULAS[name] = (family, function)
        return function

    return register
