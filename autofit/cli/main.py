"""`autofit`: picks the command, and turns errors and signals into exit statuses."""

from __future__ import annotations

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

from autofit import __version__
from autofit.core.errors import Exit, UsageError

_COMMANDS = {
    "launch": "tune or reuse, then train",
    "tune": "stop once the vetted config is written",
    "show": "print a result again",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="autofit",
        description="Finds the fastest training config that fits your GPUs, by short real trials, and trains with it.",
        epilog="Replace `accelerate launch` by `autofit launch`. See `autofit launch --help` for the options.",
    )
    parser.add_argument("--version", action="version", version=f"autofit {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    return parser


def _stop(number: int, _: object) -> None:
    raise SystemExit(128 + number)


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    command = _parser().parse_args(words[:1]).command
    for stream in (sys.stdout, sys.stderr):  # a batch job's locale may be plain ASCII
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # nohup
            signal.signal(number, _stop)
    try:
        return int(importlib.import_module(f"autofit.cli.{command}").run(words[1:]))
    except UsageError as error:
        print(f"autofit: error: {error}\nhint: {error.hint}", file=sys.stderr)
        return Exit.USAGE
    except OSError as error:
        if error.filename is None and error.errno not in (28, 122):  # a full disk or quota names no file
            raise
        where = f": {error.filename}" if error.filename else ""
        print(f"autofit: error: {error.strerror}{where}", file=sys.stderr)
        print("hint: mend that, or name another --out, and run the same command again.", file=sys.stderr)
        return Exit.USAGE
    except KeyboardInterrupt:
        print("autofit: interrupted; the same command goes on from the finished trials", file=sys.stderr)
        return 128 + signal.SIGINT
