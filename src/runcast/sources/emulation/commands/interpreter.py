"""The Python in which a script runs: runcast's own, or the one that `--python` names."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from runcast.base.errors import RuncastError

_OLDEST_PYTHON, _OLDEST_TORCH = (3, 10), (2, 9)
_ASKING_SECONDS = 30
# torch is not imported, which would take seconds.
_QUESTIONS = """
import json, sys, sysconfig
torch = None
if sys.version_info >= (3, 4):
    from importlib.util import find_spec
    sys.path[:] = filter(None, sys.path)
    torch = getattr(find_spec("torch"), "origin", None)
print("\\n" + json.dumps([sys.executable, sysconfig.get_path("purelib"), torch, sys.version_info[:2]]))
"""


class Interpreter(NamedTuple):
    executable: str
    site_packages: str
    torch_file: str | None


def own_interpreter() -> Interpreter:
    return Interpreter(sys.executable, sysconfig.get_path("purelib"), getattr(find_spec("torch"), "origin", None))


def find_interpreter(given: str) -> Interpreter:
    """`given` is an executable, its name on PATH, or an environment's folder."""
    path = os.path.expanduser(given)
    executable = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    if executable is None:
        raise RuncastError(
            f"python is {given}, which is no program. Give an environment's Python, as .venv/bin/python."
        )
    try:
        done = subprocess.run(
            [executable, "-c", _QUESTIONS], stdin=subprocess.DEVNULL, capture_output=True, timeout=_ASKING_SECONDS
        )
        executable, site_packages, torch_file, version = json.loads(done.stdout.splitlines()[-1])
    except (OSError, ValueError, TypeError, IndexError, subprocess.TimeoutExpired):
        raise RuncastError(f"python is {given}, which does not answer as a Python does.") from None
    if tuple(version) < _OLDEST_PYTHON:
        raise RuncastError(f"{given} is Python {_dotted(version)}. A script needs {_dotted(_OLDEST_PYTHON)} or newer.")
    if torch_file is None:
        raise RuncastError(f"{given} has no torch. Install the script's libraries there; torch's CPU build will do.")
    if reason := why_torch_is_too_old(given, torch_file):
        raise RuncastError(reason)
    return Interpreter(executable, site_packages, torch_file)


def why_torch_is_too_old(python: str, torch_file: str) -> str | None:
    if (release := _torch_release(Path(torch_file))) and release < _OLDEST_TORCH:
        return f"{python} has torch {_dotted(release)}. A script needs {_dotted(_OLDEST_TORCH)} or newer."
    return None


def _torch_release(torch_file: Path) -> tuple[int, ...]:
    files = (each for each in (torch_file.with_name("version.py"), torch_file) if each.is_file())
    text = "".join(each.read_text(encoding="utf-8") for each in files)
    found = re.search(r"""^__version__ = ['"](\d+)\.(\d+)""", text, re.MULTILINE)
    return tuple(map(int, found.groups())) if found else ()


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
