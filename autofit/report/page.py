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
from autofit.config.editor import RenderedJob
from autofit.core.units import size
from autofit.report import charts
from autofit.secrets.hiding import Secrets, hide_in_config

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


def _diff(before: list[str], after: list[str]) -> list[str]:
    """Without context: a page gets passed around, and the lines nearby may hold a secret."""
    return [line for line in list(difflib.unified_diff(before, after, n=0, lineterm=""))[2:] if line[:2] != "@@"]


def by_option(command: list[str], secrets: Secrets) -> list[str]:
    words = [hide_in_config(secrets.hide(word)) for word in (Path(command[0]).name, *command[1:])]
    return re.split(r" (?=--?[a-zA-Z])", shlex.join(words))


def _changes(given: RenderedJob, written: RenderedJob, secrets: Secrets) -> Iterator[tuple[str, list[str]]]:
    for name, text in written.files.items():
        own = written.originals.get(name, "")
        yield name + " (new)" * (not own), _diff(own.splitlines(), text.splitlines())
    yield "the command", _diff(by_option(given.command, secrets), by_option(written.command, secrets))
    differing = (pair for pair in written.environment.items() if given.environment.get(pair[0]) != pair[1])
    yield "the environment", [f"+{name}={value}" for name, value in differing]


def changes(given: RenderedJob, written: RenderedJob, secrets: Secrets) -> dict[str, list[str]]:
    found = ((name, lines) for name, lines in _changes(given, written, secrets) if lines)
    return {name: [hide_in_config(secrets.hide(line))[:2000] for line in lines] for name, lines in found}


def render(page: Page) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    text = environment.get_template("page.html").render(page=page, charts=charts, size=size, version=__version__)
    return text.encode(errors="replace").decode()  # a path need not be UTF-8
