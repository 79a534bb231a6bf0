"""The program that a Python process was started with, run as Python itself would run it."""

import importlib.util
import linecache
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from runcast.base.errors import RuncastError
from runcast.sources.emulation.user_code import UserCode


class PythonProgram:
    """A file, a notebook, a module, or a snippet from `-c` or stdin."""

    def __init__(self, words: list[str]) -> None:
        has_flag = words[0] in ("-m", "-c")
        self.target, *self.args = words[1:] if has_flag else words
        self.is_module, self.is_snippet = words[0] == "-m", words[0] in ("-c", "-")
        self._first_word = words[0] if self.is_snippet else self.target
        self._text: str | None = None  # of what is no Python file
        self._file = f"python {words[0]}" if self.is_snippet else os.path.abspath(self.target)
        self._names: dict[str, Any] = {}
        self.folder: str | None = None  # that it has put on the path

    @property
    def name(self) -> str:
        if self.is_snippet:
            return self._file
        return self.target if self.is_module else os.path.basename(self._file)

    def prepare(self, code: UserCode, note: Callable[[str], None]) -> str:
        """Sets the path and the arguments. Returns the source, or nothing for one that is imported."""
        is_file = not (self.is_module or self.is_snippet)
        folder = Path(self._file).resolve().parent if is_file else Path.cwd()
        if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
            self.folder = str(folder)
            sys.path.insert(0, self.folder)
        sys.argv = [self._first_word, *self.args]
        code.include(folder)
        if self.is_module:
            if (spec := importlib.util.find_spec(self.target.partition(".")[0])) is None:
                raise RuncastError(f"{self.target} is no module that this Python can import.")
            for each in spec.submodule_search_locations or ():
                code.include(Path(each))
        elif self.is_snippet:
            self._text = sys.stdin.read() if self._first_word == "-" else self.target
        elif not os.path.exists(self._file):
            raise RuncastError(f"cannot run {self.target}: there is no such file.")
        elif self._file.endswith(".ipynb"):
            from runcast.sources.emulation.commands.notebook import Shell, read_notebook

            self._text, code.cells[self._file] = read_notebook(self.target)
            self._names = Shell(note).names()
            os.chdir(folder)  # as Jupyter does
        elif os.path.isfile(self._file):
            return Path(self._file).read_bytes().decode(errors="replace")
        return self._text or ""

    def run(self) -> None:
        if self.is_module:
            runpy.run_module(self.target, run_name="__main__", alter_sys=True)
        elif self._text is None:
            runpy.run_path(self._file, run_name="__main__")
        else:
            self._run_text(self._text)

    def _run_text(self, text: str) -> None:
        # Without a time, the entry is never compared with a file.
        linecache.cache[self._file] = (len(text), None, text.splitlines(keepends=True), self._file)
        compiler: Callable[..., CodeType] = getattr(runpy, "compile", compile)  # an emulation puts its probes there
        compiled = compiler(text.encode(), self._file, "exec")
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(self._names)
        exec(compiled, vars(main))
