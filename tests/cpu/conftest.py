import pytest

from tests.project import Project, cpu_environment


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path / "my project", cpu_environment())
    yield made
    made.assert_nothing_left(within=5)
