"""What os.scandir gives for a folder whose entries lie on both sides of the shadow."""

from __future__ import annotations

import contextlib
import itertools
import os


class DirEntry:
    """An os.DirEntry that asks the redirected `os` about itself."""

    def __init__(self, name: str | bytes, path: str | bytes, full_path: str) -> None:
        self.name = name
        self.path = path
        self._full_path = full_path

    def __fspath__(self) -> str | bytes:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._full_path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._full_path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._full_path) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self._full_path)

    def is_junction(self) -> bool:
        return False


class Entries(itertools.chain[DirEntry], contextlib.AbstractContextManager["Entries"]):
    """An iterator that can be closed, and used in `with`."""

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        list(self)  # a closed one gives no more
