"""The folders outside the working folder that a job names, which its container must be given."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from autofit.config.argv import canonical, is_flag
from autofit.config.document import Document
from autofit.config.editor import strings
from autofit.config.reading import read_text
from autofit.config.setting_roles import Setting, in_files
from autofit.core.errors import UsageError

# The host's would hide the image's own.
_OF_THE_SYSTEM = re.compile(r"/(opt|var|var/lib|run)?|/(bin|sbin|lib\w*|usr|etc|proc|sys|dev|boot)(/.*)?")
_SEPARATORS = re.compile(r'[,:"\\]')  # in the lists of mounts
_ENVIRONMENT_VALUE = re.compile(r"\$\{oc\.env:(\w+)(?:,([^}]*))?\}")  # OmegaConf's
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_INDEX = "dataset_info.json"  # in which LLaMA-Factory looks its data files up
_MOST_CONFIGS = 64
_MOST_ENTRIES = 1000  # of a folder, which are checked for links


class Binds:
    """`inputs` are bound if they exist when the job starts. `outputs` are made."""

    def __init__(self, given: Sequence[str]) -> None:
        """`given` are the user's, each FOLDER or FOLDER:INSIDE[:FLAGS]."""
        if found := _SEPARATORS.search(os.getcwd()):
            raise UsageError(f"{os.getcwd()} cannot be bound, because of its {found[0]}", "work in another folder.")
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        self.mounts: list[str] = []  # that get another path inside
        self._seen = [os.getcwd()]  # in the container, with no further bind
        self._configs: set[Path] = set()
        for bind in given:
            if not (found := re.fullmatch(r'([^:"\\]+)(:(/[^:]*)(:[\w+-]+)?)?', bind)):
                raise UsageError(f"--bind cannot be {bind!r}", "give a folder, or two as in /data/corpus:/corpus:ro.")
            folder = os.path.abspath(os.path.expanduser(found[1]))
            if found[2]:
                self.mounts.append(folder + found[2])
                self._seen.append(found[3])
            else:
                self.inputs.append(folder)

    def unwritable(self) -> Iterator[str]:
        """The outputs that cannot be made here, such as those that are meant as paths within the image."""
        for folder in map(Path, self.outputs):
            if not os.access(next(filter(os.path.exists, (folder, *folder.parents))), os.W_OK):
                yield str(folder)

    def add_command(self, words: Sequence[str]) -> None:
        for before, word in itertools.pairwise(["", *words]):
            if re.fullmatch(r"-\w*c", before):  # a shell's text
                pieces = re.findall(r"""(?:"[^"]*"|'[^']*'|[^\s;&|<>()"'])+""", word)
                self.add_command([re.sub("""["']""", "", piece) for piece in pieces])
            elif setting := re.fullmatch(r"([-+]*[\w.-]+)=(.*)", word):
                self.add(Setting(canonical(setting[1]).lower(), setting[2]))
            elif not is_flag(word):
                self.add(Setting(canonical(before) if is_flag(before) else "", word))

    def add_config(self, path: Path) -> None:
        if path in self._configs or len(self._configs) >= _MOST_CONFIGS:
            return
        self._configs.add(path)
        with contextlib.suppress(UsageError):  # data, or a fault that `launch` will name
            for setting in in_files([Document(path, read_text(path))]):
                self.add(setting, path.parent)

    def add(self, setting: Setting, home: Path | None = None) -> None:
        """A relative path may start in the working folder, or in `home`, which is its config's."""
        is_output = setting.is_output or setting.is_derived or setting.name in ("scratch", "hf_home", "torch_home")
        for text in _texts(setting):
            for path in dict.fromkeys(Path(os.path.abspath(start / text)) for start in (Path(), home or Path())):
                if is_output:
                    self._keep(self.outputs, path)
                    break
                if os.path.exists(path) or os.path.isabs(text):
                    self._add_input(path)

    def _add_input(self, path: Path) -> None:
        self._keep(self.inputs, path)
        for link in _links_in(path):
            self._keep(self.inputs, Path(os.path.realpath(link)))
        config = path / _INDEX if os.path.isdir(path) else path
        if config.suffix.lower() in _CONFIG_SUFFIXES and os.path.isfile(config):
            self.add_config(config)

    def _keep(self, kept: list[str], path: Path) -> None:
        """A file comes with its folder. So does an output that is missing, which a script may insist on making."""
        for named in (path, Path(os.path.realpath(path))):
            is_whole = os.path.isdir(named) or (kept is self.inputs and not os.path.exists(named))
            folder = named if is_whole or _OF_THE_SYSTEM.fullmatch(str(named.parent)) else named.parent
            while _SEPARATORS.search(str(folder)):
                folder = folder.parent
            is_seen = any(folder.is_relative_to(other) for other in (*self._seen, *kept))
            if not is_seen and not _OF_THE_SYSTEM.fullmatch(str(folder)):
                kept[:] = [*(other for other in kept if not Path(other).is_relative_to(folder)), str(folder)]


def _texts(setting: Setting) -> Iterator[str]:
    """Each path that a value may hold, up to the first part that is a pattern or is filled in later."""
    for value in strings(setting.value):
        value = _ENVIRONMENT_VALUE.sub(lambda found: os.environ.get(found[1], found[2] or found[0]), value)
        if len(value) < 1000 and value.isprintable() and "://" not in value:
            for item in [value] if os.path.exists(value) else value.strip("[]").split(","):
                item = os.path.expanduser(os.path.expandvars(item.strip(" '\"")))
                if fixed := item if os.path.exists(item) else re.sub(r"[^/]*[*?{$].*", "", item):
                    yield fixed


def _links_in(folder: Path) -> list[str]:
    """Such as a Hub snapshot's files, which all lead to its blobs."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        links = (entry.path for entry in itertools.islice(entries, _MOST_ENTRIES) if entry.is_symlink())
        return sorted(filter(os.path.exists, links))
    return []
