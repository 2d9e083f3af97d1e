"""Works out a result's `Edits`: how the tuned job differs from the user's, in the user's own paths."""

import difflib
import itertools
import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from autofit.config.document import Document, Keys
from autofit.config.editor import RenderedJob
from autofit.core.edits import CommandEdit, Edits, FileEdit, KeyEdit
from autofit.core.paths import portable
from autofit.core.result import Result
from autofit.store import patch
from autofit.store.config_copies import sha256
from autofit.store.contents import digest
from autofit.store.files import read_text
from autofit.store.folder import ResultFolder
from autofit.store.patch import project_path
from autofit.tuning import adoption
from autofit.tuning.context import Context


def are_current(edits: Edits, rendered: RenderedJob) -> bool:
    """Whether they were worked out for the files as they are today."""
    today = {project_path(path): sha256(rendered.originals[name]) for name, path in rendered.sources.items()}
    today.pop(None, None)
    return today == {file.path: file.sha256 for file in edits.files if file.new_text is None}


def of(context: Context, result: Result, folder: ResultFolder) -> Edits:
    config = result.config
    assert config and result.as_given
    given = result.as_given.candidate
    # Both are written by autofit, so only the knobs make them differ.
    plain = adoption.render(context, result, given, given, None)
    tuned = adoption.render(context, result, given, config.candidate, config.memory_fraction)
    own_paths = {name: str(path) for name, path in plain.sources.items()}
    new_paths = {
        name: _new_path(context, name, text)
        for name, text in tuned.files.items()
        if not _is_in_place(context, name, plain, tuned)
    }
    before = _InPlace(plain, own_paths)
    after = _InPlace(tuned, {name: str(path) for name, path in tuned.sources.items()} | new_paths)
    files = [FileEdit(path=path, new_text=after.text(name)) for name, path in new_paths.items()]
    for name, source in tuned.sources.items():
        if name not in new_paths and (path := project_path(source)):
            original = tuned.originals[name]
            was = before.data(name) if name in plain.files else Document(source, original).data
            keys = list(_differences(was, after.data(name), ()))
            edited = patch.edited(Document(source, original), keys)
            files.append(FileEdit(path=path, keys=keys, sha256=sha256(original), edited_sha256=sha256(edited)))
    is_inside = folder.path.resolve().is_relative_to(Path.cwd())
    edits = Edits(
        working_folder=os.path.relpath(Path.cwd(), folder.path.resolve()) if is_inside else os.getcwd(),
        files=files,
        command=list(_command_edits(before.options, after.options)),
        set_variables={name: value for name, value in after.variables.items() if before.variables.get(name) != value},
        unset_variables=sorted(before.variables.keys() - after.variables.keys()),
    )
    return context.secrets.hide_within(edits)


def _is_in_place(context: Context, name: str, plain: RenderedJob, tuned: RenderedJob) -> bool:
    """A file outside the project, such as accelerate's default config, is not patched. The project gets a copy."""
    source = tuned.sources.get(name)
    if source is None:
        return False
    is_autofits = Path(os.path.abspath(source)).is_relative_to(context.folder.path)
    return (project_path(source) is not None and not is_autofits) or tuned.files[name] == plain.files.get(name)


def _new_path(context: Context, name: str, text: str) -> str:
    """Beside the job's config and named after it, since another job there may need another."""
    job = context.job
    owner = next((path for path in job.config_paths if project_path(path)), Path(Path(job.target).name))
    stem = re.sub(r"[^\w.-]", "_", owner.stem)
    prefixes = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    paths = (owner.with_name(f"{prefix}-{Path(name).name}") for prefix in prefixes)
    return os.path.relpath(next(path for path in paths if not path.exists() or read_text(path) == text))


class _InPlace:
    """A rendered job in which each path of a copy is replaced by where the user has, or would have, that file."""

    def __init__(self, rendered: RenderedJob, paths: Mapping[str, str]) -> None:
        assert rendered.folder
        self._rendered = rendered
        longest_first = sorted(paths, key=len, reverse=True)
        self._paths = {portable(str(rendered.folder / name)): portable(paths[name]) for name in longest_first}
        self.variables = {name: self._moved(value) for name, value in rendered.environment.items()}
        program, *words = rendered.command
        self.options = _by_option([os.path.basename(program), *(portable(self._moved(word)) for word in words)])

    def _moved(self, text: str) -> str:
        for copy, path in self._paths.items():
            text = text.replace(copy, path)
        return text

    def _document(self, name: str) -> Document:
        document = Document(Path(name), self._rendered.files[name])
        for keys, mapping in list(document.mappings()):
            for key, value in mapping.items():
                if isinstance(value, str) and self._moved(value) != value:
                    document.set((*keys, key), self._moved(value))
        return document

    def data(self, name: str) -> object:
        return self._document(name).data

    def text(self, name: str) -> str:
        return self._document(name).text if name in self._rendered.originals else self._rendered.files[name]


def _by_option(words: list[str]) -> list[str]:
    """Each option with its value, and each other word alone."""
    groups: list[list[str]] = []
    for word in words:
        awaits_value = bool(groups) and len(groups[-1]) == 1 and re.fullmatch(r"--?[a-zA-Z][^=]*", groups[-1][0])
        if awaits_value and not re.match(r"--?[a-zA-Z]|.*\.py$", word):
            groups[-1].append(word)
        else:
            groups.append([word])
    return list(map(shlex.join, groups))


def _command_edits(before: list[str], after: list[str]) -> Iterator[CommandEdit]:
    for tag, start, end, new_start, new_end in difflib.SequenceMatcher(None, before, after, False).get_opcodes():
        if tag != "equal":
            following = before[end] if tag == "insert" and end < len(before) else ""
            yield CommandEdit(old=" ".join(before[start:end]), new=" ".join(after[new_start:new_end]), before=following)


def _differences(before: object, after: object, keys: Keys) -> Iterator[KeyEdit]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            if key not in after:
                yield KeyEdit(keys=(*keys, key), is_removed=True, before=digest(before[key]))
            elif key not in before and after[key] is None:
                yield KeyEdit(keys=(*keys, key), before=digest(None))
            else:
                yield from _differences(before.get(key), after[key], (*keys, key))
    elif repr(before) != repr(after):  # 1 is not true, and .nan is .nan
        yield KeyEdit(keys=keys, value=json.loads(json.dumps(after, default=str)), before=digest(before))
