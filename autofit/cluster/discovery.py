"""How the tasks find the leader: it leaves its address and a fresh key in a file that only the job's owner can read."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
import queue
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from autofit.cluster.channel import HANDSHAKE_SECONDS, Channel, Message
from autofit.cluster.identity import TaskIdentity
from autofit.core.errors import NodeError, UsageError
from autofit.core.units import duration, parse_duration
from autofit.hardware import slurm
from autofit.store.folder import write_whole

WAIT_VARIABLE = "AUTOFIT_JOIN_TIMEOUT"
# srun starts all tasks at once, but NFS may hide a new file for a minute. By hand, people take longer.
_SRUN_SECONDS, _BY_HAND_SECONDS = 180, 900
_REMIND_SECONDS = 20
_RETRY_SECONDS = 0.1

Arrival = tuple[Channel, Message]


def _is_loopback(address: str | None) -> bool:
    with contextlib.suppress(ValueError):
        return address == "localhost" or ipaddress.IPv4Address(address).is_loopback
    return False


class LeaderDiscovery:
    def __init__(self, seat: TaskIdentity, folder: Path, environment: Mapping[str, str]) -> None:
        self._seat, self._folder, self._environment = seat, folder, environment
        self._path = folder / f".meeting-{seat.job}"
        usual = _SRUN_SECONDS if seat.by_srun else _BY_HAND_SECONDS
        self._seconds = parse_duration(environment[WAIT_VARIABLE]) if environment.get(WAIT_VARIABLE) else usual
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as own:  # NFS may store another owner than this process's
                self._owner = os.fstat(own.fileno()).st_uid
        except OSError as error:
            raise UsageError(f"cannot write to {folder}: {error.strerror}", self._shared_hint()) from None

    def _shared_hint(self) -> str:
        return "name a folder that all nodes share with --out; the tasks find each other through it."

    def _addresses(self) -> list[str]:
        """The likeliest first. The main address need not be this node's, and its name need not resolve."""
        if _is_loopback(self._seat.address):
            return [str(self._seat.address)]
        node = self._environment.get("SLURMD_NODENAME")
        found = [node and slurm.address_of(node, self._environment), self._seat.address, socket.gethostname()]
        return list(dict.fromkeys(address.strip("[]") for address in found if address))

    def host(self, remind: Callable[[str], None]) -> list[Arrival]:
        """Gives the followers in order, each with its first message."""
        key, addresses = secrets.token_bytes(32), self._addresses()
        everywhere = not _is_loopback(addresses[0])
        both = everywhere and socket.has_dualstack_ipv6()
        listener = socket.create_server(
            ("" if everywhere else addresses[0], 0),
            family=socket.AF_INET6 if both else socket.AF_INET,
            dualstack_ipv6=both,
            backlog=4096,
        )
        arrivals: queue.SimpleQueue[Arrival] = queue.SimpleQueue()
        threading.Thread(target=_admit, args=(listener, key, arrivals), daemon=True).start()
        try:
            invitation = {"addresses": addresses if everywhere else addresses[:1], "port": listener.getsockname()[1]}
            # Two nodes that both take themselves for the first must not write one partial file.
            partial = self._folder / f".{secrets.token_hex(8)}"
            write_whole(partial, json.dumps({**invitation, "key": key.hex()}), mode=0o600)
            partial.replace(self._path)
            return self._gather(arrivals, remind)
        finally:
            self._path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def _gather(self, arrivals: queue.SimpleQueue[Arrival], remind: Callable[[str], None]) -> list[Arrival]:
        seated: dict[int, Arrival] = {}
        started, reminded = time.monotonic(), False
        while missing := [index for index in range(1, self._seat.count) if index not in seated]:
            waited = time.monotonic() - started
            who = f"task {missing[0]}" + f" and {len(missing) - 1} more" * (len(missing) > 1)
            if waited > self._seconds:
                raise self._absence(f"{who} of {self._seat.count} did not join within {duration(self._seconds)}")
            if waited > _REMIND_SECONDS and not reminded:
                remind(f"waiting for {who} to join, through {self._folder}")
                reminded = True
            with contextlib.suppress(queue.Empty):
                channel, hello = arrivals.get(timeout=0.5)
                index = missing[0] if hello["index"] is None else hello["index"]
                if index not in missing:
                    raise UsageError(f"two nodes have the rank {index}", "give each node its own.")
                with contextlib.suppress(OSError):
                    channel.send("welcome", index=index)
                    seated[index] = channel, hello
        return [seated[index] for index in sorted(seated)]

    def _absence(self, what: str) -> UsageError:
        start = "" if self._seat.by_srun else "start it on every node with the same main address and port, and "
        cause = f"{what}; perhaps not all nodes see {os.path.abspath(self._folder)}"
        return UsageError(cause, f"{start}{self._shared_hint()} {WAIT_VARIABLE} sets the wait.")

    def join(self, **hello: Any) -> tuple[Channel, int]:
        """Gives this task's index too. The file may be one that a killed leader left, so it is read again and again."""
        deadline, seen = time.monotonic() + self._seconds, None
        while time.monotonic() < deadline:
            seen = self._invitation() or seen
            for address in seen["addresses"] if seen else ():
                with contextlib.suppress(OSError):
                    assert seen
                    connection = socket.create_connection((address, seen["port"]), HANDSHAKE_SECONDS)
                    channel = Channel(connection, bytes.fromhex(seen["key"]), leads=False)
                    channel.send("hello", index=self._seat.index, **hello)
                    if welcome := channel.receive():
                        return channel, welcome["index"]
                    channel.close()
            time.sleep(_RETRY_SECONDS)
        if seen:
            where = f"{' or '.join(seen['addresses'])}, port {seen['port']}"
            raise NodeError(f"the first node does not answer at {where}", "let the nodes reach each other's ports.")
        raise self._absence(f"the first node did not appear within {duration(self._seconds)}")

    def _invitation(self) -> Message | None:
        with contextlib.suppress(OSError, ValueError):
            os.listdir(self._folder)  # NFS remembers that a file was missing until its folder is read again
            with self._path.open("rb") as file:
                if os.fstat(file.fileno()).st_uid == self._owner:
                    invitation: Message = json.load(file)
                    return invitation
        return None


def _admit(listener: socket.socket, key: bytes, arrivals: queue.SimpleQueue[Arrival]) -> None:
    """A thread for each caller, so that a silent stranger holds nobody up."""

    def check(connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            channel = Channel(connection, key, leads=True)
            if hello := channel.receive():
                arrivals.put((channel, hello))
            else:
                channel.close()

    with contextlib.suppress(OSError):  # the listener has been closed
        while True:
            threading.Thread(target=check, args=(listener.accept()[0],), daemon=True).start()
