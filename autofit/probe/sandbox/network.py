"""Cuts a rank off from every server, and leaves it the job's other ranks.

A seccomp filter hands each `connect` of the rank and its later children to `network_gate`, which runs as a process of
its own because the caller may hold the GIL. Where the kernel cannot do that, an audit hook refuses Python's.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import json
import os
import socket
import struct
import subprocess
import sys
from typing import Any

from ..config import CONFIG_VARIABLE
from ..patching import lookup
from . import network_gate
from .network_gate import Job

# The machine's code in a filter, and its numbers for the system calls `seccomp` and `connect`.
_MACHINES = {"x86_64": (0xC000003E, 317, 42), "aarch64": (0xC00000B7, 277, 203)}
_PR_SET_NO_NEW_PRIVS = 38
_PR_SET_PTRACER = 0x59616D61
_SET_MODE_FILTER = 1
_FLAGS = 1 | 4 | 8 | 16  # TSYNC for all threads, SPEC_ALLOW to keep their speed, NEW_LISTENER, TSYNC_ESRCH
_WAIT_KILLABLE = 32  # from Linux 5.19: a signal does not interrupt a call that the gate is deciding
_START_SECONDS = 30

_is_cut = False
_gaps: list[str] = []
_refused: list[str] = []
_gates: dict[int, tuple[subprocess.Popen[bytes], socket.socket]] = {}  # by the rank's pid, so a fork reads no report


def cut(has_other_tasks: bool = False) -> None:
    """From now on this process, its threads and its later children reach no server.

    The processes of other tasks are out of sight, so their ranks are known only by their ports.
    """
    global _is_cut
    if _is_cut:
        return
    _is_cut = True
    libc = ctypes.PyDLL(None, use_errno=True)  # keeps the GIL, which is needed to hand the filter to the gate
    job = _describe_job(libc, has_other_tasks)
    try:
        _start_gate(libc, job)
    except OSError:
        _gaps.append("connections by compiled code and by other programs")
        sys.addaudithook(functools.partial(_refuse_in_python, job))
    if job.high_ports:
        _gaps.append(f"connections to ports from {job.high_ports[0]} up")
    for fd in job.connections_to_servers():
        libc.shutdown(fd, socket.SHUT_RDWR)  # not closed, since its owner will close that number


def refused() -> list[str]:
    """Each "address:port" that was refused, in order and once."""
    if gate := _gates.get(os.getpid()):
        with contextlib.suppress(OSError):
            while report := gate[1].recv(100):
                _refused.append(report.decode())
    return list(dict.fromkeys(_refused))


def cannot_stop() -> str:
    """What still gets through after `cut`, or "" if the kernel refuses all."""
    return ", or ".join(_gaps)


def _describe_job(libc: ctypes.CDLL, has_other_tasks: bool) -> Job:
    libc.getenv.restype = ctypes.c_char_p

    def variable(name: str) -> str:  # through os.environ, it would be recorded as a read of the job's
        return os.fsdecode(libc.getenv(name.encode()) or b"")

    def number(name: str) -> int:
        return int(variable(name)) if variable(name).isdecimal() else 0

    store_ports = [number("MASTER_PORT")]
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d and c10d.is_initialized():  # a script may give the port as an argument instead
        store = c10d._get_default_store()
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        store_ports.append(lookup(store, "port"))
    job = Job(os.getpid(), f"{CONFIG_VARIABLE}={variable(CONFIG_VARIABLE)}", [], [])
    if has_other_tasks:
        return job._replace(store_ports=store_ports, high_ports=network_gate.high_ports())
    return job


def _start_gate(libc: ctypes.CDLL, job: Job) -> None:
    if sys.platform != "linux" or os.uname().machine not in _MACHINES:
        raise OSError(errno.ENOSYS, "no filter for this machine")
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with theirs:
        theirs.setblocking(True)  # whatever default timeout the job has set
        command = [sys.executable, "-I", "-S", network_gate.__file__]
        gate = subprocess.Popen(command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, start_new_session=True)
    try:
        libc.prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (gate.pid, 0, 0, 0)))  # Yama lets no child read its parent
        ours.settimeout(_START_SECONDS)
        ours.send(json.dumps(job).encode())
        if not ours.recv(100):  # a filter cannot be taken back, so the gate first shows that it can work
            raise OSError(errno.EPERM, "the gate cannot see this process")
        listener = _install_filter(libc)
        socket.send_fds(ours, [b"listener"], [listener])
    except OSError:
        ours.close()
        gate.kill()
        gate.wait()
        raise
    os.close(listener)
    ours.setblocking(False)
    _gates[os.getpid()] = (gate, ours)


def _install_filter(libc: ctypes.CDLL) -> int:
    """Gives the file from which the waiting calls are read."""
    machine, seccomp, connect = _MACHINES[os.uname().machine]
    steps = [
        (0x20, 0, 0, 4),  # load the machine
        (0x15, 0, 3, machine),  # if it is another, go to the last step
        (0x20, 0, 0, 0),  # load the call's number
        (0x15, 0, 1, connect),  # likewise
        (0x06, 0, 0, 0x7FC00000),  # ask the gate
        (0x06, 0, 0, 0x7FFF0000),  # allow
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    for flags in (_FLAGS | _WAIT_KILLABLE, _FLAGS):
        arguments = (*map(ctypes.c_long, (seccomp, _SET_MODE_FILTER, flags)), program)
        listener: int = libc.syscall(*arguments)
        if listener < 0 and ctypes.get_errno() == errno.EACCES:  # without CAP_SYS_ADMIN, first give up setuid programs
            libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
            listener = libc.syscall(*arguments)
        if listener >= 0:
            return listener
    raise OSError(ctypes.get_errno(), "the kernel refuses the filter")


def _refuse_in_python(job: Job, event: str, arguments: tuple[Any, ...]) -> None:
    if event != "socket.connect":
        return
    client, address = arguments
    if client.family in (socket.AF_INET, socket.AF_INET6) and client.type == socket.SOCK_STREAM:
        found = socket.getaddrinfo(address[0] or None, address[1], client.family)[0][4]
        destination = network_gate.endpoint(str(found[0]), int(found[1]))
        if not job.owns(destination):
            _refused.append(str(destination))
            raise ConnectionRefusedError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
