"""report.html: one page with no script and nothing to fetch. The template escapes all text."""

import difflib
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from autofit import __version__
from autofit.config.editor import RenderedJob
from autofit.core.units import size
from autofit.report import charts
from autofit.report.nodes import NodeTable
from autofit.report.phrases import Row, with_remarks
from autofit.secrets.hiding import Secrets, hide_in_config


@dataclass(frozen=True)
class Other:
    """A config that was not chosen, as a row of the page."""

    config: str
    memory: str
    speed: str
    why: str


@dataclass(frozen=True, kw_only=True)
class Page:
    """All that page.html shows. It leaves out a section that is empty."""

    tone: str  # good, warn or bad
    headline: str
    job: str
    basis: str  # "measured" or "predicted", for the charts
    rows: list[Row]
    hints: list[str] = field(default_factory=list)
    error: str = ""
    changes: dict[str, list[str]] = field(default_factory=dict)  # lines of a diff, by file
    by_nodes: NodeTable | None = None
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


def changes(given: RenderedJob, rendered: RenderedJob, secrets: Secrets) -> dict[str, list[str]]:
    diffs = {}
    for name, text in rendered.files.items():
        own = rendered.originals.get(name, "")
        diffs[with_remarks(name, {"new": not own})] = _diff(own.splitlines(), text.splitlines())
    diffs["the command"] = _diff(by_option(given.command, secrets), by_option(rendered.command, secrets))
    differing = (pair for pair in rendered.environment.items() if pair not in given.environment.items())
    diffs["the environment"] = [f"+{name}={value}" for name, value in differing]
    changed = {name: lines for name, lines in diffs.items() if lines}
    return {name: [hide_in_config(secrets.hide(line))[:2000] for line in lines] for name, lines in changed.items()}


def render(page: Page) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    text = environment.get_template("page.html").render(page=page, charts=charts, size=size, version=__version__)
    return text.encode(errors="replace").decode()  # a path need not be UTF-8
