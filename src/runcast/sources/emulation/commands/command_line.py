"""What the words after `runcast run` start."""

import ast
import os
import re
import shutil
from codecs import BOM_UTF8
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from runcast.base.errors import RuncastError

_VARIABLE = re.compile(r"[A-Za-z_]\w*=")
_PYTHON = re.compile(r"python[\d.]*")
_SHELL_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")
_SHELLS = ("bash", "sh", "zsh", "dash")
_BATCH_LINE = re.compile(rb"^#SBATCH\b", re.MULTILINE)
_HEAD_BYTES = 2**16


class Command(NamedTuple):
    words: list[str]  # ready to be started
    is_python: bool  # its first process is Python, and is taken for the script itself


def leading_variables(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The VAR=value words at the start, and the rest."""
    variables, rest = {}, list(words)
    if rest[:1] == ["env"] and rest[1:] and _VARIABLE.match(rest[1]):
        del rest[0]
    while rest and _VARIABLE.match(rest[0]) and not os.path.isfile(rest[0]):
        name, _, value = rest.pop(0).partition("=")
        variables[name] = value
    if not rest:
        raise RuncastError("there is no command after the variables. Add one, such as train.py.")
    return variables, rest


def find_command(
    words: Sequence[str], python: str, environment: Mapping[str, str], *, keeps_to_python: bool
) -> Command:
    """A file comes before a program on PATH. With `keeps_to_python`, no console script brings its own Python."""
    first, *args = words
    if os.path.isfile(Path(first, "__main__.py")):
        return Command([python, first, *args], is_python=True)
    is_local = os.path.isfile(first)
    path = first if is_local else shutil.which(first, path=environment["PATH"])
    if path is None:
        raise RuncastError(f"cannot run {first}: there is no such file or program. For a module, use -m.")
    name = os.path.basename(path)
    if _PYTHON.fullmatch(name):
        return Command([os.path.abspath(path), *args], is_python=True)
    if name in _SHELLS and args and os.path.isfile(args[0]):
        return _shell_file([os.path.abspath(path)], args[0], args[1:])
    if name.endswith((".py", ".ipynb")):
        return Command([python, path, *args], is_python=True)
    head = _head_of(path)
    if b"\0" in head and not name.endswith((".pyc", ".pyz", ".zip")):
        return Command([os.path.abspath(path), *args], is_python=False)
    interpreter = interpreter_of(path)
    if not interpreter and (name.endswith(_SHELL_SUFFIXES) or _BATCH_LINE.search(head) or not _reads_as_python(head)):
        interpreter = ["bash"]
    if interpreter and not any(_PYTHON.fullmatch(os.path.basename(word)) for word in interpreter):
        return _shell_file(interpreter, path, args)
    if is_local or keeps_to_python or not interpreter:
        interpreter = [python]
    return Command([*interpreter, path, *args], is_python=True)


def _shell_file(shell: list[str], path: str, args: list[str]) -> Command:
    if reason := why_no_shell_reads(path):
        raise RuncastError(reason)
    return Command([*(["sbatch"] if _BATCH_LINE.search(_head_of(path)) else shell), path, *args], is_python=False)


def why_no_shell_reads(path: str) -> str | None:
    if b"\r" in _head_of(path).partition(b"\n")[0] or b"\r\n" in _head_of(path):
        return f"{path} has Windows line ends, which neither a shell nor Slurm reads. Save it with Unix ones."
    return None


def interpreter_of(path: str) -> list[str]:
    """The words of a file's #! line. A login shell would start with another PATH, so -l is left out."""
    line = _head_of(path).partition(b"\n")[0].removeprefix(BOM_UTF8)
    words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
    return [word for word in words if word not in ("-l", "--login")]


def _head_of(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(_HEAD_BYTES)
    except OSError as error:
        raise RuncastError(f"cannot read {path}: {error.strerror}.") from None


def _reads_as_python(head: bytes) -> bool:
    if b"\0" in head or len(head) == _HEAD_BYTES:
        return True
    try:
        ast.parse(head)
    except SyntaxError:
        return False
    return True
