"""Running a command in Linux namespaces of its own: for its files, its network and its processes.

The keeper stays outside. Its child makes the namespaces, and that one's child is their first process, which starts the
command. When the first process ends, the kernel ends all the others.
"""

import json
import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from runcast.sources.emulation.isolation import syscalls
from runcast.sources.emulation.isolation.overlay import enter_overlay
from runcast.sources.emulation.isolation.private_network import Refusals, close_network
from runcast.sources.emulation.isolation.request import (
    Ending,
    IsolationRequest,
    environment_behind_gateway,
    run_command,
)

_DROP_CAPABILITY, _ADMINISTER_SYSTEM = 24, 21
_MESSAGE_BYTES = 2**16


class NotIsolated(Exception):
    """The kernel refused, and the command was not started."""


def run_in_namespaces(request: IsolationRequest) -> Ending:
    if sys.platform != "linux":
        raise NotIsolated("only Linux has the namespaces for it")
    channel, inner_channel = socket.socketpair(type=socket.SOCK_SEQPACKET)
    child = os.fork()
    if child == 0:
        channel.close()
        os.close(request.answer)
        _live_and_exit(_make_namespaces, request, inner_channel)
    inner_channel.close()
    try:
        _receive(channel)
        _map_users(child)
        _send(channel, {})
        _, sockets = _receive(channel)
        if request.allow_network:
            return Ending(_status_from(channel))
        from runcast.sources.emulation.isolation.hub_gateway import (
            HubGateway,  # the command need not wait for this import
        )

        listener, *raw_sockets = sockets
        gateway = HubGateway(listener)
        status = _status_from(channel)
        return Ending(status, [*Refusals(*raw_sockets).hosts(), *gateway.refused])
    finally:
        channel.close()
        os.waitpid(child, 0)


def _live_and_exit(
    work: Callable[[IsolationRequest, socket.socket], None], request: IsolationRequest, channel: socket.socket
) -> NoReturn:
    """A forked process must never return into the keeper's code."""
    try:
        work(request, channel)
    except Exception as error:
        _send(channel, {"refused": str(error)})
    finally:
        os._exit(0)


def _make_namespaces(request: IsolationRequest, channel: socket.socket) -> None:
    kinds = syscalls.NEW_USERS | syscalls.NEW_MOUNTS | syscalls.NEW_PROCESSES | syscalls.NEW_IPC
    kinds |= syscalls.NEW_HOST_NAME
    if not request.allow_network:
        kinds |= syscalls.NEW_NETWORK
    syscalls.call("unshare", kinds)
    _send(channel, {})
    _receive(channel)
    first_process = os.fork()
    if first_process == 0:
        _live_and_exit(_start_command, request, channel)
    os.waitpid(first_process, 0)


def _start_command(request: IsolationRequest, channel: socket.socket) -> None:
    environment = dict(os.environ)
    sockets: list[socket.socket] = []
    if not request.allow_network:
        refusals = close_network()
        listener = socket.create_server(("127.0.0.1", 0))
        environment = environment_behind_gateway(listener.getsockname()[1])
        sockets = [listener, *refusals]
    enter_overlay(Path(request.scratch), [Path(each) for each in request.work_folders])
    syscalls.call("prctl", _DROP_CAPABILITY, _ADMINISTER_SYSTEM, 0, 0, 0)  # or root could make a mount writable again
    _send(channel, {}, *sockets)
    _send(channel, {"status": run_command(request, environment)})


def _map_users(process: int) -> None:
    """Everyone keeps their number. Only root may name other users than itself, and so change their files."""
    folder = Path(f"/proc/{process}")
    try:
        for name, own_id in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
            ranges = [line.split() for line in Path("/proc/self", name).read_text().splitlines()]
            try:
                (folder / name).write_text("".join(f"{first} {first} {count}\n" for first, _, count in ranges))
            except PermissionError:
                with suppress(PermissionError):
                    (folder / "setgroups").write_text("deny")
                (folder / name).write_text(f"{own_id} {own_id} 1\n")
    except OSError as error:
        raise NotIsolated(f"mapping users: {error.strerror}") from None


def _send(channel: socket.socket, message: dict[str, Any], *sockets: socket.socket) -> None:
    socket.send_fds(channel, [json.dumps(message).encode()], [each.fileno() for each in sockets])


def _receive(channel: socket.socket) -> tuple[dict[str, Any], list[socket.socket]]:
    data, descriptors, _, _ = socket.recv_fds(channel, _MESSAGE_BYTES, maxfds=3)
    message = json.loads(data) if data else {"refused": "a process that sets it up was ended"}
    if "refused" in message:
        raise NotIsolated(message["refused"])
    return message, [socket.socket(fileno=each) for each in descriptors]


def _status_from(channel: socket.socket) -> int:
    """By now the command may have started, so no failure may lead to a second, weaker try."""
    try:
        return int(_receive(channel)[0]["status"])
    except NotIsolated:
        return -9
