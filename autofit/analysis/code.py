"""The script and the project's modules that it imports, as text. They are read, and never run."""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from autofit.config.reading import LARGEST_BYTES

_Node = TypeVar("_Node", bound=ast.AST)


class Source:
    """One Python file."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.text = ""
        with contextlib.suppress(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
            self.text = file.read(LARGEST_BYTES)

    @functools.cached_property
    def tree(self) -> ast.Module:
        """Empty if this interpreter cannot parse it."""
        with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the user's escapes
            return ast.parse(self.text)
        return ast.Module([], [])

    def where(self, line: int) -> str:
        return f"{os.path.relpath(self.path)}:{line}"


class Code:
    """A job's Python files."""

    def __init__(self, paths: Iterable[str | Path], read: dict[str, Source] | None = None) -> None:
        self._read = {} if read is None else read
        wanted = dict.fromkeys(os.path.abspath(path) for path in paths if not str(path).endswith((".yaml", ".yml")))
        self._read.update({path: Source(path) for path in wanted if path not in self._read and os.path.isfile(path)})
        self.sources = [self._read[path] for path in wanted if path in self._read]
        self.text = "\n".join(source.text for source in self.sources)

    def and_also(self, paths: Iterable[str]) -> Code:
        return Code([*(source.path for source in self.sources), *paths], self._read)

    def nodes(self, kind: type[_Node]) -> list[_Node]:
        return [node for source in self.sources for node in nodes_in(source.tree, kind)]


def nodes_in(tree: ast.AST, kind: type[_Node]) -> list[_Node]:
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def text_of(node: ast.AST) -> str:
    try:
        return ast.unparse(node)
    except RecursionError:  # an expression of hundreds of terms
        return ""
