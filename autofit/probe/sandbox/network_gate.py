"""Tells the job's own ranks from servers. Run as a script, it decides each `connect` that `network` filters."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import ipaddress
import json
import os
import select
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

USUAL_HIGH_PORTS = (32768, 60999)
_RECEIVE = 0xC0502100  # SECCOMP_IOCTL_NOTIF_RECV
_SEND = 0xC0182101
_CONTINUE = 1
_LISTENING = "0A"


class Endpoint(NamedTuple):
    """One end of a TCP connection."""

    address: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int

    def __str__(self) -> str:
        return f"[{self.address}]:{self.port}" if self.address.version == 6 else f"{self.address}:{self.port}"

    def is_local(self) -> bool:
        family = socket.AF_INET6 if self.address.version == 6 else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as test:
            test.bind((str(self.address), 0))
            return True
        return self.address.is_link_local  # which cannot be bound without naming its interface


def endpoint(host: str | bytes, port: int) -> Endpoint:
    address = ipaddress.ip_address(host)
    return Endpoint(getattr(address, "ipv4_mapped", None) or address, port)


class Job(NamedTuple):
    """What tells the job's sockets from others. The ports are given only if it has ranks that other launchers started.

    The processes of those ranks cannot be seen, and NCCL connects late, to nodes and interfaces that it has not used
    before. So they are known by their ports: ranks listen where the kernel chooses, and servers on fixed, lower ports.
    """

    pid: int  # of the rank
    variable: str  # NAME=value, which every process of the trial has
    store_ports: list[int]  # of torch's rendezvous
    high_ports: list[int]  # the first and the last that the kernel chooses from

    def owns(self, destination: Endpoint) -> bool:
        if destination.port in self.store_ports:
            return True
        if self.high_ports and self.high_ports[0] <= destination.port <= self.high_ports[1]:
            return True
        if not destination.is_local():
            return False
        for _ in range(3):  # the last look, a new one, and one more since the kernel's table can skip a row
            for near, far in _trial_sockets(self.pid, self.variable):
                is_wildcard = near.address.is_unspecified or destination.address.is_unspecified
                if near == destination or (far is None and is_wildcard and near.port == destination.port):
                    return True
            _trial_sockets.cache_clear()
        return False

    def connections_to_servers(self) -> Iterator[int]:
        """The rank's open ones, such as those that a client keeps in its pool."""
        sockets = {name: (near, far) for name, near, far in _tcp_sockets()}
        listening_ports = {near.port for near, far in sockets.values() if far is None}
        for fd, name in _open_files(self.pid).items():
            near, far = sockets.get(name, (None, None))
            if near and far and near.port not in listening_ports and not self.owns(far):
                with contextlib.suppress(OSError):
                    if os.readlink(f"/proc/{self.pid}/fd/{fd}") == name:  # a thread may have reused the number
                        yield fd


def high_ports() -> list[int]:
    with contextlib.suppress(OSError), open("/proc/sys/net/ipv4/ip_local_port_range") as file:
        return [int(word) for word in file.read().split()]
    return list(USUAL_HIGH_PORTS)


@functools.cache
def _trial_sockets(rank: int, variable: str) -> list[tuple[Endpoint, Endpoint | None]]:
    """Both ends of each TCP socket that a process of the trial has."""
    held = set(_open_files(rank).values())
    with contextlib.suppress(OSError):
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as environment:
                if os.fsencode(variable) in environment.read().split(b"\0"):
                    held.update(_open_files(int(pid)).values())
    return [(near, far) for name, near, far in _tcp_sockets() if name in held]


def _open_files(pid: int) -> dict[int, str]:
    names = {}
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                names[int(fd)] = os.readlink(f"/proc/{pid}/fd/{fd}")
    return names


def _tcp_sockets() -> Iterator[tuple[str, Endpoint, Endpoint | None]]:
    """Each one's name as an open file, its own end, and its far end unless it listens."""

    def parse(text: str) -> Endpoint:
        address, port = text.split(":")
        words = (struct.pack("I", int(address[start : start + 8], 16)) for start in range(0, len(address), 8))
        return endpoint(b"".join(words), int(port, 16))

    for path in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), open(path) as table:
            next(table, None)
            for _, near, far, state, _, _, _, _, _, inode, *_ in map(str.split, table):
                if inode != "0":  # a closed one, of which there may be thousands
                    yield f"socket:[{inode}]", parse(near), None if state == _LISTENING else parse(far)


def _is_tcp(thread: int, fd: int) -> bool:
    return b"TCP" in os.getxattr(f"/proc/{thread}/fd/{fd}", "system.sockprotoname")


def _server(job: Job, thread: int, fd: int, pointer: int) -> str:
    """The server that a waiting `connect` is for, or "" if it may go on. UDP may, since ranks look up host names."""
    try:
        if not _is_tcp(thread, fd):
            return ""
        with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
            raw = os.pread(memory.fileno(), 24, pointer)
        family = struct.unpack_from("H", raw)[0]
        if family not in (socket.AF_INET, socket.AF_INET6):
            return ""
        destination = endpoint(raw[4:8] if family == socket.AF_INET else raw[8:24], int.from_bytes(raw[2:4], "big"))
    except (OSError, OverflowError, ValueError, struct.error):  # Yama hides the memory of the rank's children
        return "unknown:0"
    return "" if job.owns(destination) else str(destination)


def main() -> None:
    rank = socket.socket(fileno=0)
    job = Job(*json.loads(rank.recv(65536)))
    try:
        open(f"/proc/{job.pid}/mem", "rb").close()
        _is_tcp(os.getpid(), rank.fileno())
        rank.send(b"ready")
        listener = socket.recv_fds(rank, 100, 1)[1][0]
    except (OSError, IndexError):
        return
    reported = {""}
    calls = select.poll()
    calls.register(listener, select.POLLIN)
    while os.getppid() == job.pid:
        if calls.poll(100) != [(listener, select.POLLIN)]:  # after a hang-up, older kernels would wait for ever
            continue
        with contextlib.suppress(OSError):  # a signal has ended the call
            call, thread, fd, pointer = struct.unpack_from("QI20xi4xQ", fcntl.ioctl(listener, _RECEIVE, bytes(80)))
            server = _server(job, thread, fd, pointer)
            if server not in reported:
                with contextlib.suppress(OSError):  # the rank has hundreds of reports unread
                    rank.send(server.encode(), socket.MSG_DONTWAIT)
                    reported.add(server)
            error, flags = (-errno.ECONNREFUSED, 0) if server else (0, _CONTINUE)
            fcntl.ioctl(listener, _SEND, struct.pack("QqiI", call, 0, error, flags))


if __name__ == "__main__":
    main()
