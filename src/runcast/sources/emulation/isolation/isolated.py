"""runcast's own side of isolation: a scratch folder, and one command that can change nothing else."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Self

import runcast
from runcast.base.errors import RuncastError
from runcast.sources.emulation.isolation.request import Ending, IsolationRequest
from runcast.sources.emulation.isolation.scratch import remove_scratch

_START_KEEPER = "from runcast.sources.emulation.isolation.keeper import main; main()"


def own_python(code: str) -> list[str]:
    """The words that run runcast's own code, whatever Python's variables have been set to for the script."""
    return [sys.executable, "-I", "-S", "-c", f"import sys; sys.path[:] = {_own_path()!r}; {code}"]


def _own_path() -> list[str]:
    """The standard library comes first, so that no file beside the caller's program takes a module's place."""
    package_folder = str(Path(runcast.__file__).parents[1])
    standard = [sysconfig.get_path("stdlib"), os.path.join(sysconfig.get_path("platstdlib"), "lib-dynload")]
    return [*standard, *(each for each in sys.path if os.path.abspath(each) != os.getcwd()), package_folder]


class Isolation:
    """`scratch` can be read until the `with` block ends."""

    def __init__(self, *, allow_network: bool, allow_weak_isolation: bool) -> None:
        self._allow_network, self._allow_weak_isolation = allow_network, allow_weak_isolation
        self._keeper: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.scratch = Path(tempfile.mkdtemp(prefix="runcast-")).resolve()
        self._lifeline, self._lifeline_end = os.pipe()
        return self

    def __exit__(self, *_: object) -> None:
        os.write(self._lifeline_end, b".")  # closing is not enough if the caller has forked meanwhile
        os.close(self._lifeline_end)
        os.close(self._lifeline)
        if self._keeper:
            self._keeper.wait()
        remove_scratch(str(self.scratch))

    def run(self, command: list[str], environment: dict[str, str], paths: Iterable[str], stdout: int | None) -> Ending:
        """`paths` are words that may name where the command writes, such as its arguments."""
        reading, writing = os.pipe()
        request = IsolationRequest(
            command=command,
            scratch=str(self.scratch),
            work_folders=_work_folders(paths),
            allow_network=self._allow_network,
            allow_weak_isolation=self._allow_weak_isolation,
            lifeline=self._lifeline,
            answer=writing,
        )
        with open(reading) as answer:
            try:
                self._keeper = subprocess.Popen(
                    [*own_python(_START_KEEPER), json.dumps(asdict(request))],
                    env=environment,
                    stdout=stdout,
                    pass_fds=(self._lifeline, writing),
                    start_new_session=True,
                )
            finally:
                os.close(writing)
            text = answer.read()
        if not text:
            raise RuncastError("the process that isolates the script ended before the script did.")
        ending = Ending(**json.loads(text))
        if ending.status is None:
            raise RuncastError(
                f"the script was not started, since it cannot be isolated here ({ending.not_isolated_because}). "
                "runcast needs Linux 5.13 or newer with user namespaces, which containers and Ubuntu often switch off. "
                "--allow-weak-isolation runs the script in a copy of this folder instead. Native code and other "
                "programs can then reach the network, and may change files elsewhere."
            )
        return ending


def _work_folders(paths: Iterable[str]) -> list[str]:
    """The working folder, then the nearest folder that exists for each usual place and each path."""
    usual = ["~", "/tmp", "/var/tmp", os.environ.get("HF_HOME", "~/.cache"), os.environ.get("HF_HUB_CACHE", "~")]
    folders = [os.getcwd()]
    for word in (*usual, *paths):
        with suppress(OSError, ValueError):
            path = Path(os.path.realpath(os.path.expanduser(word.rpartition("=")[2])))
            folders.append(str(next(each for each in (path, *path.parents) if each.is_dir())))
    return list(dict.fromkeys(folders))
