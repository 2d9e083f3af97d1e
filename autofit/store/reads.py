"""What a job's trials read, as hashes and file stamps, and what of it has changed since."""

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from autofit.config.setting_roles import matters, without_file_name
from autofit.core.candidate import Values
from autofit.core.paths import portable
from autofit.job.job import Job
from autofit.store import contents
from autofit.store.contents import digest
from autofit.store.places import Places

# What libraries and editors leave beside the data.
DERIVED = re.compile(r"^\.|^cache-.*\.arrow$|^__pycache__$|\.lock$|^checkpoint-\d+$|~$|^slurm-[\d_]+\.(out|err)$")
_OF_THE_INSTALLER = re.compile(r"__editable__|_virtualenv|_distutils_hack")  # they hold paths, or come with one tool
_UNSET = "unset"
Stamp = list[Any]  # size, modification time, change time, and a hash or ""; empty for a file that is not there


class Kind(Enum):
    """What part of a job has changed."""

    CODE = "code"
    SPLIT = "split"  # the batch that the job asks for
    SETTING = "setting"
    DATA = "data"  # a model's weights too
    MACHINE = "machine"


@dataclass(frozen=True)
class Change:
    """One difference between today's job and the one that was measured."""

    kind: Kind
    what: str
    label: str = ""  # of the setting, if it is one


@dataclass
class Reads:
    """What trials read. Paths are relative where they lie in the working folder, so that a project can be moved."""

    name: str = field(default_factory=lambda: os.urandom(6).hex())
    home: str = field(default_factory=os.getcwd)
    python: str = ""  # whose environment the installed modules are from
    own_folders: dict[str, str] = field(default_factory=dict)  # the user's home and Hub cache
    configs: list[str] = field(default_factory=list)  # the paths of the script's
    files: dict[str, Stamp] = field(default_factory=dict)
    modules: list[str] = field(default_factory=list)  # those of the files that are code
    splits: dict[str, str] = field(default_factory=dict)  # of those that are configs
    folders: dict[str, str] = field(default_factory=dict)  # the hash of the names in each
    suffixes: dict[str, list[str]] = field(default_factory=dict)  # that count, in a folder that holds all sorts
    own: list[str] = field(default_factory=list)  # what the job writes into those folders
    installed: dict[str, list[str]] = field(default_factory=dict)  # by package folder: the modules that were imported
    installed_sizes: dict[str, str] = field(default_factory=dict)
    on_path: dict[str, str] = field(default_factory=dict)  # by module: the entry of PYTHONPATH that had it
    variables: dict[str, str] = field(default_factory=dict)
    script_variables: list[str] = field(default_factory=list)  # that the script's own code reads
    all_variables: bool = False  # it goes through the whole environment
    names: dict[str, str] = field(default_factory=dict)  # settings that look harmless, and choose a file that it opens
    outputs: list[str] = field(default_factory=list)  # settings that name a folder in which it only writes
    stated: Values = field(default_factory=dict)  # the knobs as the job's settings and defaults gave them

    def listing(self, folder: str, outputs: Iterable[str]) -> list[str]:
        skipped = {os.path.basename(path) for path in (*self.own, *outputs) if (os.path.dirname(path) or ".") == folder}
        names = []
        with contextlib.suppress(OSError):
            names = [name for name in os.listdir(folder) if name not in skipped and not DERIVED.search(name)]
        if folder in self.suffixes:
            names = [name for name in names if os.path.splitext(name)[1] in self.suffixes[folder]]
        return sorted(names)

    def variant(self, job: Job) -> list[object]:
        """What it read that cannot change memory or speed, but does change the first updates."""
        configs = [contents.of_volatile(path) for path in sorted(self.splits)]
        rates = (name for name in self.script_variables if re.search("LR|RATE|SEED|DECAY", name))
        return [*configs, *(job.environment.get(name) for name in rates)]

    def variables_beside_settings(self, job: Job) -> list[str]:
        """Those that the script reads and that are set. Their values are not stored, so run.sh cannot set them."""
        settings = {setting.label for setting in job.settings}
        is_set = (name for name in self.script_variables if name in self.variables and name in job.environment)
        return [name for name in is_set if name not in settings]

    def changes(self, job: Job, outputs: Iterable[str]) -> Iterator[Change]:
        places = Places(self.home, self.own_folders, self.configs, job)
        for path, stamp in self.files.items():
            if places.are_same and stamp_of(path, hashed=False)[:3] == stamp[:3]:
                continue  # the usual case, kept short since there may be 100,000 files
            if any(_differs(place, stamp, places.is_copy(path, place)) for place in places.of(path)):
                yield Change(self._kind(path), f"the contents of {path}")
        for folder, names in self.folders.items():
            if any(digest(self.listing(place, outputs)) != names for place in places.of(folder)):
                yield Change(Kind.DATA, f"the files in {folder}")
        yield from self._changed_packages(job)
        for module, entry in self.on_path.items():
            if entry_with(module, job.environment) not in places.of(entry):
                yield Change(Kind.CODE, f"where PYTHONPATH finds {module}")
        new = [name for name in job.environment if self.all_variables and matters(name, by_script=False)]
        for name in dict.fromkeys([*self.variables, *new]):
            has_changed = of_variable(name, job.environment) != self.variables.get(name, _UNSET)
            if has_changed and matters(name, by_script=name in self.script_variables):
                yield Change(Kind.SETTING, f"the variable {name}")
        for label, was in self.names.items():
            values = [setting.value for setting in job.settings if setting.place == without_file_name(label)]
            if was not in map(digest, values):
                yield Change(Kind.DATA, label)

    def is_output(self, label: str) -> bool:
        return without_file_name(label) in map(without_file_name, self.outputs)

    def _changed_packages(self, job: Job) -> Iterator[Change]:
        """Another environment is the same if it has the same of every package that was imported."""
        is_same_python = portable(os.path.dirname(job.python)) == self.python
        if not (is_same_python or self.installed):
            yield Change(Kind.CODE, "the Python environment")
        for package, modules in self.installed.items():
            name = os.path.basename(package)
            today = package
            if not is_same_python:
                homes = (os.path.join(folder, name) for folder in job.module_folders)
                # A namespace package, such as nvidia, may have parts in several folders.
                today = next((home for home in homes if os.path.exists(home + modules[0])), os.devnull)
            if not _OF_THE_INSTALLER.match(name) and sizes_in(today, modules) != self.installed_sizes[package]:
                yield Change(Kind.CODE, f"the installed {name}")

    def _kind(self, path: str) -> Kind:
        if path in self.splits and contents.of_split(path) != self.splits[path]:
            return Kind.SPLIT
        if path in self.modules:
            return Kind.CODE
        return Kind.SETTING if path in self.splits else Kind.DATA


