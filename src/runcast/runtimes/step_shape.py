"""The shape of a serving engine's step, and the rows that it gives each part of the model.

An engine lays all the tokens of a step side by side, whichever requests they belong to. So apart from attention, a
step of any shape is the model's decode step with that many rows.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

# What the rows of a kernel are: all tokens, those that are sampled from, or updates of a recurrent state. Experts get
# the tokens of all the replicas that share them, so their rows are those of the mean replica, and not of the busiest.
DENSE_PARTS = ("tokens", "logits", "states", "experts")
MODEL_PARTS = (*DENSE_PARTS, "attention")

# The rows at which a part's kernels are priced.
ROWS = sorted({*(2**power for power in range(18)), *(3 * 2**power for power in range(9))})
STATE_TOKENS = 64  # of a prompt, for each update of a recurrent state


class Decodes(NamedTuple):
    """Requests that each get their next token."""

    requests: int
    context: int  # with that token


class Prefills(NamedTuple):
    """Equal chunks of prompts."""

    requests: int
    tokens: int
    computed: int = 0  # the tokens of its request that come before each chunk


class StepShape(NamedTuple):
    """What one replica runs in one step."""

    decodes: tuple[Decodes, ...] = ()
    prefills: tuple[Prefills, ...] = ()
    prefill_share: float = 1.0  # of `prefills`, where several steps or replicas divide them evenly
    parts: tuple[str, ...] = MODEL_PARTS  # a table of steps prices each part by itself
    repeats: float = 1.0
    balance: float = 1.0  # the mean replica's tokens of prompts against this one's, where several step together

    @property
    def num_decodes(self) -> int:
        return sum(each.requests for each in self.decodes)

    @property
    def num_prompts(self) -> float:
        return self.prefill_share * sum(each.requests for each in self.prefills)

    @property
    def prefill_tokens(self) -> float:
        return self.prefill_share * sum(each.requests * each.tokens for each in self.prefills)


def decodes_of(contexts: Sequence[int]) -> tuple[Decodes, ...]:
    return tuple(Decodes(requests, context) for context, requests in sorted(Counter(contexts).items()))


def prefills_of(chunks: Sequence[tuple[int, int]]) -> tuple[Prefills, ...]:
    """From each chunk's tokens, and those that come before it."""
    return tuple(Prefills(requests, *chunk) for chunk, requests in sorted(Counter(chunks).items()))


class Drafting(NamedTuple):
    """Speculative decoding. The draft model is one layer and the head, as in EAGLE and multi-token prediction."""

    tokens: int = 0  # that it proposes for each request
    model_layers: int = 1


def place(grid: Sequence[float], value: float) -> tuple[int, float]:
    """The interval of the grid that holds the value, and how far along it lies. The end intervals go on for ever."""
    at = bisect_right(grid, value, 1, len(grid) - 1) - 1
    return at, (value - grid[at]) / (grid[at + 1] - grid[at])


def sizes_around(rows: float) -> list[tuple[int, float]]:
    """The entries of `ROWS` whose mixture has that many rows, with how often each runs.

    The cost model's products jump wherever they need another of its tiles. An engine tunes its own kernels for each
    size, and experts' loads differ, so straight lines come closer to measured runs.
    """
    if rows >= ROWS[-1]:
        return [(ROWS[-1], rows / ROWS[-1])]
    at, larger_share = place(ROWS, rows)
    smaller, larger = ROWS[at], ROWS[at + 1]
    return [(smaller, 1 - larger_share), (larger, larger_share)] if larger_share else [(smaller, 1.0)]


def dense_work(
    num_decodes: int, num_prompts: float, prefill_tokens: float, drafting: Drafting, balance: float = 1.0
) -> list[tuple[str, float, float]]:
    """(one of `DENSE_PARTS`, its rows, how often it runs) for all that a step runs besides attention."""
    checked_tokens = num_decodes * (1 + drafting.tokens)
    work = [
        ("tokens", max(checked_tokens + prefill_tokens, 1), 1.0),
        ("logits", max(checked_tokens + num_prompts, 1), 1.0),
        ("states", max(num_decodes + num_prompts + prefill_tokens / STATE_TOKENS, 1), 1.0),
        ("experts", max(checked_tokens + balance * prefill_tokens, 1), 1.0),
    ]
    if drafting.tokens and num_decodes:
        work += [(part, num_decodes, drafting.tokens / drafting.model_layers) for part in ("tokens", "experts")]
        work.append(("logits", num_decodes, drafting.tokens))
    return work
