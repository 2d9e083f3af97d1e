"""Each framework in an environment of its own (scripts/make-stack), on two emulated cards or on the CPU."""

import contextlib
import os
import shutil

import pytest

from tests.emulator.cards import emulated_cards
from tests.project import ROOT, cpu_environment
from tests.recovery.project import LateProject

REFERENCE = ROOT / "examples" / "reference"


@pytest.fixture
def project_in(tmp_path):
    """project_in(stack, gib) gives a user's project that has only that environment's programs. gib=None: no cards."""
    with contextlib.ExitStack() as exits:

        def make(stack, gib=16, inputs=None, example=None, flash=False):
            programs = ROOT / f".venv-{stack}" / "bin"
            assert programs.is_dir(), f"run scripts/make-stack {stack}"
            cards = exits.enter_context(emulated_cards(2, gib, flash=flash)) if gib else None
            env = {
                **(cards.env if cards else cpu_environment()),
                "PATH": os.pathsep.join([str(programs), os.defpath]),
                "HF_HOME": str(tmp_path / "cache"),
                "TORCH_EXTENSIONS_DIR": str(ROOT / "build" / "extensions"),
                "AXOLOTL_DO_NOT_TRACK": "1",
                "NOGPU_REAL_MIB": "0.25",
            }
            project = LateProject(tmp_path / "my project", env, python=programs / "python")
            project.cards = cards
            exits.callback(project.assert_nothing_left, within=5)
            if example:
                shutil.copytree(REFERENCE / example, project.path, dirs_exist_ok=True)
                inputs = inputs or project.read("job.sh").split("prepare.py ")[1].partition("\n")[0]
            if inputs:
                project.run(["python", REFERENCE / "prepare.py", *inputs.split()])
            return project

        yield make
