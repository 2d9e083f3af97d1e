"""Copies the training's stdout and stderr to autofit's, and keeps their end."""

import contextlib
import fcntl
import math
import os
import select
import subprocess
import termios
import threading
import time
import tty

_KEPT_BYTES = 2**20  # the tracebacks of a node's ranks, and what their launcher adds
_PIECE_BYTES = 2**16
_CATCH_UP_SECONDS = 30
_LAST_PIECES = 64  # more than a pipe holds; a process that outlives the launcher may never fall silent


class _Stream:
    """A pipe to one of autofit's streams. Where that is a terminal, the job gets a terminal too."""

    def __init__(self, target: int) -> None:
        self.target = target
        self.is_open = True
        self.tail = bytearray()
        self.written_at = -math.inf
        self._is_copying = False
        self.reader, self.writer = os.openpty() if os.isatty(target) else os.pipe()
        if os.isatty(target):
            tty.setraw(self.writer)  # the real terminal translates the line ends
            self.copy_size()

    def copy_size(self) -> None:
        with contextlib.suppress(OSError):
            fcntl.ioctl(self.reader, termios.TIOCSWINSZ, fcntl.ioctl(self.target, termios.TIOCGWINSZ, bytes(8)))

    def is_behind(self) -> bool:
        poll = select.poll()
        poll.register(self.reader, select.POLLIN)
        return self.is_open and (bool(poll.poll(0)) or self._is_copying)

    def copy(self) -> None:
        """One piece. If autofit's stream has broken, the job's breaks too."""
        piece = b""
        self._is_copying = True
        try:
            rest = piece = os.read(self.reader, _PIECE_BYTES)
            self.written_at = time.monotonic() if piece else self.written_at
            self.tail += piece
            del self.tail[:-_KEPT_BYTES]
            while rest:
                select.select([], [self.target], [])  # it may have been made non-blocking by another process
                with contextlib.suppress(BlockingIOError):
                    rest = rest[os.write(self.target, rest) :]
            self.is_open = bool(piece)
        except ConnectionError:
            self.is_open = False
        except OSError:  # a terminal's end reads as an error. A full disk loses the piece, as it would without autofit
            self.is_open = bool(piece)
        if not self.is_open:
            os.close(self.reader)
        self._is_copying = False


class Output:
    """The streams to start the training with. If autofit's two go to one place they are one, to keep their order."""

    def __init__(self) -> None:
        out = _Stream(1)
        self._streams = [out] if os.path.sameopenfile(1, 2) else [out, _Stream(2)]
        self.stdout = out.writer
        self.stderr = self._streams[-1].writer
        self._stop_reader, self._stop = os.pipe()
        self._threads = [threading.Thread(target=self._relay, args=(one,), daemon=True) for one in self._streams]

    def start(self) -> None:
        """Once the training has its streams."""
        for stream, thread in zip(self._streams, self._threads, strict=True):
            os.close(stream.writer)
            thread.start()

    def _relay(self, stream: _Stream) -> None:
        poll = select.poll()
        poll.register(stream.reader, select.POLLIN)
        poll.register(self._stop_reader, select.POLLIN)
        left = _LAST_PIECES
        while stream.is_open and left and stream.reader in (ready := dict(poll.poll())):
            stream.copy()
            left -= self._stop_reader in ready

    def copy_size(self) -> None:
        for stream in self._streams:
            if stream.is_open:
                stream.copy_size()

    def tails(self, within_seconds: float = math.inf) -> list[bytes]:
        """stderr's comes first. That of a stream which has been silent for longer is empty."""
        since = time.monotonic() - within_seconds
        return [bytes(stream.tail) if stream.written_at > since else b"" for stream in reversed(self._streams)]

    def catch_up(self) -> None:
        """Waits until the tails have what the training has written so far."""
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        while any(stream.is_behind() for stream in self._streams) and time.monotonic() < deadline:
            time.sleep(0.01)

    def drain(self) -> None:
        """Copies all that has been written. Processes that still have a stream keep it, through `cat`."""
        os.write(self._stop, b".")
        for stream, thread in zip(self._streams, self._threads, strict=True):
            thread.join()
            if stream.is_open:
                stream.is_open = False
                subprocess.Popen(["/bin/cat"], stdin=stream.reader, stdout=stream.target, stderr=subprocess.DEVNULL)
