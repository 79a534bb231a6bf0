"""Starting the confined child, and reading what became of it."""

import os
import platform
import select
import signal
import sys
from contextlib import ExitStack

from runcast.base.errors import RuncastError
from runcast.blocks.sandbox.program import EXITS, RESULT_BYTES, Trial, executable
from runcast.blocks.state import PAGE_BYTES

CPU_LIMIT_SECONDS = 0.5
# The child ends itself at its limit of CPU time. This is for one that somehow waits instead.
_WALL_LIMIT_SECONDS = 600
_SIGNALS = {
    "SIGSYS": "system call",
    "SIGPROF": "time limit",
    "SIGILL": "unsupported instruction",
    "SIGFPE": "arithmetic fault",
    "SIGSEGV": "bad access",
    "SIGBUS": "bad access",
    "SIGTRAP": "trap",
}


class BlockFailure(Exception):
    """The block could not be measured; the argument is the reason."""


def check_platform() -> None:
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise RuncastError(
            f"measuring blocks needs Linux on x86-64, and this is {platform.system()} on {platform.machine()}. "
            "The other `runcast blocks` commands work here."
        )


def _read_report(pipe: int) -> bytes:
    """Stops one byte past a proper report, however much is written."""
    report, waiting = b"", select.poll()
    waiting.register(pipe, select.POLLIN)
    while len(report) <= RESULT_BYTES:
        if not waiting.poll(1000 * _WALL_LIMIT_SECONDS):
            raise BlockFailure("time limit")
        if not (more := os.read(pipe, RESULT_BYTES + 1 - len(report))):
            return report
        report += more
    raise BlockFailure("tampered with the harness")


def _memory_file(stack: ExitStack, content: bytes) -> int:
    file = stack.enter_context(open(os.memfd_create("runcast-block"), "wb", buffering=0))  # noqa: SIM115
    file.write(content)
    return file.fileno()


def run(trial: Trial, core: int, *, limit_seconds: float = CPU_LIMIT_SECONDS) -> bytes:
    """The harness's report. Each call has a process of its own, so no block can affect another."""
    with ExitStack() as stack:
        pipe, childs_end = os.pipe()
        stack.callback(os.close, pipe)
        try:
            program = _memory_file(stack, executable(trial, core, limit_seconds))
            page = _memory_file(stack, trial.fill.to_bytes(8, "little") * (PAGE_BYTES // 8))
            child = os.posix_spawn(
                f"/proc/self/fd/{program}",
                ["runcast-block"],
                {},
                file_actions=[(os.POSIX_SPAWN_DUP2, page, 0), (os.POSIX_SPAWN_DUP2, childs_end, 1)],
                setsigmask=(),
                setsigdef=(signal.SIGPROF, signal.SIGPIPE),
            )
        except OSError as error:
            raise RuncastError(f"cannot start a program from memory, as the sandbox must: {error}.") from error
        finally:
            os.close(childs_end)
        try:
            report = _read_report(pipe)
        except BaseException:
            os.kill(child, signal.SIGKILL)
            raise
        finally:
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status < 0:
        raise BlockFailure(_SIGNALS.get(signal.Signals(-status).name, "killed"))
    if status or len(report) != RESULT_BYTES:
        raise BlockFailure(EXITS.get(status, "tampered with the harness"))
    return report
