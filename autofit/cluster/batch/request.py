"""What the user asked `autofit sbatch` for."""

import os
from dataclasses import dataclass
from pathlib import Path

from autofit.cluster.batch import directives


@dataclass(frozen=True, kw_only=True)
class Setup:
    """How the job's environment comes about."""

    modules: list[str]
    sources: list[str]
    conda: str | None
    venv: str | None

    def of_the_host(self) -> list[list[str]]:
        modules = [["module", "load", *self.modules]] if self.modules else []
        return [*modules, *(["source", path] for path in self.sources)]

    def activation(self) -> list[list[str]]:
        """These commands run within the container if there is one, since the host's PATH does not reach into it."""
        commands = [["conda", "activate", self.conda]] if self.conda else []
        if self.venv:
            commands.append(["source", os.path.join(self.venv, "bin/activate")])
        return commands


@dataclass(frozen=True, kw_only=True)
class Container:
    """The image that the job runs in."""

    template: str  # one of templates.CONTAINERS
    image: str | None  # None: the script reads $IMAGE
    binds: list[str]
    options: list[str]


@dataclass(frozen=True, kw_only=True)
class Request:
    """A command line of `autofit sbatch`, as it was read."""

    template: str | None
    sbatch_options: list[directives.Option]
    options: list[str]  # `launch`'s
    job: list[str]  # empty if it goes to sbatch later
    is_command: bool  # otherwise `job` is what follows the template's launcher
    written_folders: list[Path]  # by autofit: the result's and the scratch
    setup: Setup
    container: Container | None
    training_time: str | None
