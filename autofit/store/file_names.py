"""A fingerprint's parts by the role of each config, such as "the file that --config names", and not by its name.

So a copy of a config under another name is the same job.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from autofit.config.refs import KeyRef
from autofit.config.setting_roles import Setting

Parts = dict[str, str]
NAMED_BY = "file named by "  # and a setting's label. The part's value is the file's name in other labels


class FileNames:
    """Labels for one job's settings, in which two configs with the same name are told apart."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._names: dict[str, str] = {}
        for index, path in enumerate(files):
            namesakes = sum(earlier.name == path.name for earlier in files[:index])
            self._names[str(path)] = f"{path.name} ({namesakes + 1})" if namesakes else path.name

    def label(self, setting: Setting) -> str:
        if not isinstance(setting.ref, KeyRef):
            return setting.label
        path = setting.ref.document.path
        return self._names.get(os.path.abspath(path), path.name) + setting.label.removeprefix(path.name)

    def named_by(self, setting: Setting) -> str | None:
        """The config that a setting names, if it names one of the job's."""
        if not isinstance(setting.value, str) or "\0" in setting.value:
            return None
        return self._names.get(os.path.abspath(os.path.expanduser(setting.value)))


def has_roles(parts: Parts) -> bool:
    """A fingerprint of an earlier release has none, and neither has that of a job without a config."""
    return any(label.startswith(NAMED_BY) for label in parts)


def without_roles(parts: Parts) -> Parts:
    return {label: value for label, value in parts.items() if not label.startswith(NAMED_BY)}


def by_role(parts: Parts) -> dict[str, tuple[str, str]]:
    """Each part's label and value, under a key that has no config's name in it."""
    namers = {label.removeprefix(NAMED_BY): name for label, name in parts.items() if label.startswith(NAMED_BY)}
    roles: dict[str, str] = {}

    def key(label: str) -> str:
        name = next((name for name in roles if label.startswith(f"{name}: ")), None)
        return roles[name] + label.removeprefix(name) if name else label

    for label, name in namers.items():  # a file comes after the one that names it
        roles.setdefault(name, f"<{key(label)}>")
    own = without_roles(parts)
    return {key(label): (label, "a file" if label in namers else value) for label, value in own.items()}


def values_by_role(parts: Parts) -> Parts:
    return {key: value for key, (_, value) in by_role(parts).items()}
