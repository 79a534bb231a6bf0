"""The first process in isolation. It starts the command, and ends it once it has trained or is stuck."""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from time import monotonic, sleep
from typing import NoReturn

from runcast.sources.emulation.commands.interception import catch_without_python_path
from runcast.sources.emulation.isolation.landlock import forbid_writes
from runcast.sources.emulation.isolation.weak import WEAK_VARIABLE
from runcast.sources.emulation.process_records import Journal, is_emulation_running
from runcast.sources.emulation.script_job import FIRST_VARIABLE, job_in

_CHECK_SECONDS = 0.5
_MOST_LIMITS = 30  # that the command may work between two emulated processes
_BUSY_SHARE = 0.05  # of one core
_FLUSH_SECONDS = 0.05  # for `| tee` to pass on the last lines


class _Clock:
    """The time limit for a command's other steps. An emulated process keeps its own."""

    def __init__(self, scratch: Path, limit_seconds: float) -> None:
        self._scratch, self._limit_seconds = scratch, limit_seconds
        self._began = self._busy = self._checked = monotonic()
        self._cpu_seconds = 0.0

    def has_run_out(self) -> bool:
        now = monotonic()
        if is_emulation_running(self._scratch):
            self._began = self._busy = now
        elif (used := _cpu_seconds()) != self._cpu_seconds:
            if used - self._cpu_seconds > _BUSY_SHARE * (now - self._checked):
                self._busy = now
            self._cpu_seconds = used
        self._checked = now
        return now > min(self._busy + self._limit_seconds, self._began + _MOST_LIMITS * self._limit_seconds)


def _cpu_seconds() -> float:
    import psutil

    seconds = 0.0
    with suppress(psutil.Error):
        for process in psutil.Process().children(recursive=True):
            seconds += sum(process.cpu_times()[:4])  # with that of the children that it has waited for
    return seconds


def main() -> NoReturn:
    scratch, site_packages, kind, *words = Path(sys.argv[1]), *sys.argv[2:]
    journal, is_python = Journal(scratch), kind == "python"
    if WEAK_VARIABLE not in os.environ:
        catch_without_python_path(scratch, site_packages)
    elif not forbid_writes(outside=[str(scratch), "/dev"]) and not is_python:
        _check_is_launcher(journal, scratch, words)
    signal.signal(signal.SIGUSR1, _stop)
    journal.add("supervisor", os.getpid())
    # A shell hands the pipe to its background jobs, so its end shows when the last of them has ended.
    jobs, jobs_end = os.pipe()
    environment = os.environ | ({FIRST_VARIABLE: "1"} if is_python else {})
    try:
        process = subprocess.Popen(words, env=environment, pass_fds=() if is_python else (jobs_end,))
    except OSError as error:
        journal.add("refusal", f"cannot run {words[0]}: {error.strerror}.")
        os._exit(0)
    os.close(jobs_end)
    clock = _Clock(scratch, job_in(scratch).timeout_seconds)
    while not _has_ended(process, jobs):
        if clock.has_run_out():
            journal.add("stuck", True)
            os._exit(0)
    journal.add("status", process.returncode)
    os._exit(0)


def _check_is_launcher(journal: Journal, scratch: Path, words: list[str]) -> None:
    """Without Landlock only Python can be kept from writing."""
    if not any(word == str(scratch / "bin" / name) for name in ("torchrun", "deepspeed") for word in words[:2]):
        journal.add("refusal", "here runcast cannot keep a shell or a native program from writing. Give it Python.")
        os._exit(0)


def _has_ended(process: subprocess.Popen[bytes], jobs: int) -> bool:
    if not select.select([jobs], [], [], _CHECK_SECONDS)[0]:
        return process.poll() not in (None, 0)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_CHECK_SECONDS)
    return process.returncode is not None


def _stop(*_: object) -> NoReturn:
    sleep(_FLUSH_SECONDS)
    os._exit(0)
