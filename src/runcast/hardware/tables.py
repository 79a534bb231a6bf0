"""The tables of figures that ship in this folder."""

import csv
from functools import cache
from pathlib import Path


@cache
def table_rows(file_name: str) -> tuple[dict[str, str], ...]:
    """Each row has only its filled cells."""
    with (Path(__file__).parent / file_name).open(encoding="utf-8", newline="") as file:
        return tuple({key: cell for key, cell in row.items() if cell} for row in csv.DictReader(file))
