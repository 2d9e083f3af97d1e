from tests.cpu.conftest import project  # noqa: F401
