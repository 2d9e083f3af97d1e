"""How the tasks find the leader: it leaves its address and a fresh key in a file that only the job's owner can read."""

import contextlib
import dataclasses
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

from autofit.cluster.channel import HANDSHAKE_SECONDS, Channel
from autofit.cluster.identity import TaskIdentity
from autofit.cluster.leader import Member
from autofit.cluster.messages import Hello, Welcome
from autofit.core.errors import NodeError, UsageError
from autofit.core.units import duration, parse_duration
from autofit.hardware import slurm
from autofit.store.files import FULL, write_whole

WAIT_VARIABLE = "AUTOFIT_JOIN_TIMEOUT"
_SRUN_SECONDS = 180  # srun starts all tasks at once, but NFS may hide a new file for a minute
_BY_HAND_SECONDS = 900
_REMIND_SECONDS = 20
_RETRY_SECONDS = 0.1
_ROOM_BYTES = 64 * 1024
_SHARED_HINT = "name a folder that all nodes share with --out; the tasks find each other through it."

Arrivals = queue.SimpleQueue[tuple[Channel, Hello]]


@dataclasses.dataclass(frozen=True)
class _Invitation:
    addresses: list[str]
    port: int
    key: str  # in hex


def _is_loopback(address: str | None) -> bool:
    with contextlib.suppress(ValueError):
        return address == "localhost" or ipaddress.IPv4Address(address).is_loopback
    return False


