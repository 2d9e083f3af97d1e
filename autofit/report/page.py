"""report.html: one page with no script and nothing to fetch. The template escapes all text."""

from __future__ import annotations

import difflib
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from autofit import __version__
from autofit.core.secrets import Secrets, hide_in_config
from autofit.core.units import size
from autofit.job.draft import Written
from autofit.report import charts

Row = tuple[str, str]


@dataclass(frozen=True, kw_only=True)
class Other:
    config: str
    memory: str
    speed: str
    why: str


@dataclass(frozen=True, kw_only=True)
class Page:
    tone: str  # good, warn or bad
    headline: str
    job: str
    basis: str  # "measured" or "predicted", for the charts
    rows: list[Row]
    hints: list[str] = field(default_factory=list)
    error: str = ""
    changes: dict[str, list[str]] = field(default_factory=dict)  # lines of a diff, by file
    trials: charts.Chart | None = None
    parts: dict[str, float] = field(default_factory=dict)
    timeline: charts.Chart | None = None
    lengths: charts.Chart | None = None
    others: list[Other] = field(default_factory=list)
    left_out: list[Row] = field(default_factory=list)
    checks: list[tuple[str, bool, str]] = field(default_factory=list)


def _diff(before: list[str], after: list[str], context: int) -> list[str]:
    lines = list(difflib.unified_diff(before, after, n=context, lineterm=""))[2:]
    return ["…" if line.startswith("@@") else line for line in lines][1:]


def _by_option(command: list[str]) -> list[str]:
    return re.split(r" (?=--?[a-zA-Z])", shlex.join([Path(command[0]).name, *command[1:]]))


def _changes(given: Written, written: Written) -> Iterator[tuple[str, list[str]]]:
    for name, text in written.files.items():
        own = written.originals.get(name, "")
        yield name + " (new)" * (not own), _diff(own.splitlines(), text.splitlines(), 2)
    yield "the command", _diff(_by_option(given.command), _by_option(written.command), 1)
    differing = (pair for pair in written.environment.items() if given.environment.get(pair[0]) != pair[1])
    yield "the environment", [f"+{name}={value}" for name, value in differing]


def changes(given: Written, written: Written, secrets: Secrets) -> dict[str, list[str]]:
    """A page gets passed around, so secrets within config files are left out too."""
    found = ((name, lines) for name, lines in _changes(given, written) if lines)
    return {name: [hide_in_config(secrets.hide(line))[:400] for line in lines] for name, lines in found}


def render(page: Page) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    text = environment.get_template("page.html").render(page=page, charts=charts, size=size, version=__version__)
    return text.encode(errors="replace").decode()  # a path need not be UTF-8