def stamp_of(path: str, hashed: bool) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return []
    if not stat.S_ISREG(status.st_mode):
        return []
    content_hash = contents.of_file(path) if hashed else ""
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, content_hash]


def _differs(path: str, before: Stamp, is_copy: bool) -> bool:
    now = stamp_of(path, hashed=False)
    if now[:3] == before[:3]:
        return False
    if not (now and before):
        return True
    if before[3] and is_copy:
        return contents.without_date(contents.of_file(path)) != contents.without_date(before[3])
    if before[3]:  # a copy or a checkout has new dates and the same contents
        return bool(contents.of_file(path) != before[3])
    return now[:2] != before[:2]


def sizes_in(package: str, modules: Iterable[str]) -> str:
    """A digest of sizes alone, since the same wheel has other dates on each node."""
    sizes = []
    for module in modules:
        try:  # quicker than contextlib.suppress, and there may be thousands
            sizes.append(os.stat(package + module).st_size)
        except OSError:
            continue
    return digest(sizes)


def entry_with(module: str, environment: Mapping[str, str]) -> str:
    entries = (os.path.abspath(entry) for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry)
    return next((portable(entry) for entry in entries if os.path.exists(os.path.join(entry, module))), "")


def of_variable(name: str, environment: Mapping[str, str]) -> str:
    return digest([name, environment[name]]) if name in environment else _UNSET
