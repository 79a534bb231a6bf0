"""The requests of a run: as columns, as the objects that schedulers take, and a few thousand at a time."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runcast.jobs.serving.request_files import Listed
from runcast.jobs.serving.scheduler import Request
from runcast.jobs.serving.shared_text import Counts
from runcast.step.costs.cost_model import Array

_MADE_AT_ONCE = 4096
_RESULTS = ("arrival", "first_token", "finish", "cached_tokens", "loaded_tokens")


class Drawn(NamedTuple):
    listed: Listed  # with the time of each
    pauses: Array  # before each, if it is a later turn

    def requests(self) -> list[Request]:
        listed, sharing = self.listed, self.listed.sharing
        assert listed.arrivals is not None
        requests = list(map(Request, listed.arrivals.tolist(), listed.prompts.tolist(), listed.outputs.tolist()))
        if listed.images is not None and listed.images.any():
            for request, images in zip(requests, listed.images.tolist(), strict=True):
                request.images = images
        if not sharing:
            return requests
        for request, text, tokens in zip(requests, sharing.text.tolist(), sharing.tokens.tolist(), strict=True):
            if text >= 0:
                request.text, request.shared_tokens = sharing.texts[text], tokens
        if sharing.previous is not None:
            for request, previous, pause in zip(requests, sharing.previous.tolist(), self.pauses.tolist(), strict=True):
                if previous >= 0:
                    requests[previous].next_turn, request.is_follow_up, request.pause = request, True, pause
        return requests

    def part(self, rows: Counts) -> "Drawn":
        assert self.listed.arrivals is not None
        return Drawn(replace(self.listed.part(rows), arrivals=self.listed.arrivals[rows]), self.pauses[rows])


class RequestStream:
    """Of a long run. An object takes ten times the memory of its results, so each lives only while it is served."""

    def __init__(self, drawn: Drawn) -> None:
        self._drawn, listed = drawn, drawn.listed
        self._columns: dict[str, NDArray[Any]] = {name: np.full(len(listed), inf) for name in _RESULTS}
        self._columns |= {"prompt": listed.prompts, "output": listed.outputs}
        self._live: list[tuple[Counts, list[Request]]] = []
        self._first_turns = _first_turns(listed)
        self.has_follow_ups = bool((self._first_turns != np.arange(len(listed))).any())

    def __len__(self) -> int:
        return len(self._drawn.listed)

    def firsts(self) -> Iterator[Request]:
        """Those that wait for no other. A conversation's later turns are made with its first."""
        order = self._first_turns.argsort(kind="stable")
        starts = self._first_turns[order].searchsorted(np.arange(_MADE_AT_ONCE, len(self), _MADE_AT_ONCE))
        for rows in filter(len, map(np.sort, np.split(order, starts))):
            self._keep_results()
            requests = self._drawn.part(rows).requests()
            self._live.append((rows, requests))
            yield from (request for request in requests if not request.is_follow_up)

    def column(self, name: str) -> Array:
        """Once the run has ended."""
        self._keep_results()
        return self._columns[name]

    def _keep_results(self) -> None:
        still_live = []
        for rows, requests in self._live:
            if any(request.finish == inf for request in reversed(requests)):
                still_live.append((rows, requests))
            else:
                for name in _RESULTS:
                    self._columns[name][rows] = column(requests, name)
        self._live = still_live


Requests = list[Request] | RequestStream


def column(requests: Requests, name: str) -> Array:
    if isinstance(requests, RequestStream):
        return requests.column(name)
    return np.fromiter(map(attrgetter(name), requests), float, len(requests))


def _first_turns(listed: Listed) -> Counts:
    """For each request, the number of the one that starts its conversation."""
    first = np.arange(len(listed))
    if listed.sharing and listed.sharing.previous is not None:
        first = np.where(listed.sharing.previous < 0, first, listed.sharing.previous)
        while ((earlier := first[first]) != first).any():
            first = earlier
    return first
