"""The entries of a table of steps, as `price` gives them. Layouts and settings share those that they do not change."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import ceil
from typing import NamedTuple

from runcast.runtimes.step_shape import DENSE_PARTS, ROWS, Decodes, Prefills, StepShape
from runcast.step.engine_costs import EngineHost
from runcast.step.job import Job
from runcast.step.pricing import price
from runcast.step.serving import serving_of
from runcast.step.step import Step

Table = list[list[float]]

REQUESTS = [2**power for power in range(13)]
CONTEXTS = [1, *(2**power for power in range(6, 21))]
# Attention's time jumps where its queries need another block, so both sides of each such edge are entries.
_BLOCK_EDGES = (1, 16, 64, 128, 256, 384, 512)
QUERIES = sorted({*_BLOCK_EDGES, *(edge + 1 for edge in _BLOCK_EDGES), *(round(2 ** (n / 2)) for n in range(19, 37))})
COMPUTED = [0, *(4**power - 1 for power in range(3, 11))]
_FULL_STEP_TOKENS = 8192
_ATTENTION = ("attention",)
# The entries are of the model alone, since `dense_work` adds the draft model's to them.
_WITHOUT_DRAFTS = {"num_speculative_tokens": None, "acceptance_rate": None}
_ONE_REPLICA = {"pp": 1, "ep": 1, "dp": 1}
_ON_THE_HOST = {"max_cudagraph_capture_size": None}  # it changes no kernel


class DenseEntries(NamedTuple):
    parts: Mapping[str, list[float]]  # by `ROWS`, for those of `DENSE_PARTS` that the model has
    host: EngineHost
    notes: Sequence[str]


class DecodeEntries(NamedTuple):
    """[context, `REQUESTS`]"""

    contexts: Sequence[int]
    alone: Table
    beside_prompts: Table
    notes: Sequence[str]


class PrefillEntries(NamedTuple):
    """[`QUERIES`, `COMPUTED`], for one chunk."""

    among_many: Table
    alone: Table
    notes: Sequence[str]


def dense_entries(job: Job) -> DenseEntries:
    entries = _dense_entries(job.changed(kv_cache_dtype="auto", **_WITHOUT_DRAFTS, **_ON_THE_HOST))
    return entries._replace(host=EngineHost.of(job.engine, entries.host.launches, job.layout.pp))


def decode_entries(job: Job) -> DecodeEntries:
    """Attention checks the draft tokens together with the request's own."""
    return _decode_entries(job.changed(acceptance_rate=None, **_ONE_REPLICA, **_ON_THE_HOST))


def prefill_entries(job: Job) -> PrefillEntries:
    return _prefill_entries(job.changed(**_WITHOUT_DRAFTS, **_ONE_REPLICA, **_ON_THE_HOST))


@lru_cache(maxsize=32)
def _dense_entries(job: Job) -> DenseEntries:
    step = price(job, [StepShape((Decodes(rows, 1),), parts=(part,)) for part in DENSE_PARTS for rows in ROWS])
    assert step.engine_host is not None
    parts = {part: row for part, row in zip(DENSE_PARTS, _table_of(step, ROWS), strict=True) if any(row)}
    return DenseEntries(parts, step.engine_host, step.costs.notes)


@lru_cache(maxsize=32)
def _decode_entries(job: Job) -> DecodeEntries:
    serving = serving_of(job)
    windows = (layer.window.tokens for layer in serving.model.attention)
    contexts = sorted({*CONTEXTS, *(edge for tokens in windows if tokens for edge in (tokens, tokens + 1))})
    # Where decodes are padded, a prompt is in the step, though none of its own time is.
    prompts = [(), (Prefills(1, 1),)] if serving.pads_decodes else [()]
    shapes = [
        StepShape((Decodes(requests, context),), beside, 0, _ATTENTION)
        for beside in prompts
        for context in contexts
        for requests in REQUESTS
    ]
    step = price(job, shapes)
    table = _table_of(step, REQUESTS)
    return DecodeEntries(contexts, table[: len(contexts)], table[-len(contexts) :], step.costs.notes)


@lru_cache(maxsize=32)
def _prefill_entries(job: Job) -> PrefillEntries:
    def chunks(tokens: int, among: int) -> list[StepShape]:
        return [StepShape((), (Prefills(among, tokens, computed),), 1 / among, _ATTENTION) for computed in COMPUTED]

    among_many = [shape for tokens in QUERIES for shape in chunks(tokens, ceil(_FULL_STEP_TOKENS / tokens))]
    alone = [shape for tokens in QUERIES for shape in chunks(tokens, 1)]
    step = price(job, among_many + alone)
    table = _table_of(step, COMPUTED)
    return PrefillEntries(table[: len(QUERIES)], table[len(QUERIES) :], step.costs.notes)


def _table_of(step: Step, columns: Sequence[int]) -> Table:
    table: Table = step.path.seconds.reshape(-1, len(columns)).tolist()
    return table
