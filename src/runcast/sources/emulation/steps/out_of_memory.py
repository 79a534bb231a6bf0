"""A real out-of-memory error, for a script that is ready for one, such as one that halves its batch until it fits."""

import ast
import gc
import linecache
import re
from functools import cache
from math import inf

import torch

from runcast.base.units import format_bytes
from runcast.sources.emulation.user_code import UserCode, frames
from runcast.sources.tracing.recorder.storages import Storages

_NAMES_IT = re.compile(r"OutOfMemory|out of memory|is_oom|should_reduce_batch_size|\boom\b", re.IGNORECASE)
_HALVES = re.compile(r"//=|/=|>>=|/ 2\b|\bbreak\b")
_WIDE_ENOUGH = re.compile(r"OutOfMemoryError|RuntimeError|Exception")


class MemoryLimit:
    def __init__(self, storages: Storages, code: UserCode, limit_bytes: int | None) -> None:
        self._storages, self._code, self._limit_bytes = storages, code, limit_bytes or inf
        self.error_lines: list[str] = []
        self._most_bytes = self.guarded_bytes = 0

    def is_exceeded(self) -> bool:
        """Whether to raise an out-of-memory error now. Call it after every operator.

        It is never so for code that would only die of the error.
        """
        held = self._storages.made_bytes
        if held > self._most_bytes:
            is_guarded = held <= self._limit_bytes < inf and _catches_out_of_memory(self._code)
            self._most_bytes, self.guarded_bytes = held, held if is_guarded else 0
        if held <= self._limit_bytes or not _catches_out_of_memory(self._code):
            return False
        gc.collect()  # an earlier error's traceback may hold what its attempt had made
        return self._storages.made_bytes > self._limit_bytes

    def error(self) -> torch.OutOfMemoryError:
        self.error_lines.append(self._code.line())
        self._most_bytes = self.guarded_bytes = 0
        return torch.OutOfMemoryError(f"CUDA out of memory. Tried to hold {format_bytes(self._storages.made_bytes)}.")

    def notes(self) -> list[str]:
        if not self.error_lines:
            return []
        times = "once" if len(self.error_lines) == 1 else f"{len(self.error_lines)} times"
        where = f", at {self.error_lines[-1]}" if self.error_lines[-1] else ""
        return [f"The script ran out of memory {times}{where}. This is what it then went on with."]


def _catches_out_of_memory(code: UserCode) -> bool:
    """Whether the running code lies in a `try` with a handler for it, the script's own or a library's."""
    for frame in frames():
        file = frame.f_code.co_filename
        if any(frame.f_lineno in lines for lines in _guarded_lines(file, is_own=bool(code.name_of(file)))):
            return True
    return False


@cache
def _guarded_lines(file: str, *, is_own: bool) -> list[range]:
    source = "".join(linecache.getlines(file))
    if "except" not in source or not (is_own or _NAMES_IT.search(source)):
        return []
    attempts = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Try))
    return [
        range(attempt.lineno, attempt.handlers[0].lineno)
        for attempt in attempts
        if any(_recovers(handler, is_own=is_own) for handler in attempt.handlers)
    ]


def _recovers(handler: ast.ExceptHandler, *, is_own: bool) -> bool:
    if handler.type is not None and not _WIDE_ENOUGH.search(ast.unparse(handler.type)):
        return False
    only_reports = isinstance(handler.body[-1], ast.Raise) and not any(
        isinstance(node, ast.Continue | ast.Break | ast.Return) for node in ast.walk(handler)
    )
    text = ast.unparse(handler)
    return not only_reports and bool(_NAMES_IT.search(text) or (is_own and _HALVES.search(text)))
