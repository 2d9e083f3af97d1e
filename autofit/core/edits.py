"""What the user would change in their own files and command to have the tuned job without autofit."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class KeyEdit:
    """One key of a config that is set or removed."""

    keys: tuple[str, ...]
    value: Any = None
    is_removed: bool = False
    before: str = ""  # digest of the value that it had


@dataclass(frozen=True, kw_only=True)
class FileEdit:
    """One of the job's configs, or a new one. Paths are from the job's working folder."""

    path: str
    keys: list[KeyEdit] = field(default_factory=list)
    new_text: str | None = None
    sha256: str = ""  # of the file as it was
    edited_sha256: str = ""


@dataclass(frozen=True, kw_only=True)
class Edits:
    working_folder: str  # from the result folder, if that lies in it
    files: list[FileEdit] = field(default_factory=list)
    # What is in no file. Options are as a shell takes them, each with its value.
    added_options: list[str] = field(default_factory=list)
    removed_options: list[str] = field(default_factory=list)
    set_variables: dict[str, str] = field(default_factory=dict)
    unset_variables: list[str] = field(default_factory=list)
