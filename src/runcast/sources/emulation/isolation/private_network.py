"""A network that ends at the script's own processes, and knows whom they tried to reach."""

import ctypes
import fcntl
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_SET_INTERFACE_FLAGS, _UP = 0x8914, 0x1
_NEW_ROUTE, _REQUEST_AND_CREATE = 24, 0x401
_LOCAL_TABLE, _STATIC, _HOST_SCOPE, _LOCAL_ROUTE, _OUTPUT_INTERFACE = 255, 4, 254, 2, 4
_ATTACH_FILTER = 26
_IP_HEADER_BYTES, _ICMP_HEADER_BYTES, _UDP_HEADER_BYTES, _DNS_HEADER_BYTES = 20, 8, 8, 12
_RESET, _UNREACHABLE, _DNS_PORT = 0x04, 3, 53


class Refusals(NamedTuple):
    """Raw sockets, in which the kernel's own answers to the script pile up until they are read."""

    tcp: socket.socket
    icmp: socket.socket

    def hosts(self) -> list[str]:
        """Each name that was looked up, and each address and port that was tried."""
        found = [*map(_unreachable_host, _packets(self.icmp)), *map(_reset_host, _packets(self.tcp))]
        return list(dict.fromkeys(filter(None, found)))


def close_network() -> Refusals:
    """In a new network namespace, make every address this machine's own, so that a connection fails at once."""
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sh22x", b"lo", _UP))
    route = struct.pack("=8BI", socket.AF_INET, 0, 0, 0, _LOCAL_TABLE, _STATIC, _HOST_SCOPE, _LOCAL_ROUTE, 0)
    route += struct.pack("=HHI", 8, _OUTPUT_INTERFACE, socket.if_nametoindex("lo"))
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(struct.pack("=IHHII", 16 + len(route), _NEW_ROUTE, _REQUEST_AND_CREATE, 1, 0) + route)
    tcp = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP)
    _keep_refused_connections(tcp)
    return Refusals(tcp, socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP))


def _keep_refused_connections(raw: socket.socket) -> None:
    """Only the answer to a refused connection has the sequence number 0. Downloads would crowd those answers out."""
    load_word, jump_if_equal, keep_bytes = 0x20, 0x15, 0x06
    program = [
        (load_word, 0, 0, _IP_HEADER_BYTES + 4),
        (jump_if_equal, 0, 1, 0),
        (keep_bytes, 0, 0, 64),
        (keep_bytes, 0, 0, 0),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    raw.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, struct.pack("HP", len(program), ctypes.addressof(code)))


def _packets(raw: socket.socket) -> Iterator[bytes]:
    with suppress(BlockingIOError):
        while True:
            yield raw.recv(1024, socket.MSG_DONTWAIT)


def _reset_host(packet: bytes) -> str | None:
    segment = packet[_IP_HEADER_BYTES:]
    if not segment[13] & _RESET:
        return None
    return _host_at(packet[12:16], int.from_bytes(segment[:2]))


def _unreachable_host(packet: bytes) -> str | None:
    """The answer quotes the datagram that nobody took."""
    if packet[_IP_HEADER_BYTES] != _UNREACHABLE:
        return None
    quoted = packet[_IP_HEADER_BYTES + _ICMP_HEADER_BYTES :]
    datagram = quoted[_IP_HEADER_BYTES:]
    port = int.from_bytes(datagram[2:4])
    if port != _DNS_PORT:
        return _host_at(quoted[16:20], port)
    name = _name_asked(datagram[_UDP_HEADER_BYTES + _DNS_HEADER_BYTES :])
    own_name = socket.gethostname()
    if name.endswith(".arpa") or name == own_name or name.startswith(f"{own_name}."):
        return None  # libraries look this machine up, to name it in their logs
    return name


def _name_asked(question: bytes) -> str:
    labels = []
    while question and (length := question[0]):
        labels.append(question[1 : 1 + length].decode("ascii", "replace"))
        question = question[1 + length :]
    return ".".join(labels)


def _host_at(packed_address: bytes, port: int) -> str:
    """A name in /etc/hosts is never looked up, so it is found from its address."""
    address = socket.inet_ntoa(packed_address)
    with suppress(OSError):
        for line in Path("/etc/hosts").read_text(errors="replace").splitlines():
            words = line.partition("#")[0].split()
            if len(words) > 1 and words[0] == address:
                return f"{address}:{port} ({words[1]})"
    return f"{address}:{port}"
