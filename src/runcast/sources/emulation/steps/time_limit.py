"""The time limit. It is for a script that is stuck, and waits for one that tokenises, encodes or evaluates."""

import faulthandler
import os
import resource
import signal
import sys
from collections.abc import Callable, Hashable, Iterable, Sized
from contextlib import suppress
from time import perf_counter
from typing import Any

from torch.utils.data import dataloader

from runcast.sources.emulation.patching import around, on_import

_GRACE_SECONDS = 30  # for native code to come back after the limit
_MOST_LIMITS = 30  # that a script may take in all, while it gets on
_CHECKS = 4  # within one limit
_LEAST_GROWTH = 1024  # of the process, in getrusage's units
_MANY_TEXTS = 1000
_LONG_TEXT = 10**6  # characters

Progress = dict[Hashable, tuple[int, int]]  # by a piece of work: how much of it is done, and how much there is


class TimeLimit:
    def __init__(self, loops: Callable[[], Progress], position: Callable[[], int]) -> None:
        """`loops` gives the script's own running loops, and `position` the number of operators so far."""
        self._loops, self._position = loops, position
        self._reported: Progress = {}
        self._seen: Progress = {}
        self._has_tokenised = self._has_told = False
        self._seconds = self._began = self._deadline = self._checked = 0.0
        self._size = self._ops = 0
        self._process = os.getpid()

    def install(self) -> None:
        @around(dataloader._BaseDataLoaderIter, "__next__")
        def load(original: Any, batches: Any) -> Any:
            if batches._dataset_kind == dataloader._DatasetKind.Map:
                with suppress(TypeError):  # its sampler has no length
                    self._reported[id(batches)] = (batches._num_yielded, len(batches))
            return original(batches)

        @on_import("tqdm.std")
        def follow_bars(module: Any) -> None:
            @around(module.tqdm, "update")
            def update(original: Any, bar: Any, n: Any = 1) -> Any:
                bar.runcast_done = getattr(bar, "runcast_done", 0) + (n or 0)  # a hidden bar does not count
                if total := getattr(bar, "total", None):
                    self._reported[id(bar)] = (bar.runcast_done, total)
                return original(bar, n)

        @on_import("transformers.tokenization_utils_base")
        def follow_tokenisers(module: Any) -> None:
            around(module.PreTrainedTokenizerBase, "__call__")(self._tokenise)

    def _tokenise(self, original: Any, tokeniser: Any, *args: Any, **kwargs: Any) -> Any:
        """A whole data set is tokenised in one native call, during which no check can run."""
        self._has_tokenised = True
        if any(map(_is_much_text, (*args[:1], kwargs.get("text")))):
            self._kill_after(_MOST_LIMITS * self._seconds)
        return original(tokeniser, *args, **kwargs)

    def restart(self, seconds: float) -> None:
        self._seconds, self._began = seconds, perf_counter()
        self._checked, self._deadline = self._began, self._began + seconds
        self._wait()

    def _wait(self) -> None:
        left = max(self._deadline - perf_counter(), 0.01)
        signal.setitimer(signal.ITIMER_REAL, min(left, self._seconds / _CHECKS))
        self._kill_after(left)

    def _kill_after(self, seconds: float) -> None:
        if os.getpid() == self._process:  # a forked worker would wait for a watchdog thread that it does not have
            faulthandler.dump_traceback_later(seconds + _GRACE_SECONDS, exit=True, file=2)

    def has_run_out(self, *, is_patient: bool) -> bool:
        """Call it at each alarm. If there is time left, it sets the next one."""
        now, latest = perf_counter(), self._began + _MOST_LIMITS * self._seconds
        if is_patient and self._gets_on(checks_left=(latest - now) / (now - self._checked)):
            self._deadline = min(now + self._seconds, latest)
        self._checked = now
        if now >= self._deadline:
            return True
        if now > self._began + self._seconds and not self._has_told:
            self._has_told = True
            print("runcast: the time limit has passed between two steps. Waiting a while longer.", file=sys.stderr)
        self._wait()
        return False

    def _gets_on(self, checks_left: float) -> bool:
        """Whether, since the last check, work has advanced at a rate that ends it in time, or data has piled up."""
        before, self._seen, self._reported = self._seen, self._reported | self._loops(), {}
        size, ops = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, self._position()
        piles_up = size >= self._size + _LEAST_GROWTH and ops == self._ops  # the recording grows too
        has_tokenised, self._has_tokenised, self._size, self._ops = self._has_tokenised, False, size, ops
        return has_tokenised or piles_up or any(_will_end(before, self._seen, checks_left))


def _will_end(before: Progress, now: Progress, checks_left: float) -> Iterable[bool]:
    for work in before.keys() & now.keys():
        (done_before, _), (done, total) = before[work], now[work]
        yield done > done_before and (total - done) / (done - done_before) < checks_left


def _is_much_text(texts: object) -> bool:
    return isinstance(texts, Sized) and len(texts) >= (_LONG_TEXT if isinstance(texts, str) else _MANY_TEXTS)
