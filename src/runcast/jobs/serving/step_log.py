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
_SAMPLED_SHARE = 1 / 8
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples fall into step with no pattern of prompts and answers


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
        self.count = 0  # of all entries, also where only a sample is kept
        self.peak_bytes = 0.0
        self._packed = bytearray()
        self._chunks: list[Sequence[Chunk]] | None = []

    def add(
        self, chunks: Sequence[Chunk], start: float, end: float, context: float, used_bytes: float, *counts: int
    ) -> None:
        """The counts are the whole numbers of `Steps`."""
        if self._chunks is not None:
            self._chunks.append(chunks)
        if self._chunks is not None or self.count * _GOLDEN_RATIO % 1 < _SAMPLED_SHARE:
            self._packed += _ENTRY.pack(start, end, context, used_bytes, *counts)
        self.count += 1
        if used_bytes > self.peak_bytes:
            self.peak_bytes = used_bytes

    def keep_only_a_sample(self) -> None:
        """For a long run, whose columns are read only for means, medians and charts."""
        self._chunks = None

    @property
    def columns(self) -> NDArray[Any]:
        """By the names of the fields of `Steps`. No step can be added while they are in use."""
        return np.frombuffer(self._packed, _COLUMNS)

    def entries(self) -> list[Steps]:
        assert self._chunks is not None
        return [Steps(*row, chunks) for row, chunks in zip(_ENTRY.iter_unpack(self._packed), self._chunks, strict=True)]  # type: ignore[call-arg]
