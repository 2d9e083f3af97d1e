"""Gives the shadow's paths to libraries that open their files in C, C++ or Rust."""

from __future__ import annotations

import functools
import os
import posix
import stat
from types import ModuleType
from typing import Any
from urllib.parse import parse_qs, quote, unquote

from ..patching import Original, after_import, around, around_builtin, lookup
from .shadow import Shadow

# By module: the function, the position and keyword of its path, and what it does with it. For "mode", the next
# argument says which.
_CALLS = {
    "torch": [("save", 1, "f", "w"), ("load", 0, "f", "r"), ("serialization.save", 1, "f", "w")],
    "torch.jit._script": [("RecursiveScriptModule.save", 1, "f", "w")],
    "safetensors": [("serialize_file", 1, "filename", "w"), ("safe_open", 0, "filename", "r")],
    "tokenizers": [
        ("Tokenizer.save", 1, "path", "w"),
        ("Tokenizer.from_file", 0, "path", "r"),
        ("models.Model.save", 1, "folder", "w"),
    ],
    "sentencepiece": [("SentencePieceProcessor.LoadFromFile", 1, "arg", "r")],
    "pyarrow": [
        ("memory_map", 0, "path", "mode"),
        ("OSFile", 0, "path", "mode"),
        ("create_memory_map", 0, "path", "w"),
    ],
    "pyarrow.parquet": [
        ("ParquetWriter.__init__", 1, "where", "w"),
        ("ParquetFile.__init__", 1, "source", "r"),
        ("read_table", 0, "source", "r"),
    ],
    "h5py": [("File.__init__", 1, "name", "mode")],
    "cv2": [("imwrite", 0, "filename", "w"), ("imread", 0, "filename", "r")],
    "ctypes": [("CDLL.__init__", 1, "name", "library")],
    "subprocess": [("Popen.__init__", 10, "cwd", "r")],
}


def install(shadow: Shadow) -> None:
    for module, calls in _CALLS.items():
        for call in calls:
            after_import(module, functools.partial(_redirect, shadow, *call))
    connect = functools.partial(_connect, shadow)
    after_import("sqlite3.dbapi2", lambda module: around_builtin(module, "connect", connect))


def _in_shadow(shadow: Shadow, path: object, mode: str) -> object:
    if not isinstance(path, (str, os.PathLike)) or not (name := os.fsdecode(path)) or "://" in name:
        return path
    if mode == "library" and "/" not in name:
        return path
    entry = shadow.find(name)
    if mode in ("r", "rb", "library"):
        is_real = not (entry.mode or entry.hidden) and posix.access(name, os.F_OK)
        return path if is_real else shadow.to_read(entry)
    try:
        return shadow.to_change(entry, keeps_content=not mode.startswith("w"))
    except OSError as failure:
        failure.filename = name
        raise


def _redirect(shadow: Shadow, name: str, position: int, keyword: str, use: str, module: ModuleType) -> None:
    def call(original: Original, /, *args: Any, **kwargs: Any) -> object:
        mode = use
        if use == "mode":
            mode = args[position + 1] if len(args) > position + 1 else kwargs.get("mode") or "r"
        if len(args) > position:
            args = (*args[:position], _in_shadow(shadow, args[position], mode), *args[position + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = _in_shadow(shadow, kwargs[keyword], mode)
        return original(*args, **kwargs)

    is_static_method = "." in name and position == 0
    if is_static_method or isinstance(lookup(module, name), type):
        around_builtin(module, name, call)
    else:
        around(module, name, optional=module.__name__ == "torch.jit._script")(call)  # PYTORCH_JIT=0 empties it


def _connect(shadow: Shadow, original: Original, database: str, *args: Any, **kwargs: Any) -> object:
    name = os.fsdecode(database)
    query = ""
    is_uri = name.startswith("file:") and kwargs.get("uri")
    if is_uri:
        name, _, query = name.removeprefix("file:").removeprefix("//localhost").partition("?")
        name = unquote(name)
    options = parse_qs(query)
    if name in ("", ":memory:") or options.get("mode") == ["memory"]:
        return original(database, *args, **kwargs)
    entry = shadow.find(name)
    journals = [shadow.find(entry.path + ending) for ending in ("-wal", "-journal")]
    journals = [journal for journal in journals if stat.S_ISREG(shadow.kind(journal))]
    only_reads = options.get("mode") == ["ro"] or "immutable" in options
    if (only_reads and not journals) or (shadow.kind(entry) and not os.access(entry.path, os.W_OK)):
        real_path = shadow.to_read(entry)
    else:
        for journal in journals:  # they hold a part of the database
            shadow.to_change(journal, needs_access=False)
        real_path = shadow.to_change(entry)
    if is_uri:
        real_path = f"file:{quote(real_path)}?{query}"
    return original(real_path, *args, **kwargs)
