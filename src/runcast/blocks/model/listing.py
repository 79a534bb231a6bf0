"""Many blocks, decoded into columns with one row per instruction."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from iced_x86 import Instruction, Register
from numpy.typing import NDArray

from runcast.blocks.model.forms import Form, columns_of, form_key, form_of
from runcast.blocks.x86 import IMMEDIATES, decode

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]

_ROW = struct.Struct("<4I")  # form, size, and the low halves of the displacement and the immediate
_MOST_REMEMBERED = 500_000


@dataclass(frozen=True)
class Listing:
    forms: list[Form]
    table: dict[str, Ints]  # `columns_of` the forms
    counts: Ints  # instructions per block
    form: Ints
    size: Ints
    displacement: Ints
    immediate: Ints

    @cached_property
    def starts(self) -> Ints:
        return np.cumsum(self.counts) - self.counts

    @cached_property
    def block(self) -> Ints:
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def column(self, name: str) -> Ints:
        return self.table[name].take(self.form, axis=-1)

    @cached_property
    def numbers(self) -> dict[str, Ints]:
        return {name: self.column(name) for name in self.table}

    @cached_property
    def positions(self) -> list[tuple[Ints, Ints]]:
        """Gives, for each position in a block, the blocks that are so long and their rows.

        It lets a scan run in parallel.
        """
        return list(_positions(self.counts, self.starts))

    def ahead(self, steps: int) -> Ints:
        """The row that runs so many steps later when the block is repeated."""
        first = self.starts[self.block]
        position: Ints = np.arange(len(first)) - first
        return first + np.remainder(position + steps, self.counts[self.block])

    def take(self, blocks: Ints) -> "Listing":
        rows = rows_of(self.counts, blocks)
        columns = (column[rows] for column in (self.form, self.size, self.displacement, self.immediate))
        return Listing(self.forms, self.table, self.counts[blocks], *columns)

    def total(self, column: NDArray[np.generic]) -> NDArray[np.float64]:
        return np.add.reduceat(column, self.starts, dtype=np.float64)


def rows_of(counts: Ints, blocks: Ints) -> Ints:
    """The rows of some blocks, among all that have these counts of instructions."""
    chosen = counts[blocks]
    shift = (np.cumsum(counts) - counts)[blocks] - (np.cumsum(chosen) - chosen)
    return np.arange(chosen.sum()) + np.repeat(shift, chosen)


def batches_by_length(counts: Ints, instructions: int) -> list[Ints]:
    """Blocks of like lengths, with about so many instructions in each batch."""
    order = np.argsort(counts, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(np.cumsum(counts[order]) // instructions)) + 1)


def _positions(counts: Ints, starts: Ints) -> Iterator[tuple[Ints, Ints]]:
    blocks = np.arange(len(counts))
    for position in range(counts.max()):
        blocks = blocks[counts[blocks] > position]
        yield blocks, starts[blocks] + position


class ListingBuilder:
    """Real code repeats itself, so each distinct instruction is examined once."""

    def __init__(self) -> None:
        self._forms: list[Form] = []
        self._form_numbers: dict[tuple[int, ...], int] = {}
        self._examined: dict[bytes, bytes] = {}
        self._rows: list[bytes] = []
        self._counts: list[int] = []

    @property
    def instructions(self) -> int:
        return len(self._rows)

    def add(self, code: bytes) -> None:
        """Adds nothing if the block, which must not be empty, does not decode."""
        rows = []
        for instruction in decode(code):
            encoding = code[instruction.ip : instruction.next_ip]
            row = self._examined.get(encoding)
            if row is None:
                row = self._examined[encoding] = self._examine(instruction)
            rows.append(row)
        self._rows += rows
        self._counts.append(len(rows))

    def _examine(self, instruction: Instruction) -> bytes:
        form = self._form_numbers.setdefault(form_key(instruction), len(self._forms))
        if form == len(self._forms):
            self._forms.append(form_of(instruction))
        displacement = instruction.memory_displacement
        if instruction.memory_base == Register.RIP:
            displacement -= instruction.next_ip
        last = instruction.op_count - 1
        immediate = instruction.immediate(last) if last >= 0 and instruction.op_kind(last) in IMMEDIATES else 0
        return _ROW.pack(form, instruction.len, displacement % 2**32, immediate % 2**32)

    def take(self) -> Listing:
        """The blocks that were added since the last call."""
        form, *columns = np.frombuffer(b"".join(self._rows), dtype="<i4").reshape(-1, 4).T.astype(np.int64, order="C")
        present, form = np.unique(form, return_inverse=True)
        forms = [self._forms[number] for number in present.tolist()]
        listing = Listing(forms, columns_of(forms), np.array(self._counts), form, *columns)
        self._rows, self._counts = [], []
        if len(self._examined) > _MOST_REMEMBERED:
            self._forms, self._form_numbers, self._examined = [], {}, {}
        return listing
