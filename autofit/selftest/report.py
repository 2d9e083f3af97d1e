"""The report. It is written anew after each step, so that a run that is cut off still tells."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from autofit import __version__
from autofit.core.units import duration
from autofit.report.progress import say
from autofit.selftest.checks import TITLES, Check, Run, State
from autofit.store.files import as_json, write_whole

JSON_NAME = "report.json"
PAGE_NAME = "report.md"


@dataclass(kw_only=True)
class Findings:
    """What `autofit doctor --self-test --json` prints."""

    format: int = 1
    autofit: str = __version__
    passed: bool = False
    running: str | None = "the start"  # None once it has ended by itself
    seconds: float = 0.0
    gpus: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    sandbox: str | None = None
    checks: dict[str, Check] = field(default_factory=lambda: dict.fromkeys(TITLES, Check(State.NOT_RUN)))
    grid: list[Run] = field(default_factory=list)


class Report:
    """The findings so far, and their two files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.findings = Findings()
        self._started = time.monotonic()

    def begin(self, stage: str) -> None:
        self.findings.running = stage
        say(f"self-test: {stage}")
        self._write()

    def add(self, name: str, check: Check) -> None:
        self.findings.checks[name] = check
        say(f"  {check.state.value}: {TITLES[name]} ({check.detail})")
        self._write()

    def end(self) -> None:
        self.findings.running = None
        states = {check.state for check in self.findings.checks.values()}
        self.findings.passed = states <= {State.PASSED, State.SKIPPED}
        self._write()

    def _write(self) -> None:
        self.findings.seconds = round(time.monotonic() - self._started, 1)
        write_whole(self.folder / JSON_NAME, as_json(self.findings))
        write_whole(self.folder / PAGE_NAME, render(self.findings))


def render(findings: Findings) -> str:
    took = duration(findings.seconds)
    if findings.running:
        verdict = f"Unfinished. It had run for {took}, and was at: {findings.running}."
    else:
        verdict = f"{'Passed' if findings.passed else 'Failed'}, in {took}."
    versions = {"autofit": findings.autofit, **findings.versions}
    lines = ["# autofit's self-test", "", verdict, ""]
    lines += [f"- GPUs: {', '.join(findings.gpus) or 'not seen yet'}"]
    lines += [f"- Libraries: {', '.join(f'{name} {version}' for name, version in versions.items())}"]
    lines += [f"- Sandbox: {findings.sandbox}", "", "| Check | Outcome | Figures |", "|---|---|---|"]
    for name, check in findings.checks.items():
        detail = " ".join(check.detail.split()).replace("|", r"\|")
        lines.append(f"| {TITLES[name]} | {check.state.value.replace('_', ' ')} | {detail} |")
    return "\n".join([*lines, ""])
