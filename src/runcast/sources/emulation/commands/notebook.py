"""A notebook as one Python source, with what IPython adds to the language turned into calls."""

import io
import json
import os
import re
import subprocess
import sys
import tokenize
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from runcast.base.errors import RuncastError, describe

_SHELL = "__runcast_shell__"
_MAGIC_LINE = re.compile(r"(\s*)((?:\w+\s*=\s*)?)(!+|%(?=[a-z]))(.*)")
_HELP_LINE = re.compile(r"(\s*)(\?+[\w.]+|[\w.]+\?+)\s*")
_INSTALLS = re.compile(
    r"\s*(sudo |uv |\S*python\S* -m )?(pip3?|conda|mamba|apt|apt-get)\s.*\b(install|uninstall|update)\b"
)
_AROUND_PYTHON = ("time", "timeit", "capture", "prun")
_IN_A_SHELL = ("pip", "conda", "uv", "ls", "mkdir", "rm", "cp", "mv", "cat", "sx", "system")
_SHELL_CELLS = ("bash", "sh", "shell")


class Notebook(NamedTuple):
    source: str
    cells: list[tuple[int, int]]  # the line of the source at which each code cell starts, and its place among all cells


def read_notebook(path: str) -> Notebook:
    try:
        cells = json.loads(Path(path).read_bytes())["cells"]
        texts = {at: "".join(each["source"]) for at, each in enumerate(cells, 1) if each["cell_type"] == "code"}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise RuncastError(f"cannot read {path} as a Jupyter notebook of format 4 ({describe(error)}).") from None
    lines: list[str] = []
    starts = []
    for number, text in texts.items():
        starts.append((len(lines) + 1, number))
        lines += _as_python(re.split(r"\r?\n", text))
    return Notebook("\n".join(lines) + "\n", starts)


def _as_python(lines: list[str]) -> list[str]:
    """Each line keeps its number."""
    first = next((at for at, line in enumerate(lines) if line.strip()), 0)
    if lines[first].startswith("%%"):
        name, _, words = lines[first][2:].partition(" ")
        if name not in _AROUND_PYTHON:
            body = "\n".join(lines[first + 1 :]) + "\n"
            return [f"{_SHELL}.run_cell_magic({name!r}, {words!r}, {body!r})", *[""] * (len(lines) - 1)]
        lines[first] = ""
    result: list[str] = []
    while lines:
        line = lines.pop(0)
        magic, question = _MAGIC_LINE.fullmatch(line), _HELP_LINE.fullmatch(line)
        if not (magic or question) or not _ends_a_statement(result):
            result.append(line)
        elif magic:
            indent, target, sign, text = magic.groups()
            joined = 0
            while text.rstrip().endswith("\\") and lines:
                text, joined = f"{text.rstrip()[:-1]} {lines.pop(0)}", joined + 1
            result += [f"{indent}{target}{_call_of(sign, text, is_kept=bool(target))}", *[""] * joined]
        elif question:
            result.append(f"{question[1]}pass")
    return result


def _call_of(sign: str, text: str, *, is_kept: bool) -> str:
    if sign != "%":
        return f"{_SHELL}.{'getoutput' if is_kept else 'system'}({text!r})"
    name, _, rest = text.partition(" ")
    if name in _AROUND_PYTHON:
        return re.sub(r"^(-[nr] ?\d+\s+)*", "", rest.strip()) or "pass"
    return f"{_SHELL}.run_line_magic({name!r}, {rest.strip()!r})"


def _ends_a_statement(lines: list[str]) -> bool:
    """Within brackets or a string, a line that starts with % or ! is Python's."""
    try:
        for _ in tokenize.generate_tokens(io.StringIO("\n".join(lines) + "\n").readline):
            pass
    except (tokenize.TokenError, SyntaxError):
        return False
    return True


class Shell:
    """What `get_ipython()` gives. Magics that only change how things are shown do nothing."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note

    def names(self) -> dict[str, Any]:
        """Those that a notebook has without importing them."""
        return {_SHELL: self, "get_ipython": lambda: self, "display": print}

    def system(self, line: str) -> None:
        self._run(_expanded(line), None)

    def getoutput(self, line: str) -> list[str]:
        return self._run(_expanded(line), subprocess.PIPE).splitlines()

    def run_line_magic(self, name: str, line: str) -> None:
        line = _expanded(line)
        if name in ("env", "set_env") and (setting := re.fullmatch(r"(\w+)\s*[= ]\s*(.*)", line)):
            os.environ[setting[1]] = setting[2]
        elif name == "cd":
            os.chdir(os.path.expanduser(line.strip("'\"") or "~"))
            sys.path.insert(0, os.getcwd())
        elif name == "run":
            self._run(f"python {line}", None)
        elif name in _IN_A_SHELL:
            self._run(line if name in ("sx", "system") else f"{name} {line}", None)

    def run_cell_magic(self, name: str, line: str, body: str) -> None:
        if name in _SHELL_CELLS:
            subprocess.run(["bash", "-c", body], check=True)
        elif name == "writefile":
            with open(line.split()[-1], "a" if "-a" in line.split() else "w", encoding="utf-8") as file:
                file.write(body)
        elif name not in ("html", "markdown", "javascript", "js", "latex", "svg"):
            self._note(f"The notebook's %%{name} cells were skipped.")

    def _run(self, line: str, stdout: int | None) -> str:
        if _INSTALLS.match(line):
            self._note("The notebook's installs were skipped, so it ran with the libraries that are installed.")
            return ""
        sys.stdout.flush()
        return subprocess.run(["bash", "-c", line], stdout=stdout, text=True, check=False).stdout or ""


def _expanded(line: str) -> str:
    """`{name}` and `$name` stand for the notebook's variables. What is none of those is left to the shell."""
    variables = vars(sys.modules["__main__"])

    def value(found: re.Match[str]) -> str:
        try:
            return str(eval(found[1] or found[2], variables))
        except Exception:
            return found[0]

    return re.sub(r"(?<!\$)\{([^{}]+)\}|\$(\w+)", value, line)
