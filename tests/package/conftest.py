import shutil
import subprocess

import pytest

from tests.project import ROOT


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of the source, which a test may build in and change."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("autofit", "launch_templates"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "Makefile"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
        subprocess.run([*git, *words], cwd=folder, check=True)
    return folder
