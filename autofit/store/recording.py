"""From a trial's events about what it read to the `Reads` that reuse rests on: only the job's inputs count."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from autofit.config.editor import mentioned_paths
from autofit.config.setting_roles import Setting, matters
from autofit.core.paths import portable
from autofit.core.units import MiB
from autofit.job.job import Job
from autofit.run.sandbox.files import lineage, within, within_any
from autofit.store import contents, places, reads
from autofit.store.contents import digest
from autofit.store.folder import RUNS
from autofit.store.reads import DERIVED, Reads

if TYPE_CHECKING:  # a reused result does not wait for the events' classes to load
    from autofit.probe.events import Installed, Read

MOST_FILES = 100_000  # beyond it, a folder counts by the names in it
_HASHED_BYTES = 256 * MiB  # beyond it, a file counts by its size and date
_SYSTEM = ("/bin", "/dev", "/etc", "/lib", "/lib64", "/proc", "/run", "/sbin", "/sys", "/usr", "/var/cache")
_CACHES = ("~/.cache/huggingface", "~/.cache/torch", "~/.cache/torch_extensions", "~/.triton", "~/.nv", "~/.netrc")
_LIBRARIES_OWN = re.compile(
    r"/cache-\w+\.arrow$|\.lock$|/torchinductor_|/\.netrc$|/(site|dist)-packages/|/libcuda\.so|"
    r"/\.(cache|config)/matplotlib/"
)
_WORD = re.compile(r"[A-Za-z]{2}")  # a seed or a step count may be a shard's number by chance
_CACHE_VARIABLE = re.compile(r"(HF|HUGGINGFACE|TRANSFORMERS|TORCH\w*|TRITON|CUDA)_\w*(CACHE|HOME|EXTENSIONS)\w*")


def _parents(paths: Iterable[str]) -> set[str]:
    return {outer for folder in set(map(os.path.dirname, paths)) for outer in lineage(folder)}


def _on_disk(job: Job, settings: Iterable[Setting]) -> list[str]:
    homes = dict.fromkeys([Path.cwd(), *(path.absolute().parent for path in job.config_paths)])
    values = [os.path.expanduser(setting.value) for setting in settings if isinstance(setting.value, str)]
    return [os.path.normpath(home / value) for value in values if value for home in homes]


def outputs_of(job: Job, result_folder: Path) -> list[str]:
    """Where the job and autofit write, as far as the settings tell."""
    own = (one for one in job.settings if one.is_output or one.is_derived or one.names_checkpoint)
    paths = [*_on_disk(job, own), str(result_folder), os.path.abspath(RUNS)]
    return [path for path in paths if not within(os.getcwd(), path)]


class Recorder:
    """Adds one trial's reads to those of the earlier ones."""

    def __init__(self, job: Job, result_folder: Path, so_far: Reads, started: float) -> None:
        """`started` is when the trial began: a file that is newer may not be what it read."""
        self._job = job
        self.reads = so_far
        self._here = os.getcwd()
        so_far.python = portable(os.path.dirname(job.python))
        so_far.own_folders = places.own_folders(job.environment)
        so_far.configs = places.configs_of(job)
        self._outputs = outputs_of(job, result_folder)
        self._ours = [str(result_folder), os.path.abspath(RUNS), *map(str, job.files)]
        caches = [value for name, value in job.environment.items() if _CACHE_VARIABLE.fullmatch(name) and value]
        pythons = (os.path.dirname(os.path.dirname(path)) for path in (job.python, os.path.realpath(job.python)))
        foreign = (*_SYSTEM, *_CACHES, *caches, *pythons)
        self._foreign = [os.path.abspath(os.path.expanduser(folder)) for folder in foreign]
        self._hashed_bytes = 0
        self._started = started

    def _is_input(self, path: str, opened: bool) -> bool:
        if within_any(path, self._ours) or _LIBRARIES_OWN.search(path):
            return False
        if DERIVED.search(os.path.basename(path)) or within_any(path, self._outputs):
            # A .env is an input, and data may be kept in a cache or beside the outputs.
            return opened and os.path.isfile(path) and not re.search(r"/(checkpoint|step|epoch)[-_]\d+/", path)
        # A project may lie in /usr/src. In the Hub's cache, a ref tells which revision of a model is the latest.
        foreign = (folder for folder in self._foreign if within(path, folder))
        return "/refs/" in path or all(within(self._here, folder) and within(path, self._here) for folder in foreign)

    def add(self, uses: Iterable[Read], installed: Iterable[Installed], scratch: Sequence[str]) -> None:
        by_how: dict[str, dict[str, None]] = {}
        for use in uses:
            was_written = use.how == "opened" and use.name in by_how.get("written", ())
            if not (was_written or within_any(use.name, scratch)):
                by_how.setdefault(use.how, {})[use.name] = None

        def seen(*hows: str) -> list[str]:
            return [name for how in hows for name in by_how.get(how, ())]

        written = set(seen("written"))
        opened = set(seen("opened", "module"))
        files = seen("opened", "module", "looked_at", "named")
        files = [path for path in files if self._is_input(path, path in opened)]
        files = [path for path in files if path not in written or (path in opened and os.path.isfile(path))]
        # A missing file counts, since the job would read it if it were there.
        files = [path for path in files if os.path.isdir(os.path.dirname(path)) and not os.path.isdir(path)]
        self._add_files(files)
        self._add_modules([path for path in seen("module") if portable(path) in self.reads.files])
        named = list(self._named(seen("default")))
        self._add_files(path for path in named if os.path.isfile(path) and path not in written)
        self._add_folders(seen("listed"), named, list(filter(os.path.exists, files)), written.difference(files))
        self._add_installed(installed)
        self._add_variables(seen("variable"), seen("variable_of_script"), bool(seen("all_variables")))
        self._add_names({path for path in opened if os.path.isfile(path)})
        self._add_outputs([*written, *seen("made")], list(filter(os.path.isfile, opened)))

    def _add_files(self, paths: Iterable[str]) -> None:
        known = self.reads.files
        for path in map(portable, paths):
            if path in known or len(known) >= MOST_FILES:
                continue
            known[path] = stamp = reads.stamp_of(path, hashed=False)
            if not stamp:
                continue
            if stamp[1] / 1e9 > self._started:
                stamp[0] = -1
            elif self._hashed_bytes < _HASHED_BYTES:
                self._hashed_bytes += max(contents.bytes_read(stamp[0]), 8192)
                known[path] = reads.stamp_of(path, hashed=True)
            if contents.is_config(path) and len(self.reads.splits) < 100:
                self.reads.splits[path] = contents.of_split(path)

    def _add_modules(self, paths: list[str]) -> None:
        self.reads.modules = sorted({*self.reads.modules, *map(portable, paths)})
        for entry in filter(None, self._job.environment.get("PYTHONPATH", "").split(os.pathsep)):
            for path in (path for path in paths if within(path, os.path.abspath(entry))):
                top = Path(path).relative_to(os.path.abspath(entry)).parts[0]
                self.reads.on_path[top] = reads.entry_with(top, self._job.environment)

    def _named(self, defaults: Iterable[str]) -> Iterator[str]:
        """What the settings name, since compiled code may read it unseen: paths, lists of them and patterns."""
        pairs = (default.partition("=") for default in defaults)
        settings = [*self._job.settings, *(Setting(name, path) for name, _, path in pairs)]
        texts = {text for setting in settings if setting.is_input for text in mentioned_paths(setting.value)}
        parts = (Setting("", part.strip()) for text in texts for part in {text, *text.split(",")})
        for path in sorted(set(_on_disk(self._job, parts))):
            is_pattern = glob.has_magic(path[len(self._here) :]) and os.sep in path[len(self._here) + 1 :]
            for found in glob.glob(path) if is_pattern else [path]:
                if os.path.exists(found) and not within(self._here, found) and self._is_input(found, opened=False):
                    yield found

    def _add_folders(self, listed: list[str], named: list[str], files: list[str], written: set[str]) -> None:
        outputs = list(map(portable, self._outputs))
        only_written = _parents([*written, *self._outputs]) - _parents(files)
        pending = [(folder, False) for folder in listed] + [(folder, True) for folder in named]
        walked = set()
        while pending and len(self.reads.folders) < MOST_FILES:
            folder, with_subfolders = pending.pop()
            real = os.path.realpath(folder)
            key = portable(folder)
            is_input = os.path.isdir(folder) and self._is_input(folder, opened=False)
            if real in walked or folder in only_written or not is_input:
                continue
            walked.add(real)
            if key not in self.reads.folders:
                made = (path for path in (*written, *self._outputs, *self._ours) if os.path.dirname(path) == folder)
                self.reads.own += map(portable, made)
                if within(self._here, folder):  # logs and notes come and go there
                    beside = (path for path in files if os.path.dirname(path) == folder and not path.endswith(".py"))
                    self.reads.suffixes[key] = sorted({os.path.splitext(path)[1] for path in beside} - {""})
                self.reads.folders[key] = digest(self.reads.listing(key, outputs))
            entries = [os.path.join(folder, name) for name in self.reads.listing(key, outputs)]
            self._add_files(filter(os.path.isfile, entries))
            pending += [(entry, True) for entry in entries if with_subfolders and os.path.isdir(entry)]

    def _add_installed(self, installed: Iterable[Installed]) -> None:
        new: dict[str, set[str]] = {}
        for event in installed:
            for package, files in event.modules.items():
                new.setdefault(portable(package), set()).update(files)
        for package, modules in new.items():
            self.reads.installed[package] = sorted(modules.union(self.reads.installed.get(package, ())))
            self.reads.installed_sizes[package] = reads.sizes_in(package, self.reads.installed[package])

    def _add_variables(self, of_libraries: list[str], of_script: list[str], reads_all: bool) -> None:
        environment = self._job.environment
        self.reads.all_variables |= reads_all
        self.reads.script_variables = sorted({*self.reads.script_variables, *of_script})
        in_bulk = list(environment) if reads_all else []
        for name in of_libraries + of_script + in_bulk:
            if matters(name, by_script=name in of_script):
                self.reads.variables[name] = reads.of_variable(name, environment)

    def _add_names(self, opened: set[str]) -> None:
        """`--name` is usually the run's. Where the job opens a file by such a setting, it chooses an input."""
        inputs = [portable(path) for path in opened if not within_any(path, self._ours)]
        for setting in self._job.settings:
            value = setting.value
            if setting.is_volatile and not setting.names_checkpoint and isinstance(value, str) and _WORD.search(value):
                text = re.escape(portable(os.path.normpath(value))).replace("/", "(/|--)")  # "--" in the Hub's cache
                part = re.compile(rf"(^|/|--){text}(/|$|\.\w+$)")
                if any(map(part.search, inputs)):
                    self.reads.names[setting.label] = digest(value)

    def _add_outputs(self, written: list[str], read: list[str]) -> None:
        """Under whatever name: a folder in which the job writes and opens nothing is where it saves."""
        for setting in self._job.settings:
            if not (isinstance(setting.value, str) and _is_path(setting)):
                continue
            folder = os.path.abspath(os.path.expanduser(setting.value))
            if any(within(path, folder) for path in read):
                self.reads.outputs = [label for label in self.reads.outputs if label != setting.label]
            elif any(within(path, folder) for path in written) and setting.label not in self.reads.outputs:
                self.reads.outputs.append(setting.label)


def _is_path(setting: Setting) -> bool:
    """`--arch large` may name the run's folder too, and `--data_dir` one into which the job downloads."""
    is_input = setting.names_model or re.search("data|model|train|config|token", setting.name)
    return not is_input and (os.sep in setting.value or setting.name.endswith(("dir", "root", "path", "folder")))
