"""What is installed where the job runs, read from the files: importing a framework takes seconds, and torch with it."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from autofit.knobs import OPTIONAL_PACKAGES

# Those that can change memory or speed.
WATCHED = (
    *("torch", "transformers", "accelerate", "peft", *OPTIONAL_PACKAGES),
    *("triton", "datasets", "xformers", "trl", "llamafactory", "axolotl"),
)


@functools.cache
def _fields_in(source: str) -> list[str]:
    return re.findall(r"^    (\w+) ?:", source, re.M)


def locate(program: str, environment: Mapping[str, str], own_first: bool) -> str | None:
    """autofit's own environment need not be activated, and it is where `autofit launch` finds accelerate."""
    folders = [environment.get("PATH", os.defpath), os.path.dirname(sys.executable)]
    if own_first:
        folders.reverse()
    found = shutil.which(program, path=os.pathsep.join(folders))
    return os.path.abspath(found) if found else None


def _interpreter(program: str) -> str | None:
    if Path(program).name.startswith("python"):
        return program
    with contextlib.suppress(OSError), open(program, "rb") as file:
        first = file.readline(4096).decode(errors="replace")
        if first.startswith("#!/") and os.path.isfile(first[2:].strip()) and "python" in first:
            return first[2:].strip()
    return shutil.which("python", path=os.path.dirname(program))  # a shim, or a path that is too long for "#!"


class Installed:
    """The packages of the interpreter that runs a program. `stated` versions count in place of those that are there."""

    def __init__(self, program: str, environment: Mapping[str, str], stated: Mapping[str, str] | None = None) -> None:
        self._stated = dict(stated or {})
        self.python = _interpreter(program) or sys.executable
        self.environment = environment
        self.source = functools.cache(self._source)

    @functools.cached_property
    def folders(self) -> list[str]:
        """In which the job looks for modules."""
        if os.path.dirname(self.python) != os.path.dirname(sys.executable):
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                query = [self.python, "-c", "import sys; print(*sys.path, sep='\\n')"]
                asked = subprocess.run(query, env=self.environment, capture_output=True, text=True, timeout=60)
                return [folder or "." for folder in asked.stdout.splitlines()]
        listed = self.environment.get("PYTHONPATH", "").split(os.pathsep)
        return [*filter(None, listed), *(folder or "." for folder in sys.path)]

    @functools.cached_property
    def versions(self) -> dict[str, str]:
        return self.versions_with(None)

    def versions_with(self, package: str | None) -> dict[str, str]:
        names = (*WATCHED, (package or "").lower().replace("_", "-"))
        found = self._present | self._stated
        return {name: found[name] for name in names if name in found}

    @functools.cached_property
    def _present(self) -> dict[str, str]:
        """From the names of metadata folders: importlib.metadata is slow, and sees only this interpreter."""
        found: dict[str, str] = {}
        for folder in self.folders:
            with contextlib.suppress(OSError):
                for entry in os.listdir(folder):
                    if match := re.fullmatch(r"(\w+)-([^-]+).*\.(dist|egg)-info", entry):
                        found.setdefault(match[1].lower().replace("_", "-"), match[2])
        return found

    def files(self, pattern: str) -> list[Path]:
        """`pattern` begins with a package's name, and is matched in the copy that the job would import."""
        package, _, inner = pattern.partition("/")
        if package in self._stated and not f"{self._present.get(package)}.".startswith(f"{self._stated[package]}."):
            return []  # the source here is another release's
        homes = (Path(folder, package) for folder in self.folders)
        home = next((home for home in homes if os.path.isfile(home / "__init__.py")), None)
        return sorted(home.glob(inner)) if home else []

    def _source(self, pattern: str) -> str:
        with contextlib.suppress(OSError):
            return "\n".join(path.read_text("utf-8", "replace") for path in self.files(pattern))
        return ""

    def lacks(self, pattern: str, text: str) -> bool:
        """Whether the source is there and does not have this text. A package that is missing lacks nothing."""
        source = self.source(pattern)
        return bool(source) and text not in source

    def named(self, package: str) -> str:
        """With its version, which a checkout on the path does not state."""
        return f"{package} {self.versions[package]}" if package in self.versions else f"the installed {package}"

    def fields(self, *patterns: str) -> set[str]:
        """The fields that classes declare there. Empty if a source is missing, or good keys would look unknown."""
        sources = [self.source(pattern) for pattern in patterns]
        return set().union(*map(_fields_in, sources)) if all(sources) else set()
