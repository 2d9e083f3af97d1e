"""Jobs that fail late, on a CPU with a limit on its tensors and on emulated GPUs."""

import contextlib
import itertools

import pytest

from tests.emulator.cards import emulated_cards
from tests.project import cpu_environment
from tests.recovery.project import LateProject, limited_cpu


@pytest.fixture
def new_project(tmp_path):
    """new_project() is on the limited CPU, new_project(gpus=2, gib=4) on GPUs, and limited=False has no limit."""
    numbers = itertools.count()
    with contextlib.ExitStack() as exits:

        def make(gpus=0, gib=4, limited=True):
            cards = exits.enter_context(emulated_cards(gpus, gib)) if gpus else None
            env = cards.env if cards else limited_cpu(tmp_path) if limited else cpu_environment()
            project = LateProject(tmp_path / str(next(numbers)) / "my project", env)
            project.cards = cards
            exits.callback(project.assert_nothing_left, within=5)
            return project

        yield make
