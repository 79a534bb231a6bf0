"""What remains without namespaces: the script works in a copy of its folder, and Python refuses it all the rest."""

import os
import socket
import sys
from itertools import takewhile
from pathlib import Path
from typing import Any

from runcast.sources.emulation.isolation.folder_copy import copy_folder
from runcast.sources.emulation.isolation.landlock import forbid_writes
from runcast.sources.emulation.isolation.request import (
    Ending,
    IsolationRequest,
    environment_behind_gateway,
    run_command,
)

WEAK_VARIABLE = "RUNCAST_WEAK_ISOLATION"
_REFUSED_FILE = "refused-hosts.txt"
_SHARED_VALUES = "/dev/shm/pym-"  # how multiprocessing names its temporary files
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Python's audit events that change an entry of a folder, with the places of each path and of its folder's descriptor.
_ENTRY_EVENTS = {
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.symlink": [(1, 2)],
    "os.link": [(0, 2), (1, 3)],
}
# Those that change the file at their first argument, through any link.
_FILE_EVENTS = ("os.chmod", "os.chown", "os.chflags", "os.utime", "os.truncate", "os.setxattr", "os.removexattr")
_PROGRAM_EVENTS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")


def run_in_copy(request: IsolationRequest) -> Ending:
    from runcast.sources.emulation.isolation.hub_gateway import HubGateway

    scratch = Path(request.scratch)
    environment, refused = dict(os.environ), []
    if not request.allow_network:
        listener = socket.create_server(("127.0.0.1", 0))
        environment = environment_behind_gateway(listener.getsockname()[1])
        refused = HubGateway(listener).refused
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    hub_home = Path(os.environ.get("HF_HOME") or caches / "huggingface")
    environment |= {
        WEAK_VARIABLE: "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        "HF_HUB_CACHE": _copy_with_links(Path(os.environ.get("HF_HUB_CACHE") or hub_home / "hub"), scratch / "hub"),
        "HF_DATASETS_CACHE": str(scratch / "datasets"),
    }
    (scratch / _REFUSED_FILE).touch()
    status = run_command(request, environment, _copy_with_links(Path.cwd(), scratch / "project"))
    return Ending(status, [*(scratch / _REFUSED_FILE).read_text(encoding="utf-8").splitlines(), *refused])


def _copy_with_links(source: Path, target: Path) -> str:
    if source.is_dir():
        for path in copy_folder(source, target):
            (target / path).symlink_to(source.absolute() / path)
    return str(target)


def guard_process(scratch: Path, *, allow_network: bool) -> None:
    """Called in the script's process. It cannot be undone."""
    programs_are_held = forbid_writes(outside=[str(scratch), "/dev"])
    sys.addaudithook(_Guard(scratch, allow_network, programs_are_held).hear)


class _Guard:
    def __init__(self, scratch: Path, allow_network: bool, programs_are_held: bool) -> None:
        self._scratch, self._allow_network, self._programs_are_held = scratch, allow_network, programs_are_held
        self._gateway = os.environ.get("HF_ENDPOINT", "").removeprefix("http://")

    def hear(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            self._open(args[0], flags=args[2])
        elif event in _FILE_EVENTS:
            self._change(args[0])
        elif event == "sqlite3.connect" and "mode=ro" not in str(args[0]):
            self._change(os.fsdecode(args[0]).removeprefix("file:"))
        elif event in _ENTRY_EVENTS:
            for path_at, descriptor_at in _ENTRY_EVENTS[event]:
                self._change_entry(event, os.fsdecode(args[path_at]), args[descriptor_at])
        elif event == "shutil.rmtree":  # it goes on by descriptors, which say nothing of where they are
            self._change(args[0])
        elif event in ("socket.connect", "socket.sendto", "socket.sendmsg") and args[1] is not None:
            self._reach(args[1])
        elif event == "socket.getaddrinfo" and args[1]:
            self._reach(args[:2])
        elif event in _PROGRAM_EVENTS and not self._programs_are_held and not self._is_guarded_python(event, args):
            raise PermissionError("runcast starts no program here, since it could not keep it from writing")

    def _is_guarded_python(self, event: str, args: tuple[Any, ...]) -> bool:
        """Whether it starts this Python again, in a way that brings it here."""
        if event == "os.system" or os.fsdecode(args[0]) != sys.executable:
            return False
        environment = os.environ if args[-1] is None else args[-1]
        flags = takewhile(lambda word: word.startswith("-"), map(os.fsdecode, args[1][1:]))
        reads_variables = not any(set(flag) & set("EIS") for flag in flags)
        has_start_up = str(environment.get("PYTHONPATH", "")).startswith(str(self._scratch))
        return reads_variables and has_start_up and WEAK_VARIABLE in environment

    def _open(self, path: Any, flags: int) -> None:
        if isinstance(path, int) or not flags & _WRITING:
            return
        if flags & os.O_TRUNC and os.path.islink(path) and self._is_own(os.path.dirname(path) or "."):
            os.unlink(path)  # it leads to a file that was too large to copy, and its contents are not wanted
        self._change(path)

    def _change_entry(self, event: str, path: str, folder_descriptor: int) -> None:
        if folder_descriptor >= 0 and not os.path.isabs(path):
            return
        if event == "os.mkdir" and os.path.lexists(path):
            return  # it fails by itself, with the error that callers expect
        if not path.startswith(_SHARED_VALUES) and not self._is_own(os.path.dirname(path.rstrip("/")) or "."):
            raise _refusal(path)

    def _change(self, path: Any) -> None:
        if not isinstance(path, int) and not self._is_own(path):
            raise _refusal(path)

    def _is_own(self, path: Any) -> bool:
        if os.fsdecode(path) in (os.devnull, "/dev/stdout", "/dev/stderr") or os.fsdecode(path).startswith(
            _SHARED_VALUES
        ):
            return True
        return Path(os.path.realpath(os.fsdecode(path))).is_relative_to(self._scratch)

    def _reach(self, address: Any) -> None:
        if self._allow_network:
            return
        is_local_socket = not isinstance(address, tuple)
        host = os.fsdecode(address) if is_local_socket else f"{os.fsdecode(address[0] or '')}:{address[1]}"
        if host == self._gateway or (is_local_socket and "\0" not in host and self._is_own(host)):
            return
        with (self._scratch / _REFUSED_FILE).open("a", encoding="utf-8") as refused:
            print(host, file=refused)
        raise ConnectionRefusedError(f"runcast keeps the script from reaching {host}")


def _refusal(path: Any) -> PermissionError:
    return PermissionError(f"under weak isolation, a script can write only in its working folder, and not to {path}")
