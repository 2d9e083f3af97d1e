"""`autofit launch`."""

from __future__ import annotations

from autofit.cli import tune


def run(words: list[str]) -> int:
    return tune.run(words, "launch")
