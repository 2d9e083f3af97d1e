"""Seeded long runs: `make soak`. Each case draws from its own number, so any one can be run again alone."""

import statistics
from collections import defaultdict


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, default=50, help="how many kills, and how many generated jobs")


def pytest_generate_tests(metafunc):
    metafunc.parametrize("case", range(metafunc.config.getoption("--cases")))


def pytest_terminal_summary(terminalreporter):
    """What the cases gave to `record_property`: counts of words, and the spread of numbers."""
    recorded = defaultdict(list)
    for report in terminalreporter.getreports("passed"):
        for name, value in report.user_properties:
            recorded[name].append(value)
    for name, values in recorded.items():
        if isinstance(values[0], str):
            told = ", ".join(f"{value} {values.count(value)}" for value in sorted(set(values)))
        else:
            told = f"median {statistics.median(values):.3g}, from {min(values):.3g} to {max(values):.3g}"
        terminalreporter.write_line(f"{name} ({len(values)} cases): {told}")
