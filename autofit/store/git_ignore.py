"""A result folder's .gitignore, which leaves only what another checkout needs."""

import re
from collections.abc import Iterable
from pathlib import Path

from autofit.store.folder import IGNORE_TITLE, ResultFolder, read_text, update

# By name, since --out may be a folder that holds the user's files too.
_OF_THIS_CHECKOUT = (
    *("/trials/", "/cache/", "/started/", "/trainings/", "/unvetted/", "/config-*/", "/state.json", "/local.sh"),
    *("/.lock", "/.*.in-use", "/.array-task", "/.meeting-*", "/.tuning-*", ".*.partial"),
)


def _pattern(path: Path) -> str:
    return "/" + re.sub(r"[\\*?\[ ]", r"\\\g<0>", str(path)).replace("\n", "?").replace("\r", "?")


def write(folder: ResultFolder, config: Path | None = None, private: Iterable[Path] = ()) -> None:
    """`config` is the folder that run.sh uses, and `private` the files in it that hold secrets."""
    if folder.ignore_file.exists() and not read_text(folder.ignore_file).startswith(IGNORE_TITLE):
        return  # it is the user's
    lines = [IGNORE_TITLE, *_OF_THIS_CHECKOUT]
    if config and config.name != "config":
        lines += ["/config/", f"!/{config.name}/"]
    if secret := [_pattern(path.relative_to(folder.path)) for path in private]:
        lines += ["# These hold secrets.", *secret]
    update(folder.ignore_file, "\n".join([*lines, ""]))
