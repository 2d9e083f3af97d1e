"""A rendered job's files on disk."""

import contextlib
import hashlib
import os
import shutil
import stat
from pathlib import Path

from autofit.config.access import Access
from autofit.config.editor import RenderedJob

# A copy with a secret has this before its name, and a link in its place: git may already track that path.
_PRIVATE = ".private."
_IGNORE = ".gitignore"


def sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def private_name(name: str) -> str:
    return str(Path(name).with_name(_PRIVATE + Path(name).name))


def _names_on_disk(rendered: RenderedJob) -> dict[str, str]:
    return {name: private_name(name) if name in rendered.private else name for name in rendered.files}


def hashes_in(home: Path) -> list[str]:
    return [hashlib.sha256((home / name).read_bytes()).hexdigest() for name in _config_files(home)]


def is_on_disk(rendered: RenderedJob) -> bool:
    assert rendered.folder
    home = rendered.folder
    with contextlib.suppress(OSError):
        same_files = all(_is_written(rendered, name, home / name) for name in rendered.files)
        links = {home / name: target for name, target in rendered.links.items()}
        same_links = all(Path(os.readlink(link)) == _target(link, target) for link, target in links.items())
        return (
            home.is_dir()
            and same_files
            and same_links
            and _config_files(home) == set(_names_on_disk(rendered).values())
        )
    return False


def _is_written(rendered: RenderedJob, name: str, path: Path) -> bool:
    status = path.stat()
    wanted_mode = rendered.access.get(name, Access()).mode_in(status.st_gid)
    return stat.S_IMODE(status.st_mode) == wanted_mode and path.read_bytes() == rendered.files[name].encode()


def _target(link: Path, to: Path) -> Path:
    """Relative within the project, which a colleague may have elsewhere."""
    home = Path(os.path.realpath(link.parent))
    project = Path.cwd()
    return Path(os.path.relpath(to, home)) if home.is_relative_to(project) and to.is_relative_to(project) else to


def _config_files(home: Path) -> set[str]:
    paths = (Path(folder, name) for folder, _, names in os.walk(home) for name in names)
    return {str(path.relative_to(home)) for path in paths if not path.is_symlink() and path.name != _IGNORE}


def put_on_disk(rendered: RenderedJob) -> None:
    assert rendered.folder
    fresh = rendered.folder.with_name(f".{rendered.folder.name}.partial")
    shutil.rmtree(fresh, ignore_errors=True)
    try:
        _fill(fresh, rendered)
    except OSError as error:  # a full disk names no file
        shutil.rmtree(fresh, ignore_errors=True)
        raise OSError(error.errno, error.strerror, str(rendered.folder)) from None
    shutil.rmtree(rendered.folder, ignore_errors=True)
    fresh.rename(rendered.folder)


def _fill(fresh: Path, rendered: RenderedJob) -> None:
    assert rendered.folder
    fresh.mkdir(parents=True)
    if rendered.private:
        (fresh / _IGNORE).write_text(f"{_PRIVATE}*\n")
    for name, on_disk in _names_on_disk(rendered).items():
        (fresh / name).parent.mkdir(parents=True, exist_ok=True)
        if on_disk != name:
            (fresh / name).symlink_to(Path(on_disk).name)
        # Private from the start: whoever opened it while it was not could still read it afterwards.
        with open(os.open(fresh / on_disk, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            rendered.access.get(name, Access()).give_to(file.fileno())
            file.write(rendered.files[name].encode())
    for name, to in sorted(rendered.links.items()):
        if not os.path.lexists(fresh / name):
            (fresh / name).parent.mkdir(parents=True, exist_ok=True)
            (fresh / name).symlink_to(_target(rendered.folder / name, to))
