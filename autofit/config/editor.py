"""An editable copy of a job's command, environment and files, and what it becomes when it is written."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autofit.config import access
from autofit.config.access import Access
from autofit.config.argv import Argv
from autofit.config.diagnostics import Diagnostic
from autofit.config.document import Document
from autofit.config.installed import Installed
from autofit.config.reading import parse, read_text
from autofit.config.refs import SettingRef
from autofit.core.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class RenderedJob:
    """A job that is ready to run from its own working folder, once its files are on disk."""

    command: list[str]
    environment: dict[str, str]
    folder: Path | None = None
    files: dict[str, str] = field(default_factory=dict)  # by path within the folder
    links: dict[str, Path] = field(default_factory=dict)
    originals: dict[str, str] = field(default_factory=dict)  # the text that each file was made from
    access: dict[str, Access] = field(default_factory=dict)  # to each file; the owner's alone if it is not listed
    variables: tuple[str, ...] = ()  # that the script takes its settings from


class JobEditor:
    def __init__(
        self,
        *,
        options: Argv,
        arguments: Argv,
        target: str,
        environment: dict[str, str],
        join: Callable[[list[str], list[str]], list[str]],
        installed: Installed,
        texts: dict[Path, str],
        folder: Path | None,
    ) -> None:
        self.options = options  # the launcher's
        self.arguments = arguments  # the script's
        self.target = target  # the script, the module or the subcommand
        self.environment = environment
        self._join = join  # the whole command from those two
        self.installed = installed
        self._texts = texts  # shared between drafts: a file that the user edits during the search is not read again
        self.folder = folder  # None while only reading
        self.diagnostics: list[Diagnostic] = []
        self.variables: list[str] = []
        self._documents: dict[Path, Document] = {}
        self._unreadable: list[Document] = []
        self._names: dict[str, Document] = {}
        self._links: dict[str, Path] = {}
        self._added: dict[str, str] = {}

    @property
    def documents(self) -> list[Document]:
        return list(self._documents.values())

    def _parse(self, shown: Path) -> tuple[Document | None, list[Diagnostic]]:
        absolute = Path(os.path.abspath(shown))
        try:
            if absolute not in self._texts:
                self._texts[absolute] = read_text(shown)
        except UsageError as error:
            return None, [Diagnostic(str(error), error.hint)]
        return parse(shown, self._texts[absolute])

    def can_read(self, path: str) -> bool:
        return not self._parse(Path(os.path.expanduser(path)))[1]

    def read(self, path: str | Path) -> Document:
        """An empty document stands in for a file that cannot be read, so that the job's other faults are found too."""
        shown = Path(os.path.expanduser(path))
        absolute = Path(os.path.abspath(shown))
        if absolute not in self._documents:
            document, faults = self._parse(shown)
            self.diagnostics += faults
            self._documents[absolute] = document or Document(shown, "{}")
            self._unreadable += [] if document else [self._documents[absolute]]
        return self._documents[absolute]

    def was_read(self, document: Document) -> bool:
        return document not in self._unreadable

    def follow(self, place: SettingRef) -> Document:
        """The file that `place` names. From here on the place names the written copy."""
        value = str(place.get())
        written = (document for name, document in self._names.items() if self._shown(name) == value)
        document = next(written, None) or self.read(value)
        self.attach(document, place)
        return document

    def attach(self, document: Document, place: SettingRef) -> None:
        if self.folder is None:
            return
        name = next((name for name, known in self._names.items() if known is document), None)
        if name is None:
            name, links = _placement(document)
            while name in self._names or any(self._links.get(link, to) != to for link, to in links.items()):
                name, links = f"other/{name}", {f"other/{link}": to for link, to in links.items()}
            self._names[name] = document
            self._links.update(links)
        place.set(self._shown(name))

    def add_file(self, name: str, text: str, place: SettingRef) -> None:
        """One that is neither YAML nor JSON."""
        while name in self._names or name in self._links:
            name = f"_{name}"
        self._added[name] = text
        place.set(self._shown(name))

    def _shown(self, name: str) -> str:
        assert self.folder
        path = self.folder / name
        return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)

    def finish(self) -> RenderedJob:
        command = self._join(self.options.words, self.arguments.words)
        # A file that was read on the way and then replaced, such as a DeepSpeed config after a move to FSDP.
        mentions = "\0".join([*command, *self.environment.values(), *(str(d.data) for d in self._names.values())])
        names = {
            name: d for name, d in self._names.items() if self._shown(name) in mentions or _escapes(self._shown(name))
        }
        return RenderedJob(
            command=command,
            environment=self.environment,
            folder=self.folder,
            files={name: document.text for name, document in names.items()} | self._added,
            links={
                link: to for link, to in self._links.items() if not any(Path(n).is_relative_to(link) for n in names)
            },
            originals={name: document.original for name, document in names.items()},
            access=self._access(names),
            variables=tuple(self.variables),
        )

    def _access(self, names: dict[str, Document]) -> dict[str, Access]:
        if self.folder is None:
            return {}
        copies = {document: access.of_copy(path, self.folder) for path, document in self._documents.items()}
        generated = access.of_generated(copies.values())  # its values may come from any of the job's files
        own = {name: copies.get(document, generated) for name, document in names.items()}
        return own | dict.fromkeys(self._added, generated)


def _escapes(text: str) -> bool:
    return repr(text)[1:-1] != text


def strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings(item)


def mentioned_paths(value: Any) -> set[str]:
    """What settings might name on disk. Hydra's `defaults` name files without their suffix, and folders by a key."""
    found = {text for text in strings(value) if 0 < len(text) < 1000 and "\0" not in text}
    defaults = value.get("defaults") if isinstance(value, dict) else value
    groups = [item for item in defaults if isinstance(item, dict)] if isinstance(defaults, list) else []
    return found | {f"{text}.yaml" for text in found} | {str(key) for group in groups for key in group}


def _placement(document: Document) -> tuple[str, dict[str, Path]]:
    """The copy's name, and links beside it for a script that takes relative paths from its config's folder."""
    if not document.original:
        return document.path.name, {}
    home = Path(os.path.abspath(document.path)).parent
    relative = [Path(os.path.normpath(text)) for text in mentioned_paths(document.data)]
    relative = [path for path in relative if not path.is_absolute() and os.path.exists(home / path)]
    depth = min(max((path.parts.count("..") for path in relative), default=0), len(home.parts) - 1)
    top = home.parents[depth - 1] if depth else home
    links = {}
    for path in relative:
        steps = path.parts[: path.parts.count("..") + 1]
        to = Path(os.path.normpath(home.joinpath(*steps)))
        if home.is_relative_to(to) and len(path.parts) > len(steps):  # back down through the config's own folder
            to = Path(os.path.normpath(home / path))
        if to.is_relative_to(top) and not home.is_relative_to(to):
            links[str(to.relative_to(top))] = to
    return str((home / document.path.name).relative_to(top)), links
