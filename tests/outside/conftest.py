"""Public scripts, unedited, in an environment of their own (scripts/make-stack outside)."""

import contextlib
import subprocess

import pytest

from tests.emulator.cards import emulated_cards
from tests.outside.table import Row, markdown
from tests.outside.workspace import PROGRAMS, Workspace
from tests.project import ROOT, GiB, cpu_environment

TABLE = ROOT / "build" / "outside.md"


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    assert PROGRAMS.is_dir(), "run scripts/make-stack outside"
    folder = tmp_path_factory.mktemp("inputs")
    command = [PROGRAMS / "python", "-m", "tests.outside.inputs", folder]
    subprocess.run(command, cwd=ROOT, env=cpu_environment(), check=True)
    return folder


@pytest.fixture
def new_workspace(case, inputs, tmp_path):
    """new_workspace(name) gives a fresh copy of the case's project. `gpu_bytes` replaces the size of its GPUs."""
    with contextlib.ExitStack() as exits:

        def make(name, gpu_bytes=case.memory_bytes):
            env = cpu_environment()
            if case.gpus:
                env = exits.enter_context(emulated_cards(case.gpus, gpu_bytes / GiB)).env
            return Workspace(case, tmp_path / name, inputs, env)

        yield make


@pytest.fixture(scope="session")
def rows():
    return []


@pytest.fixture
def row(case, rows):
    rows.append(Row(case))
    yield rows[-1]
    TABLE.parent.mkdir(exist_ok=True)
    TABLE.write_text(markdown(rows), encoding="utf-8")
