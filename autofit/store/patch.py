"""`autofit show --diff`: a result's edits, made on the user's files as they are today, as a patch."""

import difflib
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from autofit.config.document import Document
from autofit.config.reading import read_text
from autofit.core.edits import CommandEdit, Edits, FileEdit, KeyEdit
from autofit.core.errors import UsageError
from autofit.store.config_copies import sha256
from autofit.store.contents import digest

_AGAIN = "run `autofit tune` with the job as it is now, and then this command again."


@dataclass(frozen=True, kw_only=True)
class Patch:
    diff: str
    remarks: list[str]  # what the diff cannot do


def project_path(path: Path) -> str | None:
    """From the working folder. None for a file that is neither in that nor in its git repository."""
    here = Path.cwd()
    top = next((folder for folder in (here, *here.parents) if os.path.lexists(folder / ".git")), here)
    real = Path(os.path.realpath(path))
    return os.path.relpath(real) if real.is_relative_to(top) else None


def edited(document: Document, keys: Sequence[KeyEdit]) -> str:
    for edit in keys:
        if edit.is_removed:
            document.remove(edit.keys)
        else:
            document.set(edit.keys, edit.value)
    return document.text


def make(edits: Edits, result_folder: Path) -> Patch:
    home = (result_folder / edits.working_folder).resolve()
    changed = {}
    for file in edits.files:
        path = Path(os.path.normpath(home / file.path))
        if (file.keys or file.new_text is not None) and (texts := _texts(file, path))[0] != texts[1]:
            changed[path] = texts
    # git apply takes the paths from the folder in which it runs, and none that leads out of that.
    base = Path.cwd()
    if not all(path.is_relative_to(base) for path in changed):
        base = Path(os.path.commonpath([home, *changed]))
    diff = "".join(line for path, texts in changed.items() for line in _lines(str(path.relative_to(base)), *texts))
    remarks = [*_warnings(edits, home, changed), *_not_in_files(edits)]
    if base != Path.cwd():
        remarks.insert(0, f"Apply this in {base}")
    if not changed:
        remarks.insert(0, "No file needs a change.")
    return Patch(diff=diff, remarks=remarks)


def _warnings(edits: Edits, home: Path, changed: Mapping[Path, tuple[str | None, str]]) -> Iterator[str]:
    for file in edits.files:
        before, after = changed.get(Path(os.path.normpath(home / file.path)), (None, ""))
        if before is not None and sha256(before) != file.sha256:
            yield f"{file.path} has changed since. `autofit tune --no-tune` tells whether these values still hold."
        if file.new_text is not None and (names := re.findall(r"\$\{\w+\}", after)):
            yield f"{file.path} has {', '.join(dict.fromkeys(names))}. Where that stands for a secret, put it in."


def _texts(file: FileEdit, path: Path) -> tuple[str | None, str]:
    """Before and after. None for a file that is not there yet."""
    if file.new_text is not None:
        before = read_text(path) if os.path.lexists(path) else None
        if before not in (None, file.new_text):
            raise UsageError(f"the patch would add {path}, which now exists with other contents", _AGAIN)
        return before, file.new_text
    document = Document(path, read_text(path))
    for edit in file.keys:
        if digest(document.get(edit.keys)) not in (edit.before, digest(edit.value)):
            raise UsageError(f"{path} has had another {'.'.join(edit.keys)} since it was tuned", _AGAIN)
    return document.original, edited(document, file.keys)


def _label(name: str) -> str:
    """As git writes it: in C's quotes if it must, and with a tab after a name that has a space."""
    if re.search(r'["\\\x00-\x1f]', name):
        return '"' + re.sub(r'["\\\x00-\x1f]', lambda found: f"\\{ord(found[0]):03o}", name) + '"'
    return f"{name}\t" if " " in name else name


def _lines(name: str, before: str | None, after: str) -> Iterator[str]:
    old, new = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in (before or "", after))  # to git, only \n ends a line
    source = "/dev/null" if before is None else _label(f"a/{name}")
    for line in difflib.unified_diff(old, new, source, _label(f"b/{name}")):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def _in_words(edit: CommandEdit) -> str:
    if edit.old:
        return (
            f"in the command, replace `{edit.old}` by `{edit.new}`"
            if edit.new
            else f"in the command, drop `{edit.old}`"
        )
    return f"in the command, put `{edit.new}` " + (f"before `{edit.before}`" if edit.before else "at the end")


def _not_in_files(edits: Edits) -> Iterator[str]:
    steps = list(map(_in_words, edits.command))
    steps += [f"export {name}={shlex.quote(value)}" for name, value in edits.set_variables.items()]
    steps += [f"unset {name}" for name in edits.unset_variables]
    if steps:
        yield "Not in any file, and needed to train as vetted without autofit:"
        yield from (f"  {step}" for step in steps)
