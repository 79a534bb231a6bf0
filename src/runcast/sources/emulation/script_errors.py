"""Reporting how a script failed, in terms of its own code."""

import os
import sys
import traceback
from pathlib import Path

from runcast.base.errors import describe
from runcast.sources.emulation.user_code import UserCode

_HIDDEN = (str(Path(__file__).parents[2]), "<frozen runpy>", "<frozen importlib")
_NEEDS_A_GPU = ("NVIDIA driver", "CUDA driver", "not compiled with CUDA", "meta tensor", "'Meta' backend", "libcuda")


def status_of(error: BaseException) -> int:
    """The one that Python would exit with."""
    code = error.code if isinstance(error, SystemExit) else 1
    return code if isinstance(code, int) else int(code is not None)


def places_of(error: BaseException) -> list[tuple[str, int]]:
    """Files and lines, from the outermost inwards."""
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        places.append((error.filename, error.lineno))
    return places


def failure_of(error: BaseException, code: UserCode) -> str:
    """The rest of a sentence that starts with the script's name."""
    if isinstance(error, SystemExit):
        return f"exited with status {error.code}." if isinstance(error.code, int) else f"exited with {error.code}."
    where = next((f" at {code.place(*each)}" for each in reversed(places_of(error)) if code.name_of(each[0])), "")
    if any(words in str(error) for words in _NEEDS_A_GPU):
        return f"needs a part of CUDA that runcast cannot stand in for{where}: {describe(error)}"
    return f"failed{where}: {describe(error)}"


def print_traceback(error: BaseException, code: UserCode) -> None:
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int):
            print(error.code, file=sys.stderr)
        return
    report = traceback.TracebackException.from_exception(error)
    if not os.environ.get("RUNCAST_TRACEBACK"):
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_HIDDEN)]
    for frame in report.stack:
        if frame.filename in code.cells:
            frame.filename, _, line = code.place(frame.filename, frame.lineno or 0).rpartition(":")
            frame.lineno = frame.end_lineno = int(line)  # its text has been read already
    print("".join(report.format()), end="", file=sys.stderr)
