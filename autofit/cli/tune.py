"""`autofit tune`, and `autofit launch`, which goes on to train."""

from __future__ import annotations

from autofit.cli import arguments


def run(words: list[str], verb: str = "tune") -> int:
    parsed = arguments.parse(verb, words)

    from autofit.cli.task import Task

    return Task(verb, parsed).run()
