"""Fixtures of the CUDA suite, which runs on emulated cards or, with --real-gpus, on real ones: docs/emulator.md."""

import contextlib

import pytest

from tests.emulator.cards import NotEnoughCards, emulated_cards, installed_cards, real_cards
from tests.emulator.models import write_model
from tests.emulator.report import Report
from tests.project import Project


def pytest_addoption(parser):
    parser.addoption("--real-gpus", action="store_true", help="use this machine's cards; write gpu-check-report.md")


def pytest_configure(config):
    config.addinivalue_line("markers", "emulator_only: skipped with --real-gpus")
    config.addinivalue_line("markers", "gpu_only: skipped without --real-gpus")
    if config.getoption("--real-gpus", False):
        if not installed_cards():
            raise pytest.UsageError("--real-gpus: NVML finds no card")  # a run that skips everything would pass
        config.pluginmanager.register(Report(config.invocation_params.dir / "gpu-check-report.md"))


def pytest_collection_modifyitems(config, items):
    unfit = "emulator_only" if config.getoption("--real-gpus", False) else "gpu_only"
    for item in items:
        if item.get_closest_marker(unfit):
            item.add_marker(pytest.mark.skip(reason=unfit.replace("_", " ")))


@pytest.fixture
def cards(request):
    """cards(count, gib=80, *, speedup=None, nvml="working") gives a `Cards`. Real cards keep their own pace."""
    with contextlib.ExitStack() as stack:

        def make(count, gib=80, *, speedup=None, nvml="working"):
            if not request.config.getoption("--real-gpus", False):
                return stack.enter_context(emulated_cards(count, gib, speedup=speedup, nvml=nvml))
            try:
                return stack.enter_context(real_cards(count, gib, nvml=nvml))
            except NotEnoughCards as error:
                pytest.skip(str(error))

        yield make


@pytest.fixture
def project_on(cards, tmp_path):
    """project_on(count, gib, ...) gives a user's project on those cards, which it has as `.cards`."""
    projects = []

    def make(*arguments, **options):
        machine = cards(*arguments, **options)
        projects.append(Project(tmp_path / f"project {len(projects)}", machine.env))
        projects[-1].cards = machine
        return projects[-1]

    yield make
    for project in projects:
        project.assert_nothing_left(within=5)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Small enough to hold true values. Saved, since ZeRO-3 would draw other random weights than DDP."""
    import transformers

    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.set_seed(0)
    folder = tmp_path_factory.mktemp("tiny")
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, **shape)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def full_size_model(tmp_path_factory):
    """full_size_model(name, **overrides) gives a folder for `from_pretrained`. Tests share it and must not write."""
    folders = {}

    def make(name, **overrides):
        key = repr((name, sorted(overrides.items())))
        if key not in folders:
            folders[key] = write_model(name, tmp_path_factory.mktemp(name), **overrides)
        return folders[key]

    return make
