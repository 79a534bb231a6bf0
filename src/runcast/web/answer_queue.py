"""Visitors' questions, answered one at a time by a process that can be stopped, within limits of time and rate."""

import logging
import shutil
import tempfile
import threading
import time
from collections import OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.units import format_seconds
from runcast.hardware.price_list import updated_path
from runcast.measure.campaign.worker import Worker, WorkerSpec
from runcast.results.benchmark_record import content_id

MAX_SECONDS = 120
MAX_WAITING = 8
MAX_PER_MINUTE = 20  # new questions from one address

_ANSWERS_KEPT = 64
_KEPT_SECONDS = 600  # then a config or a price may have changed
# Each stage is one call of the worker, which adds to the question.
_STAGES = {"fetch": "Finding the model's config", "answer": "Tracing the model and predicting"}


class TooBusy(RuncastError):
    """The question is fine, but not now."""


@dataclass
class QueuedQuestion:
    id: str
    stage: str = ""  # empty while it waits
    done_at: float = 0.0
    done: threading.Event = field(default_factory=threading.Event)
    answer: Any = None
    error: str | None = None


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
        self._worker = Worker(WorkerSpec("runcast.web.answering:run_stage", max_seconds, environment))
        self._thread = ThreadPoolExecutor(1)
        self._lock = threading.Lock()
        self._jobs: OrderedDict[str, QueuedQuestion] = OrderedDict()
        self._recent: deque[tuple[float, str]] = deque()

    def ask(self, question: dict[str, Any], visitor: str) -> QueuedQuestion:
        """A question that was asked before gets the same job."""
        id, now = content_id(question), time.monotonic()
        with self._lock:
            finished = [job for job in self._jobs.values() if job.done.is_set()]
            for age, job in enumerate(reversed(finished)):
                if age >= _ANSWERS_KEPT or now - job.done_at > _KEPT_SECONDS:
                    del self._jobs[job.id]
            if id not in self._jobs:
                self._admit(visitor, now)
                self._jobs[id] = QueuedQuestion(id)
                self._thread.submit(self._run, self._jobs[id], question)
            return self._jobs[id]

    def forget(self, job: QueuedQuestion) -> None:
        with self._lock:
            self._jobs.pop(job.id, None)

    def status(self, id: str) -> str | None:
        """None once there is nothing to wait for."""
        with self._lock:
            unfinished = [job for job in self._jobs.values() if not job.done.is_set()]
        for ahead, job in enumerate(unfinished):
            if job.id == id:
                return _STAGES.get(job.stage) or f"Waiting for {ahead} other question{'s' * (ahead != 1)}"
        return None

    def close(self) -> None:
        self._worker.close()
        self._thread.shutdown(cancel_futures=True)
        self._scratch.cleanup()

    def _admit(self, visitor: str, now: float) -> None:
        while self._recent and now - self._recent[0][0] > 60:
            self._recent.popleft()
        if sum(each == visitor for _, each in self._recent) >= MAX_PER_MINUTE:
            raise TooBusy(f"the limit is {MAX_PER_MINUTE} new questions a minute. Try again in a moment.")
        if sum(not job.done.is_set() for job in self._jobs.values()) >= MAX_WAITING:
            raise TooBusy(f"{MAX_WAITING} questions are waiting, which is the limit. Try again in a moment.")
        self._recent.append((now, visitor))

    def _run(self, job: QueuedQuestion, question: dict[str, Any]) -> None:
        try:
            if not self._personal:
                self._renew_home()
            for job.stage in _STAGES:
                outcome = self._worker.run((job.id, {"stage": job.stage, "question": question}))
                if outcome.failure:
                    job.error = self._explain(outcome.failure, outcome.detail)
                    return
                if refusal := outcome.value.get("refusal"):
                    job.error = refusal
                    return
                question = outcome.value
            job.answer = question
        except Exception as error:  # the visitor must not wait for ever
            job.error = self._explain("error", repr(error))
        finally:
            job.done_at = time.monotonic()
            job.done.set()

    def _renew_home(self) -> None:
        """The visitors' home gets the owner's listed prices, and keeps no downloads."""
        shutil.rmtree(Path(self._scratch.name, "hub"), ignore_errors=True)
        with suppress(FileNotFoundError):
            shutil.copy(updated_path(), self._scratch.name)

    def _explain(self, failure: str, detail: str) -> str:
        yourself = "Ask for less, or run the command yourself."
        if failure == "timed out":
            limit = format_seconds(self._worker.spec.timeout_seconds)
            return f"it took longer than this server's limit of {limit}. {yourself}"
        if failure == "out of memory":
            return f"it needs more memory than this server allows. {yourself}"
        logging.getLogger("uvicorn.error").error("A question failed: %s", detail)
        return "the server could not answer that. Its log says why."