class LeaderDiscovery:
    """The leader calls `host` and each follower `join`."""

    def __init__(self, identity: TaskIdentity, folder: Path, environment: Mapping[str, str]) -> None:
        self._identity = identity
        self._folder = folder
        self._environment = environment
        self._paths = [folder / f".meeting-{identity.job}"]
        self._seconds: float = _SRUN_SECONDS if identity.by_srun else _BY_HAND_SECONDS
        if wait := environment.get(WAIT_VARIABLE):
            self._seconds = parse_duration(wait)
        self._owner = os.getuid()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as own:  # NFS may store another owner than this process's
                self._owner = os.fstat(own.fileno()).st_uid
                os.posix_fallocate(own.fileno(), 0, _ROOM_BYTES)
        except OSError as error:
            if error.errno not in FULL:
                raise UsageError(f"cannot write to {folder}: {error.strerror}", _SHARED_HINT) from None
            # On a full disk a stored result can still train, and a home folder is usually shared too.
            self._paths.append(Path(environment.get("HOME") or "~").expanduser() / f".autofit-meeting-{identity.job}")

    def _addresses(self) -> list[str]:
        """The likeliest first. The main address need not be this node's, and its name need not resolve."""
        if _is_loopback(self._identity.address):
            return [str(self._identity.address)]
        node = self._environment.get("SLURMD_NODENAME")
        by_slurm = slurm.address_of(node, self._environment) if node else None
        found = [by_slurm, self._identity.address, socket.gethostname()]
        return list(dict.fromkeys(address.strip("[]") for address in found if address))

    def host(self, remind: Callable[[str], None]) -> list[Member]:
        key = secrets.token_bytes(32)
        addresses = self._addresses()
        if _is_loopback(addresses[0]):
            addresses = addresses[:1]
            listener = socket.create_server((addresses[0], 0), backlog=4096)
        elif socket.has_dualstack_ipv6():
            listener = socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
        else:
            listener = socket.create_server(("", 0), backlog=4096)
        arrivals = Arrivals()
        threading.Thread(target=_admit, args=(listener, key, arrivals), daemon=True).start()
        try:
            self._invite(_Invitation(addresses, listener.getsockname()[1], key.hex()))
            return self._gather(arrivals, remind)
        finally:
            for path in self._paths:
                with contextlib.suppress(OSError):
                    path.unlink()
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def _invite(self, invitation: _Invitation) -> None:
        causes = []
        for path in self._paths:
            # Two nodes that both take themselves for the first must not write one partial file.
            partial = path.with_name(f".{secrets.token_hex(8)}")
            try:
                path.unlink(missing_ok=True)  # a killed leader's would hide the one in the next place
                write_whole(partial, json.dumps(dataclasses.asdict(invitation)), mode=0o600)
                partial.replace(path)
                return
            except OSError as error:
                causes.append(f"{path.parent}: {error.strerror}")
        raise UsageError(f"cannot write to {', or to '.join(causes)}", _SHARED_HINT)

    def _gather(self, arrivals: Arrivals, remind: Callable[[str], None]) -> list[Member]:
        members: dict[int, Member] = {}
        started = time.monotonic()
        has_reminded = False
        while missing := [index for index in range(1, self._identity.count) if index not in members]:
            waited = time.monotonic() - started
            who = f"task {missing[0]} and {len(missing) - 1} more" if len(missing) > 1 else f"task {missing[0]}"
            if waited > self._seconds:
                raise self._absence(f"{who} of {self._identity.count} did not join within {duration(self._seconds)}")
            if waited > _REMIND_SECONDS and not has_reminded:
                remind(f"waiting for {who} to join, through {self._folder}")
                has_reminded = True
            with contextlib.suppress(queue.Empty, OSError):
                channel, hello = arrivals.get(timeout=0.5)
                index = missing[0] if hello.index is None else hello.index
                if index not in missing:
                    raise UsageError(f"two nodes have the rank {index}", "give each node its own.")
                channel.send(Welcome(index=index))
                members[index] = Member(index, channel, hello)
        return [members[index] for index in sorted(members)]

    def _absence(self, what: str) -> UsageError:
        start = "" if self._identity.by_srun else "start it on every node with the same main address and port, and "
        cause = f"{what}; perhaps not all nodes see {os.path.abspath(self._folder)}"
        return UsageError(cause, f"{start}{_SHARED_HINT} {WAIT_VARIABLE} sets the wait.")

    def join(self, hello: Hello) -> tuple[Channel, int]:
        """Gives this task's index too. The file may be one that a killed leader left, so it is read again and again."""
        deadline = time.monotonic() + self._seconds
        invitation = _Invitation([], 0, "")
        while time.monotonic() < deadline:
            invitation = self._invitation() or invitation
            for address in invitation.addresses:
                with contextlib.suppress(OSError):
                    connection = socket.create_connection((address, invitation.port), HANDSHAKE_SECONDS)
                    channel = Channel(connection, bytes.fromhex(invitation.key), leads=False)
                    channel.send(dataclasses.replace(hello, index=self._identity.index))
                    if isinstance(answer := channel.receive(), Welcome):
                        return channel, answer.index
                    channel.close()
            time.sleep(_RETRY_SECONDS)
        if invitation.addresses:
            where = f"{' or '.join(invitation.addresses)}, port {invitation.port}"
            raise NodeError(f"the first node does not answer at {where}", "let the nodes reach each other's ports.")
        raise self._absence(f"the first node did not appear within {duration(self._seconds)}")

    def _invitation(self) -> _Invitation | None:
        for path in self._paths:
            with contextlib.suppress(OSError, ValueError):
                os.listdir(path.parent)  # NFS remembers that a file was missing until its folder is read again
                with path.open("rb") as file:
                    if os.fstat(file.fileno()).st_uid == self._owner:
                        return _Invitation(**json.load(file))
        return None


def _admit(listener: socket.socket, key: bytes, arrivals: Arrivals) -> None:
    """A thread for each caller, so that a silent stranger holds nobody up."""

    def check(connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            channel = Channel(connection, key, leads=True)
            if isinstance(hello := channel.receive(), Hello):
                arrivals.put((channel, hello))
            else:
                channel.close()

    with contextlib.suppress(OSError):  # the listener has been closed
        while True:
            threading.Thread(target=check, args=(listener.accept()[0],), daemon=True).start()
