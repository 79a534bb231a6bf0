"""Conversations that are made from a few figures: turns whose prompts hold all that came before."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runcast.jobs.serving.request_files import Listed
from runcast.jobs.serving.shared_text import Counts, Sharing, Text
from runcast.step.costs.cost_model import Array


class Turns(NamedTuple):
    """[conversation, turn]"""

    added: Counts  # the tokens that it adds to the last prompt and answer
    outputs: Counts
    pauses: Array  # from the last answer
    is_sent: NDArray[np.bool_]  # to the servers that are simulated


def turns_in_time(
    turns: Turns, starts: Array, token_seconds: float, system: Text | None, prefix_tokens: int, period: float | None
) -> tuple[Listed, Array]:
    """The turns that are sent, at their earliest times, and the pause of each after the last one that is sent.

    What falls past the `period` goes round to its start, as the rest of an earlier conversation. So a steady load
    has the same mix of turns throughout.
    """
    length = turns.added.shape[1]
    prompts = (turns.added + turns.outputs).cumsum(axis=1) - turns.outputs
    answer_seconds = turns.outputs * token_seconds
    times = starts[:, None] + (turns.pauses + answer_seconds).cumsum(axis=1) - answer_seconds
    laps, arrivals = np.divmod(times, period) if period else (np.zeros_like(times), times)
    shared = prompts + turns.outputs
    shared[:, -1] = (prompts - turns.added)[:, -1]

    sent = np.flatnonzero(turns.is_sent)
    conversation, lap = sent // length, laps.flat[sent]
    follows = np.concatenate(([False], (np.diff(conversation) == 0) & (np.diff(lap) == 0)))
    text = (~follows).cumsum() - 1
    pauses = np.concatenate(([0.0], times.flat[sent[1:]] - (times + answer_seconds).flat[sent[:-1]]))
    texts = [Text(system, prefix_tokens) for _ in range(text[-1] + 1)]

    order = arrivals.flat[sent].argsort(kind="stable")
    previous = np.where(follows[order], order.argsort()[order - 1], -1)
    rows = sent[order]
    sharing = Sharing(texts, text[order], shared.flat[rows], text[order], previous)
    is_first = (rows % length == 0).astype(np.int64)
    listed = Listed(prompts.flat[rows], turns.outputs.flat[rows], arrivals.flat[rows], sharing, images=is_first)
    return listed, pauses[order]
