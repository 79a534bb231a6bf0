"""Which requests start with the same text, from the ids of their blocks or of their conversations."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]

_MIXER = np.uint64(0x9E3779B97F4A7C15)  # makes one key of a block's id and the place that it follows


class Text:
    """A stretch of tokens that follows its parent's, and in which no two prompts part. Its length is its users'."""

    __slots__ = ("_copies", "parent", "start")

    def __init__(self, parent: "Text | None" = None, start: int = 0) -> None:
        self.parent, self.start = parent, start  # the position of its first token
        self._copies: dict[Hashable, Text] | None = None

    def copy(self, key: Hashable) -> "Text":
        """The same tree of texts for each key, which shares nothing with that of another key."""
        if self._copies and key in self._copies:
            return self._copies[key]
        missing, text = [], self
        while text.parent and not (text.parent._copies and key in text.parent._copies):
            missing.append(text)
            text = text.parent
        copied = text.parent and text.parent.copy(key)
        for each in (text, *reversed(missing)):
            copied = Text(copied, each.start)
            each._copies = (each._copies or {}) | {key: copied}
        assert copied is not None
        return copied


class Sharing(NamedTuple):
    """Each field but the first has an entry for each request."""

    texts: Sequence[Text]
    text: Counts  # the number of the last text that it shares, or -1
    tokens: Counts  # from its start to the end of what it shares, which may be in its answer
    family: Counts  # requests of one family gain from going to one replica
    previous: Counts | None = None  # the turn whose answer it waits for, or -1


def sharing_of_blocks(ids: Counts, first: Counts, blocks: Counts, block_tokens: int) -> Sharing:
    """A request has `blocks` of the ids, from `first` on. As in an engine, a block counts only after equal blocks."""
    text, shared = np.full(len(blocks), -1), np.zeros(len(blocks), np.int64)
    family = np.arange(len(blocks))
    texts: list[Text] = []
    # Every replica soon has a text that this many use, such as a system prompt.
    common_users = max(len(blocks) // 20, 2)
    has_family = np.zeros(len(blocks), bool)
    active = np.flatnonzero(blocks)
    place, depth = np.zeros(len(active), np.int64), 0  # equal for requests that are equal up to this depth
    while len(active):
        keys = place.astype(np.uint64) * _MIXER + ids[first[active] + depth].astype(np.uint64)
        _, example, block, users = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        is_shared, before, block_text = users > 1, place[example], text[active[example]]
        branches = np.bincount(before[is_shared], minlength=before.max() + 1)[before]
        is_new = is_shared & ((branches > 1) | (block_text < 0))
        parents = block_text[is_new].tolist()
        block_text[is_new] = len(texts) + np.arange(len(parents))
        texts += [Text(texts[parent] if parent >= 0 else None, depth * block_tokens) for parent in parents]

        founders = active[example]
        active, block = active[is_shared[block]], block[is_shared[block]]
        depth += 1
        text[active], shared[active] = block_text[block], depth * block_tokens
        joins = ~has_family[active] & (users[block] <= common_users)
        family[active[joins]], has_family[active[joins]] = founders[block[joins]], True
        goes_on = blocks[active] > depth
        active, place = active[goes_on], block[goes_on]
    return Sharing(texts, text, shared, family)


def sharing_of_sessions(sessions: Sequence[int], prompts: Sequence[int], outputs: Sequence[int]) -> Sharing:
    """A turn starts with the last prompt of its session, and with that one's answer if it is long enough to hold it.

    One that is no longer than the last prompt starts a new conversation. A session of -1 is none.
    """
    count = len(sessions)
    text, shared, family, previous = [-1] * count, [0] * count, list(range(count)), [-1] * count
    texts: list[Text] = []
    last_turns: dict[int, int] = {}
    for turn, session in enumerate(sessions):
        last = last_turns.get(session, -1)
        if session >= 0:
            last_turns[session] = turn
        if last < 0 or prompts[turn] <= prompts[last]:
            continue
        if text[last] < 0:
            text[last] = len(texts)
            texts.append(Text())
        answered = prompts[last] + outputs[last]
        shared[turn] = shared[last] = answered if prompts[turn] > answered else prompts[last]
        text[turn], family[turn], previous[turn] = text[last], family[last], last
    return Sharing(texts, np.array(text), np.array(shared), np.array(family), np.array(previous))
