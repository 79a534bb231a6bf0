"""The time of an engine's step of any shape, in a few microseconds, from a table that `price` fills.

The parts of a step add up on the device, so each has a small table of its own, with straight lines between entries.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from math import ceil
from typing import Any

from runcast.jobs.serving.step_entries import (
    COMPUTED,
    QUERIES,
    REQUESTS,
    Table,
    decode_entries,
    dense_entries,
    prefill_entries,
)
from runcast.runtimes.step_shape import ROWS, Decodes, StepShape, dense_work, place, prefills_of
from runcast.step.job import Job
from runcast.step.serving import serving_of

Chunk = tuple[int, int]  # its tokens, and those of its request that come before it

_CONTEXT_BITS = 7  # that count of a decode step's context, so that it is within 0.8% and long runs repeat their steps


def along(grid: Sequence[float], values: Sequence[float], value: float) -> float:
    at, part = place(grid, value)
    return values[at] + part * (values[at + 1] - values[at])


class StepTable:
    """For the replicas of a job that step together."""

    def __init__(self, job: Job) -> None:
        self.job, serving = job, serving_of(job)
        self.dp_attention_size, self.drafting = serving.layout.dp_attention_size, serving.drafting
        dense, self.host, dense_notes = dense_entries(job)
        self._dense = {part: lru_cache(maxsize=2**14)(partial(along, ROWS, row)) for part, row in dense.items()}
        self._contexts, self._decode, self._mixed_decode, decode_notes = decode_entries(job)
        self._prefill, self._lone_prefill, prefill_notes = prefill_entries(job)
        self.notes = tuple(dict.fromkeys((*dense_notes, *decode_notes, *prefill_notes)))
        self._decoding = lru_cache(maxsize=None)(self._decode_step)
        self._only_decoding = lru_cache(maxsize=2**16)(self._seconds)
        self._chunk = lru_cache(maxsize=2**16)(self._chunk_attention)

    def __reduce__(self) -> tuple[type["StepTable"], tuple[Job]]:
        return _UnfilledTable, (self.job,)

    def seconds(self, decoding: int, context: float, chunks: Sequence[Chunk] = ()) -> float:
        """Of a step in which `decoding` requests of that mean length get a token, and those chunks are prefilled."""
        if chunks:
            return self._seconds(decoding, context, chunks)
        tokens = int(context + 0.5)
        if (spare_bits := tokens.bit_length() - _CONTEXT_BITS) > 0:
            tokens = ((tokens >> (spare_bits - 1)) + 1) >> 1 << spare_bits
        return self._only_decoding(decoding, tokens)

    def _seconds(self, decoding: int, context: float, chunks: Sequence[Chunk] = ()) -> float:
        num_decodes = ceil(decoding / self.dp_attention_size)
        device_seconds, decode_attention = self._decoding(num_decodes, bool(chunks))
        num_prompts = prefill_tokens = 0.0
        if chunks:
            attention = more_alone = 0.0
            for chunk in chunks:
                among_many, more = self._chunk(chunk)
                prefill_tokens += chunk[0]
                attention += among_many
                if more > more_alone:
                    more_alone = more
            share = self._busiest_share(chunks)
            num_prompts, prefill_tokens = share * len(chunks), share * prefill_tokens
            device_seconds = self._dense_seconds(num_decodes, num_prompts, prefill_tokens, self._balance(share))
            device_seconds += share * attention + more_alone
        if num_decodes:
            device_seconds += along(self._contexts, decode_attention, context)
        tokens = num_decodes * (1 + self.drafting.tokens) + prefill_tokens
        return self.host.whole_step(device_seconds, tokens, num_decodes + num_prompts, context, bool(chunks))

    def shape_of(self, decoding: int, context: float, chunks: Sequence[Chunk] = ()) -> StepShape:
        """The same step, for `price`."""
        decodes = (Decodes(ceil(decoding / self.dp_attention_size), round(context)),) if decoding else ()
        if not chunks:
            return StepShape(decodes)
        share = self._busiest_share(chunks)
        return StepShape(decodes, prefills_of(chunks), share, balance=self._balance(share))

    def _busiest_share(self, chunks: Sequence[Chunk]) -> float:
        """Replicas that step together wait for the one that has the most to prefill."""
        if self.dp_attention_size == 1:
            return 1.0
        return max(max(chunks)[0] / sum(tokens for tokens, _ in chunks), 1 / self.dp_attention_size)

    def _balance(self, busiest_share: float) -> float:
        return 1 / (busiest_share * self.dp_attention_size)

    def _dense_seconds(
        self, num_decodes: int, num_prompts: float = 0, prefill_tokens: float = 0, balance: float = 1.0
    ) -> float:
        seconds = 0.0
        for part, rows, count in dense_work(num_decodes, num_prompts, prefill_tokens, self.drafting, balance):
            if part in self._dense:
                seconds += count * self._dense[part](rows)
        return seconds

    def _decode_step(self, num_decodes: int, has_prompts: bool) -> tuple[float, list[float]]:
        """The time of all but attention where there are no prompts, and that of attention at each context."""
        table = self._mixed_decode if has_prompts else self._decode
        return self._dense_seconds(num_decodes), [along(REQUESTS, row, max(num_decodes, 1)) for row in table]

    def _chunk_attention(self, chunk: Chunk) -> tuple[float, float]:
        """Its time among many, and what it would take on top of that alone."""
        tokens, computed = chunk
        at, part = place(QUERIES, tokens)

        def between_entries(table: Table) -> float:
            return (1 - part) * along(COMPUTED, table[at], computed) + part * along(COMPUTED, table[at + 1], computed)

        among_many = between_entries(self._prefill)
        return among_many, max(between_entries(self._lone_prefill) - among_many, 0.0)


class _UnfilledTable(StepTable):
    """One that was pickled. It is filled again only if it is read."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def __getattr__(self, name: str) -> Any:
        if "host" in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        super().__init__(self.job)
        return getattr(self, name)
