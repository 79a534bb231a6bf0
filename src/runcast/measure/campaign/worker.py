"""A process that runs tasks one at a time, and is replaced when one of them crashes or hangs.

It is a plain subprocess because every pool that builds on `multiprocessing`, Pebble and loky among them, refuses to
start inside a Dask worker, which is a daemonic process. Pebble's would also run the user's script a second time, and
loky's helper processes import modules from the current folder.
"""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import IO, Any

import psutil

from runcast.base.errors import RuncastError
from runcast.base.units import format_seconds
from runcast.measure.campaign.outcomes import Outcome, Task

_START_SECONDS = 300
_TICK_SECONDS = 0.25


@dataclass(frozen=True, slots=True)
class WorkerSpec:
    function: str  # "module:name"
    timeout_seconds: float
    environment: Mapping[str, str] = field(default_factory=dict)
    cores: tuple[int, ...] = ()


class Worker:
    def __init__(self, spec: WorkerSpec) -> None:
        self.spec = spec
        self._tag = secrets.token_hex(4)
        self._child: _Child | None = None
        self._host: Any = None
        self._closed = False

    def run(self, task: Task) -> Outcome:
        key, payload = task
        if self._child is None or self._child.process.poll() is not None:
            self._start()
        assert self._child is not None
        try:
            answer = self._child.ask(payload, self.spec.timeout_seconds)
        except TimeoutError:
            answer = {"failure": "timed out", "detail": f"no result in {format_seconds(self.spec.timeout_seconds)}"}
        except EOFError as error:
            answer = {"failure": "crashed", "detail": str(error)}
        # After any of these the process may be stuck, or its device in a bad state.
        if answer.get("failure") not in (None, "error") or "CUDA" in answer.get("detail", ""):
            self._child.kill()
        return Outcome(key, **answer, host=self._host, worker=self._tag)

    def close(self) -> None:
        """Ends the process. Another thread may call this to cut a task short."""
        self._closed = True
        if self._child is not None:
            self._child.kill()

    def _start(self) -> None:
        if self._child is not None:
            self._child.kill()
        self._child = _Child(self.spec.environment)
        if self._closed:
            self._child.kill()
        settings = {"function": self.spec.function, "cores": self.spec.cores, "path": list(map(str, sys.path))}
        try:
            self._host = self._child.ask(settings, _START_SECONDS)
        except (TimeoutError, EOFError) as error:
            raise RuncastError(f"a worker could not load {self.spec.function}: {error}") from None


class _Child:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - it lives as long as the process
        self.process = subprocess.Popen(
            # -P: a file in the current folder must not shadow a library.
            [sys.executable, "-P", "-m", "runcast.measure.campaign.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **environment},
        )
        self._answers: SimpleQueue[bytes] = SimpleQueue()
        threading.Thread(target=self._listen, args=(self.process.stdout,), daemon=True).start()

    def ask(self, request: Any, timeout_seconds: float) -> Any:
        assert self.process.stdin is not None
        self._log.truncate(0)
        with suppress(OSError):  # if the process has died, the end of its output says so
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
            self.process.stdin.flush()
        # Counting ticks leaves out any time for which the whole job was suspended.
        tick = min(_TICK_SECONDS, timeout_seconds)
        for _ in range(round(timeout_seconds / tick)):
            with suppress(Empty):
                if (line := self._answers.get(timeout=tick)).endswith(b"\n"):
                    return json.loads(line)
                raise EOFError(self._last_words())
            if self.process.poll() is not None and self._answers.empty():  # a child of its own holds the pipe open
                raise EOFError(self._last_words())
        raise TimeoutError("it did not answer.")

    def kill(self) -> None:
        if self.process.poll() is None:
            with suppress(psutil.Error):
                for descendant in psutil.Process(self.process.pid).children(recursive=True):
                    descendant.kill()
            self.process.kill()
            self.process.wait()
        assert self.process.stdin is not None
        with suppress(OSError):
            self.process.stdin.close()
        self._log.close()

    def _listen(self, answers: IO[bytes]) -> None:
        with answers:
            for line in answers:
                self._answers.put(line)
        self._answers.put(b"")

    def _last_words(self) -> str:
        """Says how the process ended, with the last line that it printed."""
        status = self.process.wait()
        ending = f"exit status {status}" if status >= 0 else f"ended by signal {-status}, {signal.strsignal(-status)}"
        if status == -9:
            ending += " (most often for want of memory)"
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 400))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return f"{ending}: {lines[-1]}" if lines else ending
