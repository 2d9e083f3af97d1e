"""A trial's log, of bounded size."""

import contextlib
import os
import re

_LEAST_LIMIT_BYTES = 2**15
_LIMIT_BYTES = 4 * 2**20


class CappedLog:
    """Grows as the job prints. At the limit it drops its middle. It never fails, since the job would then block."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        disk = os.fstatvfs(fd)  # on a small one, leave room for the records and the result
        self._limit_bytes = max(_LEAST_LIMIT_BYTES, min(_LIMIT_BYTES, disk.f_bavail * disk.f_frsize // 16))
        self._text = bytearray()
        self._stored = 0  # bytes of the text that the file has
        self._head_bytes: int | None = None
        self._printed_bytes = 0

    def drain(self, pipe: int) -> None:
        while chunk := os.read(pipe, 2**16):
            self._text += chunk
            self._printed_bytes += len(chunk)
            with contextlib.suppress(OSError):
                if len(self._text) > self._limit_bytes:
                    self._cut()
                self._stored += os.pwrite(self._fd, memoryview(self._text)[self._stored :], self._stored)

    def _cut(self) -> None:
        part = self._limit_bytes // 4
        if self._head_bytes is None:
            self._head_bytes = self._boundary(part)
        head = self._text[: self._head_bytes]
        tail = self._text[self._boundary(len(self._text) - part) :]
        cut = self._printed_bytes - len(head) - len(tail)
        self._text = head + f"\n[autofit cut {cut:,} bytes from this log here]\n".encode() + tail
        self._stored = min(self._stored, len(head))
        os.ftruncate(self._fd, self._stored)

    def _boundary(self, start: int) -> int:
        """The next end of a line, or of a word: half a secret would not be recognised and struck out."""
        window = bytes(self._text[start : start + self._limit_bytes // 8])
        found = re.search(rb"[\r\n]", window) or re.search(rb"\s", window)
        return start + found.end() if found else start
