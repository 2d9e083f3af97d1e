"""The user's command, made to train on every GPU of whichever allocation the script gets."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from autofit import frameworks
from autofit.cluster import wrappers
from autofit.cluster.batch import shell_string
from autofit.config.argv import Argv
from autofit.config.diagnostics import Diagnostic
from autofit.config.editor import JobEditor
from autofit.config.installed import Installed, locate
from autofit.core.errors import OutOfScopeError
from autofit.frameworks.base import FrameworkCommand
from autofit.launchers.base import Command, Launcher, NodeSettings, Shape

_ASSIGNMENT = re.compile(r"""(?:^|[\s;&(])([A-Za-z_]\w*)=["']?([^\s;&|"']*)""")


@dataclass(frozen=True, kw_only=True)
class TaskCommand:
    """What each task gives to `autofit launch`: `words`, and then `job`, which is the user's alone."""

    words: list[str]
    job: list[str]
    variables: Mapping[str, str] = field(default_factory=dict)


class _NotInstalled(Installed):
    """For a job that runs in another environment than this one."""

    def files(self, pattern: str) -> list[Path]:
        return []


class UserCommand:
    """A command without its srun, divided into what wraps the launcher and the launcher's own."""

    def __init__(self, words: list[str], environment: Mapping[str, str], runs_here: bool) -> None:
        """`runs_here` says that the job's libraries are those of this environment."""
        self.words = words
        is_wrapped = wrappers.is_wrapped(words)
        position = wrappers.find_launcher(words) if is_wrapped else None
        self._index, self._offset = position or (0, None)
        own = words[self._index :]
        before = words[: self._index]
        if self._offset is not None:
            own, self._end = shell_string.words_at(words[self._index], self._offset)
            before.append(words[self._index][: self._offset])
        # srun within a shell's text cannot be taken out, since what stands beside it must run only once.
        self.starts_tasks = is_wrapped and any(re.search(r"\bsrun\s", word) for word in (before or words))
        # Without the launcher's program, whose path may be one within an image.
        self.arguments = [*before[1:], *own[1:]]
        assigned = {name: value for word in before for name, value in _ASSIGNMENT.findall(word)}
        self._parts: Command | None = None
        self._launcher: Launcher | None = None
        self.faults: list[Diagnostic] = []  # in the launcher's files, which may still be mended before the job starts
        with contextlib.suppress(OutOfScopeError):  # `launch` starts it as given
            self._open(own, {**environment, **assigned}, runs_here and not wrappers.changes_environment(before))
        self.starts_ranks = self._launcher.starts_ranks if self._launcher else None
        self.stated_shape = self._launcher.stated_shape() if self._launcher else Shape()

    def _open(self, own: list[str], environment: dict[str, str], runs_here: bool) -> None:
        program = locate(own[0], environment, own_first=False) if runs_here else None
        installed = Installed(program, environment) if program else _NotInstalled(own[0], environment)
        parts = frameworks.read_command(own, installed)
        editor = JobEditor(
            options=Argv(parts.options, parts.launcher.valueless),
            arguments=Argv(parts.arguments),
            target=parts.target,
            environment=environment,
            join=parts.join,
            installed=installed,
            texts={},
            folder=None,
        )
        self._launcher = parts.launcher(editor)
        self._parts = parts
        if self._offset is None:  # a shell may change the folder, and fill in the names
            self.faults = editor.diagnostics

    def node_settings(self, shape: Shape) -> NodeSettings | None:
        """None if it is not known how the command is told of its nodes."""
        return self._launcher.node_settings(shape) if self._launcher else None

    def as_given(self) -> TaskCommand:
        return TaskCommand(words=[], job=self.words)

    def with_settings(self, settings: NodeSettings) -> TaskCommand:
        parts = self._parts
        assert parts
        kept = Argv(parts.options, parts.launcher.valueless)
        kept.remove(*settings.replaced)
        if kept.words == parts.options and not settings.options and not settings.variables:
            return self.as_given()
        own = parts.join([*settings.options, *kept.words], parts.arguments)
        before = self.words[: self._index]
        variables = settings.variables
        if before and variables:  # directly before the launcher, where they beat any that the wrappers set
            before = [word for word in before if word.partition("=")[0] not in variables]
            assignments = [f"{name}={value}" for name, value in variables.items()]
            follows_env = self._offset is None and before[-1] == "env"
            own = [*assignments, *own] if follows_env else ["env", *assignments, *own]
            variables = {}
        if self._offset is not None:
            script = self.words[self._index]
            script = script[: self._offset] + shell_string.join(own) + script[self._end :]
            return TaskCommand(words=[*before, script], job=self.words[self._index + 1 :])
        words = [*before, *own]
        if isinstance(parts, FrameworkCommand):  # its launcher's options come last
            end = len(words) if settings.options or before else 0
        else:
            end = len(words) - len([*kept.words, parts.target, *parts.arguments])
        return TaskCommand(words=words[:end], job=words[end:], variables=variables)
