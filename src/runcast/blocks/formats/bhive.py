"""BHive's CSV: hex, then cycles per 100 iterations. With the second column left out it is a file of hex lines."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from runcast.base.errors import RuncastError
from runcast.base.files.tables import Row, read_headerless, read_table
from runcast.blocks.block import BHIVE, UNNAMED_CPU, Block, Tally
from runcast.blocks.x86 import parse_hex

ITERATIONS = 100

_CYCLES = "cycles_per_100"
_ALIASES = dict.fromkeys(("cycles", "throughput", "cycles_per_100_iterations"), _CYCLES)
_HEX = re.compile(r"(0x)?[0-9a-f ]+", re.IGNORECASE)
_CPU_IN_NAME = re.compile(r"(?<![a-z])(hsw|skl|ivb)(?![a-z])")


def source_for(path: Path, cpu: str | None) -> str:
    """The file does not say which CPU it is about, but BHive names its files after them."""
    named = _CPU_IN_NAME.search(path.name.lower())
    return f"{BHIVE}: {cpu or (named[0] if named else UNNAMED_CPU)}"


def _is_row(cells: Sequence[str]) -> bool:
    # A first row with a slip in its hex is still a row, to be reported rather than taken for a title.
    timed = len(cells) > 1 and cells[1][:1].isdigit() and " " not in cells[1]
    return bool(_HEX.fullmatch(cells[0])) or (" " not in cells[0] and (timed or cells[0][:1].isdigit()))


def _rows(path: Path) -> Iterator[Row]:
    """Under a header that names the hex column, other columns may stand in any order."""
    named = read_table(path, ["hex"], aliases=_ALIASES)
    try:
        return chain(list(islice(named, 1)), named)
    except RuncastError:
        return read_headerless(path, ["hex", _CYCLES], _is_row)


def read_bhive(path: Path, tally: Tally, *, cpu: str | None = None) -> Iterator[Block]:
    source = source_for(path, cpu)
    for row in _rows(path):
        origin = f"{path}, line {row.line}"
        try:
            block = Block(parse_hex(row.text("hex")), origin)
        except RuncastError as error:
            tally.invalid(origin, error)
            continue
        if row.text(_CYCLES):
            block.cycles[source] = row.number(_CYCLES) / ITERATIONS
        elif row.text("cycles_per_iteration"):
            block.cycles[source] = row.number("cycles_per_iteration")
        if block.code:
            yield block
        else:
            tally.counts["empty"] += 1


def bhive_line(code: bytes, cycles: float | None) -> str:
    return f"{code.hex()}\n" if cycles is None else f"{code.hex()},{cycles * ITERATIONS:.12g}\n"
