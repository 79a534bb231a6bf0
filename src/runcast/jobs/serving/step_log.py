"""The steps that a scheduler has taken, packed so that a day of them fits in memory."""

from collections.abc import Sequence
from struct import Struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runcast.jobs.serving.step_table import Chunk

_COLUMNS = np.dtype(
    [(name, "=f8") for name in ("start", "end", "context", "used_bytes")]
    + [(name, "=i4") for name in ("steps", "decoding", "waiting", "running")]
)
_ENTRY = Struct("=4d4i")


class Steps(NamedTuple):
    """One step, or several that only decode."""

    start: float
    end: float
    context: float
    used_bytes: float  # at the end
    steps: int
    decoding: int
    waiting: int
    running: int
    chunks: Sequence[Chunk]


class StepLog:
    def __init__(self) -> None:
        self._packed = bytearray()
        self._chunks: list[Sequence[Chunk]] | None = []

    def add(self, chunks: Sequence[Chunk], *numbers: float) -> None:
        """The numbers are the other fields of `Steps`."""
        self._packed += _ENTRY.pack(*numbers)
        if self._chunks is not None:
            self._chunks.append(chunks)

    def forget_chunks(self) -> None:
        """For a long run, of which only the columns are read."""
        self._chunks = None

    @property
    def columns(self) -> NDArray[Any]:
        """By the names of the fields of `Steps`. No step can be added while they are in use."""
        return np.frombuffer(self._packed, _COLUMNS)

    def entries(self) -> list[Steps]:
        assert self._chunks is not None
        return [Steps(*row, chunks) for row, chunks in zip(_ENTRY.iter_unpack(self._packed), self._chunks, strict=True)]  # type: ignore[call-arg]
