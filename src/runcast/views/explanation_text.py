"""The words that the tables and the charts of `explain` share."""

import re

from runcast.jobs.explaining.operator_times import OperatorTime

PARTS = {
    "compute": "Computing",
    "communication": "Communication that nothing hides",
    "loading": "Waiting for data",
    "host": "Waiting for the host",
}

_LONGEST_NAME = 60
_MOST_SHAPES = 3


def short_name(name: str) -> str:
    """A kernel's name can fill a page with its template's arguments."""
    name = name.removeprefix("void ").replace("(anonymous namespace)::", "").replace("at::native::", "")
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 3] + "..."


def short_place(place: str) -> str:
    """Keeps the last two parts of a long path."""
    return re.sub(r"(?<!\S)(?:[^\s/]*/)+(?=[^\s/]+/[^\s/]+\(\d+\))", "", place[:1000])[:200]


def shapes_text(operator: OperatorTime) -> str:
    shapes = operator.shapes or ()
    more = [f"and {len(shapes) - _MOST_SHAPES} more"] if len(shapes) > _MOST_SHAPES else []
    return " ".join([*(str(list(shape)) for shape in shapes[:_MOST_SHAPES]), *more])
