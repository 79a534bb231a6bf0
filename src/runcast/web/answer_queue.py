"""Visitors' questions, answered one at a time by a process that can be stopped, within limits of time and rate."""

import asyncio
import logging
import shutil
import tempfile
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from cachetools import TTLCache
from limits import RateLimitItemPerMinute
from limits.storage import MemoryStorage
from limits.strategies import MovingWindowRateLimiter

from runcast.base.errors import RuncastError
from runcast.base.units import format_seconds
from runcast.hardware.price_list import updated_path
from runcast.measure.campaign.worker import Worker, WorkerSpec
from runcast.results.benchmark_record import content_id
from runcast.views.wording import counted

MAX_SECONDS = 120
MAX_WAITING = 8
MAX_PER_MINUTE = 20  # new questions from one address

_ANSWERS_KEPT = 64
_KEPT_SECONDS = 600  # then a config or a price may have changed
# What the worker can be asked to do, with what a visitor reads meanwhile. `answering` has their code.
_TASKS = {
    "fetch": "Finding the model's config",
    "answer": "Tracing the model and predicting",
    "forecast": "Tracing the model and predicting",
}

# Has the worker do a task with these values, within the time limit. Raises RuncastError with words for the visitor.
RunTask = Callable[[str, Mapping[str, Any]], Any]


class TooBusy(RuncastError):
    """The question is fine, but not now."""


@dataclass
class Ticket:
    """A question's place in the queue."""

    id: str
    status: str = ""  # empty while it waits
    answer: Future[Any] = field(default_factory=Future)

    def wait(self, seconds: float) -> bool:
        """Whether the answer is ready within that time."""
        return bool(wait([self.answer], seconds).done)


class AnswerQueue:
    def __init__(self, *, personal: bool, max_seconds: float = MAX_SECONDS) -> None:
        """Only a `personal` server lends visitors its owner's Hugging Face token, devices and caches."""
        self._scratch = tempfile.TemporaryDirectory(prefix="runcast-")
        self._personal, folder = personal, self._scratch.name
        environment = {"TMPDIR": folder, "OMP_NUM_THREADS": "1"}
        if not personal:
            environment |= {
                "RUNCAST_HOME": folder,
                "HF_HUB_CACHE": f"{folder}/hub",
                "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            }
        self._worker = Worker(WorkerSpec("runcast.web.answering:run_task", max_seconds, environment))
        self._thread = ThreadPoolExecutor(1)
        self._lock = threading.Lock()
        self._waiting: dict[str, Ticket] = {}  # in order, from the one that is being answered
        self._answered: TTLCache[str, Ticket] = TTLCache(_ANSWERS_KEPT, _KEPT_SECONDS)
        self._rates = MovingWindowRateLimiter(MemoryStorage())

    def ask(self, question: Any, work: Callable[[RunTask], Any], visitor: str) -> Ticket:
        """Queues `work`, which gives the answer. `question` is JSON data: one asked before gets the same ticket."""
        id = content_id(question)
        with self._lock:
            if known := self._waiting.get(id) or self._answered.get(id):
                return known
            self._admit(visitor)
            ticket = self._waiting[id] = Ticket(id)
            self._thread.submit(self._answer, ticket, work)
            return ticket

    def collect(self, ticket: Ticket) -> Any:
        """The answer, or its refusal as a RuncastError. A refusal is not kept, since its cause may pass."""
        if ticket.answer.exception():
            self.forget(ticket)
        return ticket.answer.result()

    async def collect_when_ready(self, ticket: Ticket) -> Any:
        """Waits without holding one of the server's threads, which many clients of one question could use up."""
        with suppress(RuncastError):
            # Others may wait for the same answer, so a client that leaves must not cancel it.
            await asyncio.shield(asyncio.wrap_future(ticket.answer))
        return self.collect(ticket)

    def forget(self, ticket: Ticket) -> None:
        with self._lock:
            self._answered.pop(ticket.id, None)

    def status(self, id: str) -> str | None:
        """What is happening to a question, or None once there is nothing to wait for."""
        with self._lock:
            if id not in self._waiting:
                return None
            ahead = list(self._waiting).index(id)
            return self._waiting[id].status or f"Waiting for {counted(ahead, 'other question')}"

    def close(self) -> None:
        self._worker.close()
        self._thread.shutdown(cancel_futures=True)
        self._scratch.cleanup()

    def _admit(self, visitor: str) -> None:
        rate = RateLimitItemPerMinute(MAX_PER_MINUTE)
        if not self._rates.test(rate, visitor):
            raise TooBusy(f"the limit is {MAX_PER_MINUTE} new questions a minute. Try again in a moment.")
        if len(self._waiting) >= MAX_WAITING:
            raise TooBusy(f"{MAX_WAITING} questions are waiting, which is the limit. Try again in a moment.")
        self._rates.hit(rate, visitor)

    def _answer(self, ticket: Ticket, work: Callable[[RunTask], Any]) -> None:
        try:
            if not self._personal:
                self._renew_home()
            finish = partial(ticket.answer.set_result, work(partial(self._run_task, ticket)))
        except RuncastError as refusal:
            finish = partial(ticket.answer.set_exception, refusal)
        except Exception as error:  # the visitor must not wait for ever
            finish = partial(ticket.answer.set_exception, self._failure("error", repr(error)))
        with self._lock:
            self._answered[ticket.id] = self._waiting.pop(ticket.id)
        finish()

    def _run_task(self, ticket: Ticket, task: str, values: Mapping[str, Any]) -> Any:
        ticket.status = _TASKS[task]
        try:
            outcome = self._worker.run((ticket.id, {"task": task, "values": values}))
        except RuncastError as error:  # the worker did not start, and its last words may hold a path
            raise self._failure("error", str(error)) from None
        if outcome.failure:
            raise self._failure(outcome.failure, outcome.detail)
        if "refusal" in outcome.value:
            raise RuncastError(outcome.value["refusal"])
        return outcome.value["result"]

    def _renew_home(self) -> None:
        """The visitors' home gets the owner's listed prices, and keeps no downloads."""
        shutil.rmtree(Path(self._scratch.name, "hub"), ignore_errors=True)
        with suppress(FileNotFoundError):
            shutil.copy(updated_path(), self._scratch.name)

    def _failure(self, failure: str, detail: str) -> RuncastError:
        yourself = "Ask for less, or run the command yourself."
        if failure == "timed out":
            limit = format_seconds(self._worker.spec.timeout_seconds)
            return RuncastError(f"it took longer than this server's limit of {limit}. {yourself}")
        if failure == "out of memory":
            return RuncastError(f"it needs more memory than this server allows. {yourself}")
        logging.getLogger("uvicorn.error").error("A question failed: %s", detail)
        return RuncastError("the server could not answer that. Its log says why.")
