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
class CommandEdit:
    """Words of the command, as a shell takes them, and those that take their place. Either may be empty."""

    old: str
    new: str
    before: str = ""  # the word in front of which new ones go, unless that is the end


@dataclass(frozen=True, kw_only=True)
class Edits:
    """A result's `edits`, from which `autofit show --diff` makes its patch."""

    working_folder: str  # from the result folder, if that lies in it
    files: list[FileEdit] = field(default_factory=list)
    command: list[CommandEdit] = field(default_factory=list)
    set_variables: dict[str, str] = field(default_factory=dict)
    unset_variables: list[str] = field(default_factory=list)
