"""`autofit`: picks the command, and turns errors and signals into exit statuses."""

import argparse
import contextlib
import errno
import importlib
import json
import os
import signal
import sys
import time
from collections.abc import Sequence

from autofit import __version__
from autofit.core.errors import Exit, UsageError
from autofit.hardware import slurm

_COMMANDS = {
    "launch": "tune or reuse, then train",
    "tune": "stop once the vetted config is written",
    "plan": "predict what fits, with no GPU, no weights and no trial",
    "explain": "say why a run failed, and what to change",
    "sbatch": "write a SLURM script",
    "show": "print a result again, list results, or print a patch for your files",
    "clean": "remove trials, and keep results",
    "doctor": "say what this machine can do, or prove autofit on its GPUs",
}
# For `api`, directly after the command. Unlike a pipe, a flag and stdout pass through srun, ssh and containers.
ERRORS_AS_JSON = "--errors-as-json"
_TUNINGS = ("launch", "tune")
_GOES_ON = "; the same command goes on from the finished trials"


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


def _run(command: str, words: list[str]) -> int:
    if command not in _TUNINGS:
        return int(importlib.import_module(f"autofit.cli.{command}").run(words))
    from autofit.cli import arguments

    parsed = arguments.parse(command, words)
    from autofit.cli.task import Task  # after --help has been answered

    return Task(command, parsed).run()


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    command = _parser().parse_args(words[:1]).command
    for stream in (sys.stdout, sys.stderr):  # a batch job's locale may be plain ASCII
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # nohup
            signal.signal(number, _stop)
    goes_on = _GOES_ON if command in _TUNINGS else ""
    try:
        status = _run(command, words[1:])
        sys.stdout.flush()
        return status
    except UsageError as error:
        return _end(error, error.exit, words)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would fail too
        return 128 + signal.SIGPIPE
    except OSError as error:
        if error.filename is None and error.errno not in (errno.ENOSPC, errno.EDQUOT):  # these name no file
            raise
        where = f": {error.filename}" if error.filename else ""
        hint = "mend that, or name another --out, and run the same command again."
        return _end(UsageError(f"{error.strerror}{where}", hint), Exit.USAGE, words)
    except KeyboardInterrupt:
        return _end(f"interrupted{goes_on}", 128 + signal.SIGINT, words)
    except SystemExit as stop:
        if not isinstance(stop.code, int) or stop.code <= 128:
            raise
        return _end(f"stopped by {signal.Signals(stop.code - 128).name}{goes_on}", stop.code, words)


def tell(error: UsageError, words: list[str]) -> None:
    """`words` are autofit's own arguments, from the command on."""
    from autofit.secrets.hiding import Secrets  # `--help` does without it

    message, hint = map(Secrets(words, os.environ).hide, (str(error), error.hint))
    if words[1:2] == [ERRORS_AS_JSON]:
        print(json.dumps({"usage_error": {"message": message, "hint": hint}}))
    else:
        print(f"autofit: error: {message}\nhint: {hint}", file=sys.stderr)


def _end(cause: UsageError | str, status: int, words: list[str]) -> int:
    if slurm.task(os.environ) == 0:
        with contextlib.suppress(OSError):  # a terminal that has hung up
            if isinstance(cause, UsageError):
                tell(cause, words)
            else:
                print(f"autofit: {cause}", file=sys.stderr)
    elif status == Exit.USAGE:
        time.sleep(1)  # the first task says it for all, unless srun kills it for this one's failure
    return status
