"""Where today's job finds what a trial read: in another checkout, for another user, or beside another config."""

import os
from collections.abc import Mapping, Sequence

from autofit.core.paths import portable
from autofit.job.job import Job
from autofit.run.sandbox.files import within


def own_folders(environment: Mapping[str, str]) -> dict[str, str]:
    """Those that each user has, the inner first."""
    home = environment.get("HOME") or os.path.expanduser("~")
    cache = environment.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
    hub_home = environment.get("HF_HOME") or os.path.join(cache, "huggingface")
    hub = environment.get("HF_HUB_CACHE") or os.path.join(hub_home, "hub")
    return {"hub": os.path.abspath(os.path.expanduser(hub)), "home": os.path.abspath(home)}


def configs_of(job: Job) -> list[str]:
    return [portable(os.path.abspath(path)) for path in job.config_paths]


class Places:
    """The working folder, the user's folders and the configs' folders of a trial, each beside today's."""

    def __init__(self, project: str, folders: Mapping[str, str], configs: Sequence[str], job: Job) -> None:
        self._project = project
        self._has_moved = project != os.getcwd()
        today = own_folders(job.environment)
        self._hub = folders.get("hub", os.devnull)
        self._user_moves = {old: today[name] for name, old in folders.items() if old != today.get(name, old)}
        homes = zip(map(os.path.dirname, configs), map(os.path.dirname, configs_of(job)), strict=False)
        self._config_moves = {old: new for old, new in homes if old != new}
        self.are_same = not (self._has_moved or self._user_moves or self._config_moves)

    def of(self, path: str) -> list[str]:
        """All that the job may read in its place. None, where another user has yet to download it."""
        if self.are_same:
            return [path]
        found = [path, *self._beside_config(path)]
        if not os.path.isabs(path):
            return list(filter(os.path.exists, found)) or [path]
        for old, new in self._user_moves.items():
            if within(path, old):
                own = os.path.join(new, os.path.relpath(path, old))
                if old == self._hub:
                    return [own] if os.path.exists(own) else []
                if os.path.relpath(path, old).startswith("."):  # nobody names another user's ~/.cache
                    return [own]
                found.append(own)
                break
        if self._has_moved:  # the path may have been relative, such as ../data, and moved with the project
            found.append(os.path.abspath(os.path.relpath(path, self._project)))
        return list(filter(os.path.exists, dict.fromkeys(found))) or [path]

    def is_copy(self, path: str, place: str) -> bool:
        return place != path or (self._has_moved and not os.path.isabs(path))

    def _beside_config(self, path: str) -> list[str]:
        """A script may take paths from its config's folder."""
        beside = []
        for old, new in self._config_moves.items():
            if old and path.startswith(old + os.sep):
                beside.append(os.path.join(new, path[len(old) + 1 :]))
            elif not old and path != "." and not os.path.isabs(path):
                beside.append(os.path.join(new, path))
        return beside
