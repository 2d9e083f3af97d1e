"""An editable copy of a job's command, environment and files, and what it becomes when it is written."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from autofit.config import access
from autofit.config.access import Access
from autofit.config.argv import Argv
from autofit.config.diagnostics import Diagnostic
from autofit.config.document import Document
from autofit.config.installed import Installed
from autofit.config.reading import parse, read_text
from autofit.config.refs import SettingRef
from autofit.config.setting_roles import in_files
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
    sources: dict[str, Path] = field(default_factory=dict)  # where that text is, as the job names it
    inputs: tuple[Path, ...] = ()  # every config that the job names
    private: tuple[str, ...] = ()  # the files that hold a secret
    access: dict[str, Access] = field(default_factory=dict)  # to each file; the owner's alone if it is not listed
    variables: tuple[str, ...] = ()  # that the script takes its settings from


@dataclass(kw_only=True)
class JobEditor:
    """An editable copy of a job's command, environment and files."""

    options: Argv  # the launcher's
    arguments: Argv  # the script's
    target: str  # the script, the module or the subcommand
    environment: dict[str, str]
    join: Callable[[list[str], list[str]], list[str]]  # makes the whole command from the options and arguments
    installed: Installed
    texts: dict[Path, str]  # shared between editors: a file that the user edits during the search is not read again
    folder: Path | None  # None while only reading
    beside: Sequence[str] = ()  # what the script looks for in its config's folder, though no setting names it

    def __post_init__(self) -> None:
        self.diagnostics: list[Diagnostic] = []
        self.variables: list[str] = []  # that run.sh must set
        self.documents: dict[Path, Document] = {}  # by absolute path
        self.unreadable: list[Document] = []  # the empty ones that stand in for such files
        self._names: dict[str, Document] = {}
        self._links: dict[str, Path] = {}
        self._added: dict[str, str] = {}

    def export(self, **values: str | None) -> None:
        """Sets each variable whose value is not None, in run.sh too."""
        stated = {name: value for name, value in values.items() if value is not None}
        self.environment.update(stated)
        self.variables += stated

    def _parse(self, shown: Path) -> tuple[Document | None, list[Diagnostic]]:
        absolute = Path(os.path.abspath(shown))
        try:
            if absolute not in self.texts:
                self.texts[absolute] = read_text(shown)
        except UsageError as error:
            return None, [Diagnostic(str(error), error.hint)]
        return parse(shown, self.texts[absolute])

    def can_read(self, path: str) -> bool:
        return not self._parse(Path(os.path.expanduser(path)))[1]

    def read(self, path: str | Path) -> Document:
        """An empty document stands in for a file that cannot be read, so that the job's other faults are found too."""
        shown = Path(os.path.expanduser(path))
        absolute = Path(os.path.abspath(shown))
        if absolute not in self.documents:
            document, faults = self._parse(shown)
            self.diagnostics += faults
            self.documents[absolute] = document or Document(shown, "{}")
            if document is None:
                self.unreadable.append(self.documents[absolute])
        return self.documents[absolute]

    def follow(self, ref: SettingRef) -> Document:
        """The file that `ref` names. From here on the ref names the written copy."""
        value = str(ref.get())
        copies = (document for name, document in self._names.items() if self._shown(name) == value)
        document = next(copies, None) or self.read(value)
        self.attach(document, ref)
        return document

    def attach(self, document: Document, ref: SettingRef) -> None:
        if self.folder is None:
            return
        name = next((name for name, known in self._names.items() if known is document), None)
        if name is None:
            name, links = _placement(document, self.beside)
            while name in self._names or any(self._links.get(link, to) != to for link, to in links.items()):
                name = f"other/{name}"
                links = {f"other/{link}": to for link, to in links.items()}
            self._names[name] = document
            self._links.update(links)
        ref.set(self._shown(name))

    def add_file(self, name: str, text: str, ref: SettingRef) -> None:
        """Adds a file that is neither YAML nor JSON, and makes `ref` name it."""
        while name in self._names or name in self._links:
            name = f"_{name}"
        self._added[name] = text
        ref.set(self._shown(name))

    def _shown(self, name: str) -> str:
        assert self.folder
        path = self.folder / name
        return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else str(path)

    def finish(self) -> RenderedJob:
        command = self.join(self.options.words, self.arguments.words)
        # A file that was read on the way and then replaced, such as a DeepSpeed config after a move to FSDP.
        mentions = [*command, *self.environment.values(), *strings([file.data for file in self._names.values()])]
        names = {name: file for name, file in self._names.items() if self._shown(name) in "\0".join(mentions)}
        taken = {path for name in names for path in (Path(name), *Path(name).parents)}
        return RenderedJob(
            command=command,
            environment=self.environment,
            folder=self.folder,
            files={name: document.text for name, document in names.items()} | self._added,
            links={link: to for link, to in self._links.items() if Path(link) not in taken},
            originals={name: document.original for name, document in names.items()},
            sources={name: document.path for name, document in names.items() if document.original},
            inputs=tuple(self.documents),
            access=self._access(names),
            variables=tuple(self.variables),
        )

    def _access(self, names: dict[str, Document]) -> dict[str, Access]:
        if self.folder is None:
            return {}
        copies = {document: access.of_copy(path, self.folder) for path, document in self.documents.items()}
        generated = access.of_generated(copies.values())  # its values may come from any of the job's files
        own = {name: copies.get(document, generated) for name, document in names.items()}
        return own | dict.fromkeys(self._added, generated)


def strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from strings(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from strings(item)


def mentioned_paths(value: object) -> set[str]:
    """What settings might name on disk. Hydra's `defaults` name files without their suffix, and folders by a key."""
    found = {text for text in strings(value) if 0 < len(text) < 1000 and "\0" not in text}
    defaults = value.get("defaults") if isinstance(value, dict) else value
    groups = [item for item in defaults if isinstance(item, dict)] if isinstance(defaults, list) else []
    return found | {f"{text}.yaml" for text in found} | {str(key) for group in groups for key in group}


def _placement(document: Document, beside: Sequence[str]) -> tuple[str, dict[str, Path]]:
    """The copy's name, and links beside it for a script that takes relative paths from its config's folder."""
    if not document.original:
        return document.path.name, {}
    home = Path(os.path.abspath(document.path)).parent
    outputs = {setting.value for setting in in_files([document]) if setting.is_output}  # there only after a training
    relative = [Path(os.path.normpath(text)) for text in {*mentioned_paths(document.data), *beside} - outputs]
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
