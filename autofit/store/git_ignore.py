"""A result folder's .gitignore, which leaves only what another checkout needs."""

from pathlib import Path

from autofit.store.files import read_text, update
from autofit.store.folder import IGNORE_TITLE, ResultFolder

# By name, since --out may be a folder that holds the user's files too.
_OF_THIS_CHECKOUT = (
    *("/trials/", "/cache/", "/started/", "/trainings/", "/unvetted/", "/config-*/", "/state.json", "/local.sh"),
    *("/.lock", "/.*.in-use", "/.array-task", "/.meeting-*", "/.tuning-*", ".*.partial"),
)


def write(folder: ResultFolder, config: Path | None = None) -> None:
    """`config` is the folder that run.sh uses."""
    if folder.ignore_file.exists() and not read_text(folder.ignore_file).startswith(IGNORE_TITLE):
        return  # it is the user's
    lines = [IGNORE_TITLE, *_OF_THIS_CHECKOUT]
    if config and config.name != "config":
        lines += ["/config/", f"!/{config.name}/"]
    update(folder.ignore_file, "\n".join([*lines, ""]))
