"""The time of an engine's step of any shape, in a few microseconds, from a table that `price` fills.

The parts of a step add up on the device, so each has a small table of its own, with straight lines between entries.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from math import ceil

from runcast.runtimes.step_shape import (
    DENSE_PARTS,
    KV_TRANSFER,
    ROWS,
    Decodes,
    Prefills,
    StepShape,
    dense_work,
    place,
    prefills_of,
)
from runcast.step.job import Job
from runcast.step.pricing import price
from runcast.step.serving import serving_of

Chunk = tuple[int, int]  # its tokens, and those of its request that come before it
Table = list[list[float]]

REQUESTS = [2**power for power in range(13)]
CONTEXTS = [1, *(2**power for power in range(6, 21))]
# Attention's time jumps where its queries need another block, so both sides of each such edge are entries.
_BLOCK_EDGES = (1, 16, 64, 128, 256, 384, 512)
QUERIES = sorted({*_BLOCK_EDGES, *(edge + 1 for edge in _BLOCK_EDGES), *(round(2 ** (n / 2)) for n in range(19, 37))})
COMPUTED = [0, *(4**power - 1 for power in range(3, 11))]
_FULL_STEP_TOKENS = 8192
_ATTENTION = ("attention",)


def along(grid: Sequence[float], values: Sequence[float], value: float) -> float:
    at, part = place(grid, value)
    return values[at] + part * (values[at + 1] - values[at])


class StepTable:
    """For the replicas of a job that step together."""

    def __init__(self, job: Job) -> None:
        serving = serving_of(job)
        self.dp_attention_size, self.drafting = serving.layout.dp_attention_size, serving.drafting
        # The entries are of the model alone, since `dense_work` adds the draft model's to them.
        self._job = job.changed(num_speculative_tokens=None, acceptance_rate=None)
        windows = (layer.window.tokens for layer in serving.model.attention)
        self._contexts = sorted({*CONTEXTS, *(edge for tokens in windows if tokens for edge in (tokens, tokens + 1))})
        sections = _sections(tuple(self._contexts), pads_decodes=serving.pads_decodes)
        step = price(self._job, _shapes_in(sections))
        assert step.engine_host is not None
        self.host, self.notes = step.engine_host, step.costs.notes
        tables = _filled(sections, step.path.seconds.tolist())
        if serving.drafts:  # attention checks the draft tokens together with the request's own
            decodes = {name: rows for name, rows in sections.items() if name.endswith("decode")}
            tables |= _filled(decodes, price(job, _shapes_in(decodes)).path.seconds.tolist())
        self._dense = {part: row for part, row in zip(DENSE_PARTS, tables["dense"], strict=True) if any(row)}
        self._decode, self._mixed_decode = tables["decode"], tables.get("padded decode", tables["decode"])
        self._prefill, self._lone_prefill = tables["prefill"], tables["lone prefill"]
        self._decoding = lru_cache(maxsize=None)(self._decode_step)
        self._chunk = lru_cache(maxsize=2**16)(self._chunk_attention)

    def seconds(self, decoding: int, context: float, chunks: Sequence[Chunk] = ()) -> float:
        """Of a step in which `decoding` requests of that mean length get a token, and those chunks are prefilled."""
        num_decodes = ceil(decoding / self.dp_attention_size)
        device_seconds, decode_attention = self._decoding(num_decodes, bool(chunks))
        num_prompts = prefill_tokens = 0.0
        if chunks:
            attention = more_alone = 0.0
            for chunk in chunks:
                among_many, more = self._chunk(chunk)
                prefill_tokens += chunk[0]
                attention += among_many
                more_alone = max(more_alone, more)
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

    def kv_transfer_seconds(self, tokens: int) -> float:
        """To send the cache of a prompt to another replica."""
        return along(ROWS, self._kv_transfer, tokens)

    @cached_property
    def _kv_transfer(self) -> list[float]:
        shapes = [StepShape(prefills=(Prefills(1, tokens),), parts=(KV_TRANSFER,)) for tokens in ROWS]
        return price(self._job, shapes).path.seconds.tolist()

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
                seconds += count * along(ROWS, self._dense[part], rows)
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


def _shapes_in(sections: dict[str, list[list[StepShape]]]) -> list[StepShape]:
    return [shape for rows in sections.values() for row in rows for shape in row]


def _filled(sections: dict[str, list[list[StepShape]]], seconds: list[float]) -> dict[str, Table]:
    following = iter(seconds)
    return {name: [[next(following) for _ in row] for row in rows] for name, rows in sections.items()}


@lru_cache(maxsize=8)
def _sections(contexts: tuple[int, ...], *, pads_decodes: bool) -> dict[str, list[list[StepShape]]]:
    """The shapes of each table, row by row."""

    def decodes(beside: tuple[Prefills, ...]) -> list[list[StepShape]]:
        return [
            [StepShape((Decodes(requests, context),), beside, 0, _ATTENTION) for requests in REQUESTS]
            for context in contexts
        ]

    def chunk(tokens: int, computed: int, among: int) -> StepShape:
        return StepShape((), (Prefills(among, tokens, computed),), 1 / among, _ATTENTION)

    sections = {
        "dense": [[StepShape((Decodes(rows, 1),), parts=(part,)) for rows in ROWS] for part in DENSE_PARTS],
        "decode": decodes(()),
        "prefill": [[chunk(tokens, each, ceil(_FULL_STEP_TOKENS / tokens)) for each in COMPUTED] for tokens in QUERIES],
        "lone prefill": [[chunk(tokens, each, 1) for each in COMPUTED] for tokens in QUERIES],
    }
    if pads_decodes:  # a prompt is in the step, though none of its own time is
        sections["padded decode"] = decodes((Prefills(1, 1),))
    return sections
