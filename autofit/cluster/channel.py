"""JSON messages over TCP, each signed with the job's key. They are not encrypted, and carry no secret."""

from __future__ import annotations

import contextlib
import hmac
import json
import secrets
import socket
from typing import Any

from autofit.cluster.messages import Message
from autofit.core.serial import build, fields_of

HANDSHAKE_SECONDS = 10.0
_NONCE_BYTES = 16
_FIRST_BYTES = 2**20  # until the other end has proved itself
_LARGEST_BYTES = 2**28
# A node that has lost power closes nothing: the kernel finds that out within two minutes.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 9, "TCP_USER_TIMEOUT": 120_000, "TCP_NODELAY": 1}
_KINDS = {kind.__name__: kind for kind in Message.__subclasses__()}


def encode(message: Message) -> bytes:
    return json.dumps([type(message).__name__, message], default=fields_of).encode() + b"\n"


class Channel:
    """One end of a connection. Signatures hold both nonces and a count, so none is replayed, reflected or dropped."""

    def __init__(self, connection: socket.socket, key: bytes, *, leads: bool) -> None:
        self._socket = connection
        self._file = connection.makefile("rb")
        self._leads = leads
        self._sent = self._received = 0
        self._unread = b""
        connection.settimeout(HANDSHAKE_SECONDS)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            with contextlib.suppress(AttributeError, OSError):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        mine = secrets.token_bytes(_NONCE_BYTES)
        try:
            connection.sendall(mine)
            theirs = self._file.read(_NONCE_BYTES)
        except OSError:
            self.close()
            raise
        self._key = hmac.digest(key, mine + theirs if leads else theirs + mine, "sha256")

    def _signature(self, by_leader: bool, count: int, body: bytes) -> bytes:
        return hmac.digest(self._key, b"%d %d " % (by_leader, count) + body, "sha256").hex().encode()

    def send(self, message: Message) -> None:
        self.send_encoded(encode(message))

    def send_encoded(self, body: bytes) -> None:
        self._socket.sendall(self._signature(self._leads, self._sent, body) + b" " + body)
        self._sent += 1

    def receive(self) -> Message | None:
        """None once the other end is gone, or has sent what it could not sign. Only the first has a time limit."""
        try:
            line = self._read_line()
            signature, _, body = line.partition(b" ")
            if not hmac.compare_digest(signature, self._signature(not self._leads, self._received, body)):
                return None
            self._socket.settimeout(None)
        except (OSError, ValueError):  # the second if this end has been closed
            return None
        self._received += 1
        kind, fields = json.loads(body)
        return build(_KINDS[kind], fields)

    def export(self) -> dict[str, Any]:
        """For `restore`, in the program that this process becomes by exec. Nothing may be waiting in `receive`."""
        self._socket.setblocking(False)
        self._socket.set_inheritable(True)
        return {
            "fd": self._socket.fileno(),
            "key": self._key.hex(),
            "leads": self._leads,
            "counts": [self._sent, self._received],
            "unread": (self._file.read() or b"").hex(),
        }

    @classmethod
    def restore(cls, state: dict[str, Any]) -> Channel:
        channel = cls.__new__(cls)
        channel._socket = socket.socket(fileno=state["fd"])
        channel._socket.setblocking(True)
        channel._socket.set_inheritable(False)
        channel._file = channel._socket.makefile("rb")
        channel._key = bytes.fromhex(state["key"])
        channel._leads = state["leads"]
        channel._sent, channel._received = state["counts"]
        channel._unread = bytes.fromhex(state["unread"])
        return channel

    def _read_line(self) -> bytes:
        line, end, self._unread = self._unread.partition(b"\n")
        return line + (end or self._file.readline(_LARGEST_BYTES if self._received else _FIRST_BYTES))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._file.close()
        self._socket.close()
