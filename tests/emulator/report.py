"""The report of a run on real cards. Users send it in, so it holds no host names, user names, paths or UUIDs."""

import importlib.metadata
import platform
from pathlib import Path

from tests.emulator.cards import GIB, installed_cards

LIBRARIES = [
    "autofit-launch",
    "torch",
    "transformers",
    "accelerate",
    "peft",
    "deepspeed",
    "bitsandbytes",
    "liger-kernel",
    "flash-attn",
]


class Report:
    """A pytest plugin. It leaves out failure messages, which quote paths."""

    def __init__(self, path: Path):
        self.path = path
        self.outcomes: dict[str, str] = {}
        self.figures: dict[str, list[tuple[str, object]]] = {}

    def pytest_runtest_logreport(self, report) -> None:
        if report.when == "call" or not report.passed:
            self.outcomes[report.nodeid] = "error" if report.failed and report.when != "call" else report.outcome
        self.figures[report.nodeid] = report.user_properties

    def pytest_terminal_summary(self, terminalreporter) -> None:
        lines = ["# GPU check", "", *_machine(), "", "| Test | Outcome | Figures |", "|---|---|---|"]
        for test, outcome in self.outcomes.items():
            figures = ", ".join(f"{name} = {value}" for name, value in self.figures[test])
            cells = (cell.replace("|", r"\|") for cell in (test.rpartition("tests/cuda/")[2], outcome, figures))
            lines.append(f"| {' | '.join(cells)} |")
        self.path.write_text("\n".join(lines) + "\n")
        terminalreporter.write_line(f"Wrote {self.path}")


def _machine() -> list[str]:
    import pynvml

    cards = installed_cards()
    installed = {package.name.replace("_", "-"): package.version for package in importlib.metadata.distributions()}
    versions = [f"{name} {installed[name]}" for name in LIBRARIES if name in installed]
    return [
        *(f"- Card {card['index']}: {card['name']}, {card['total'] / GIB:.1f} GiB" for card in cards),
        f"- Driver: {pynvml.nvmlSystemGetDriverVersion()}" if cards else "- No cards found",
        f"- Python {platform.python_version()}, {', '.join(versions)}",
    ]
