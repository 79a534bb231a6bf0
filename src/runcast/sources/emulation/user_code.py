"""Telling the user's own code from the libraries that it calls."""

import os
import sys
from collections.abc import Iterator
from inspect import CO_OPTIMIZED
from pathlib import Path
from types import FrameType
from typing import Any

import runcast

_INSTALLED = {"site-packages", "dist-packages"}


class UserCode:
    """The files below the script's folder or the working folder, or those of the package that `-m` names."""

    def __init__(self) -> None:
        self._folders = [Path.cwd()]
        self._libraries = [Path(os.__file__).parent, Path(runcast.__file__).parent]
        self._names: dict[str, str] = {}
        self.cells: dict[str, list[tuple[int, int]]] = {}  # by notebook: the line at which each starts, and its number

    def include(self, folder: Path) -> None:
        self._folders.append(folder)
        self._names.clear()

    def name_of(self, file: str) -> str:
        """A file's path within the user's code. It is empty for a library's file."""
        if file not in self._names:
            self._names[file] = "" if file.startswith("<") else self._relative(Path(os.path.abspath(file)))
        return self._names[file]

    def place(self, file: str, line: int) -> str:
        """As "train.py:12", or "train.ipynb, cell 3:2"."""
        if file not in self.cells:
            return f"{self.name_of(file)}:{line}"
        start, number = max((each for each in self.cells[file] if each[0] <= line), default=(1, 1))
        return f"{self.name_of(file)}, cell {number}:{line - start + 1}"

    def _relative(self, path: Path) -> str:
        for folder in filter(path.is_relative_to, self._folders):
            within = (each for each in self._libraries if not folder.is_relative_to(each / "site-packages"))
            if _INSTALLED.isdisjoint(path.relative_to(folder).parts) and not any(map(path.is_relative_to, within)):
                return str(path.relative_to(folder))
        return ""

    def frames(self) -> Iterator[FrameType]:
        """The running frames of the user's own code, from the innermost outwards."""
        return (frame for frame in frames() if self.name_of(frame.f_code.co_filename))

    def line(self) -> str:
        frame, names = sys._getframe(1), self._names
        while frame.f_back is not None:  # this runs for every operator, so it is spelled out
            name = names.get(frame.f_code.co_filename)
            if name or (name is None and (name := self.name_of(frame.f_code.co_filename))):
                return self.place(frame.f_code.co_filename, frame.f_lineno)
            frame = frame.f_back
        return ""


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A copy of a frame's local variables.

    Before Python 3.13 the frame keeps a copy too, which would hold on to tensors that the script drops.
    """
    own = frame.f_locals
    variables = dict(own)
    is_a_private_copy = isinstance(own, dict) and frame.f_code.co_flags & CO_OPTIMIZED and sys.getrefcount(own) <= 3
    if is_a_private_copy:
        own.clear()
    return variables


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def running_modules() -> Iterator[str]:
    """The name of the Python module of each running function, from the innermost outwards."""
    return map(module_of, frames())
