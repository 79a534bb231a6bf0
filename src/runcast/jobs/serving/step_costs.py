"""The time of one engine step, from its decoding requests and its chunks of prompts."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from runcast.jobs.serving.step_tables import CONTEXTS, QUERIES, REQUESTS, ROWS, STEP_PARTS, StepTables
from runcast.runtimes.engine import Engine

Chunk = tuple[int, int]  # its tokens, and those of its request that come before it

STATE_TOKENS = 64  # of a prompt, for each update of a recurrent state
# The power of a soft maximum: the host runs ahead in some parts of a layer, and the device waits for it in others.
LAUNCH_OVERLAP = 3


def place(grid: Sequence[float], value: float) -> tuple[int, float]:
    """The interval of the grid that holds the value, and how far along it lies. The end intervals go on for ever."""
    at = bisect_right(grid, value, 1, len(grid) - 1) - 1
    return at, (value - grid[at]) / (grid[at + 1] - grid[at])


def along(grid: Sequence[float], values: Sequence[float], value: float) -> float:
    at, part = place(grid, value)
    return values[at] + part * (values[at + 1] - values[at])


class StepCosts:
    """Built once for a model, a device, a layout and an engine. A call takes a few microseconds."""

    def __init__(
        self, tables: StepTables, engine: Engine, *, dp_attention_size: int = 1, drafts: int = 0, slowdown: float = 1.0
    ) -> None:
        """`coupled` replicas step together. Each decoding request also checks `drafts` tokens."""
        self.engine, self.dp_attention_size, self.drafts, self.slowdown = engine, dp_attention_size, drafts, slowdown
        self.tables, fitted = tables, engine.fitted
        factors = np.array([fitted[part] for part in STEP_PARTS])
        self._body, self._head, self._state = ((factors @ table).tolist() for table in tables.by_rows.values())
        self._decode = (tables.decode * fitted["attention.decode"]).T.tolist()
        self._mixed = self._decode
        if engine.facts.pads_decodes and tables.padded_decode is not None:
            self._mixed = (tables.padded_decode * fitted["attention.padded"]).T.tolist()
        self._prefill, self._alone = (
            (each * fitted[tables.prefill_part]).tolist() for each in (tables.prefill, tables.prefill_alone)
        )
        self._launching = tables.launching * fitted["launch_cost"]
        self._host = tuple(fitted[name] * 1e-6 for name in ("step_us", "sequence_us", "stream_us"))
        self._decoding = lru_cache(maxsize=None)(self._decoding_row)
        self._chunk = lru_cache(maxsize=2**16)(self._chunk_attention)

    def seconds(self, decoding: int, context: float, chunks: Sequence[Chunk] = ()) -> float:
        """`context` is the mean length of the decoding requests."""
        device, attention = self._decoding(decoding, bool(chunks))
        rows = decoding * (1 + self.drafts) / self.dp_attention_size
        if chunks:
            tokens = total = alone = 0.0
            for chunk in chunks:
                among_many, more_alone = self._chunk(chunk)
                tokens, total, alone = tokens + chunk[0], total + among_many, max(alone, more_alone)
            # Coupled replicas wait for the one that has the most to do.
            share = 1 if self.dp_attention_size == 1 else max(max(chunks)[0] / tokens, 1 / self.dp_attention_size)
            requests = (decoding + len(chunks)) / self.dp_attention_size
            device = self._dense(
                rows + tokens * share, rows + len(chunks) * share, requests + tokens * share / STATE_TOKENS
            )
            device, rows = device + total * share + alone + self._drafting(decoding), rows + tokens * share
        if decoding:
            device += along(CONTEXTS, attention, context)
        if not self.engine.facts.replays(rows, context, bool(chunks)):
            device = (device**LAUNCH_OVERLAP + self._launching**LAUNCH_OVERLAP) ** (1 / LAUNCH_OVERLAP)
        step, sequence, stream = self._host
        requests = (decoding + len(chunks)) / self.dp_attention_size
        return self.slowdown * max(device + step + sequence * requests, stream * requests)

    def _dense(self, tokens: float, logits: float, states: float) -> float:
        state = along(ROWS, self._state, max(states, 1)) if self._state[0] else 0.0
        return along(ROWS, self._body, max(tokens, 1)) + along(ROWS, self._head, max(logits, 1)) + state

    def _drafting(self, decoding: int) -> float:
        """The draft model is one layer and the head, as in EAGLE and multi-token prediction."""
        if not (self.drafts and decoding):
            return 0.0
        rows = max(decoding / self.dp_attention_size, 1)
        return self.drafts * (along(ROWS, self._body, rows) / self.tables.layers + along(ROWS, self._head, rows))

    def _decoding_row(self, decoding: int, mixed: bool) -> tuple[float, list[float]]:
        requests = max(decoding / self.dp_attention_size, 1)
        rows, drafted = requests * (1 + self.drafts), 1 + self.drafts / self.tables.layers
        attention = [along(REQUESTS, column, requests) * drafted for column in (self._mixed if mixed else self._decode)]
        return self._dense(rows, rows, requests) + self._drafting(decoding), attention

    def _chunk_attention(self, chunk: Chunk) -> tuple[float, float]:
        """Its time among many, and what it would take on top of that alone."""
        at, part = place(QUERIES, chunk[0])
        among_many, alone = (
            (1 - part) * along(CONTEXTS, table[at], chunk[1] + 1) + part * along(CONTEXTS, table[at + 1], chunk[1] + 1)
            for table in (self._prefill, self._alone)
        )
        return among_many, max(alone - among_many, 0.0)
