"""The command line that `launch` and `tune` share: autofit's options, then the job."""

import argparse
import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NoReturn

from autofit.cli.main import ERRORS_AS_JSON
from autofit.core.errors import UsageError
from autofit.knobs import KNOBS

Valued = dict[str, tuple[str, str]]  # options with their value's name, which a switch lacks, and their help

_VALUED: Valued = {
    "--out": ("DIR", "where the result goes; by default a folder for this job under autofit-runs/"),
    "--pin": ("KNOB=V[,V...]", "fix a knob, or list the values to search; repeatable"),
    "--allow": ("KNOB[,KNOB...]", "let the search use knobs that change the training"),
    "--map": ("KNOB=PLACE", "how the script spells a knob: --bs, x.yaml:train.batch, train.batch= or env:BATCH"),
    "--global-batch": ("N", "keep this global batch instead of the job's own"),
    "--memory-limit": ("SIZE", "treat each device as having this much, such as 20GiB"),
    "--headroom": ("PERCENT", "share of memory to leave free (default: 5)"),
    "--time-budget": ("DURATION", "such as 15m; by default 15%% of a SLURM allocation's remaining time"),
    "--scratch": ("DIR", "where trials save (default: $TMPDIR)"),
    "--recover": ("N", "if the training runs out of memory, resume it with a leaner config, at most N times"),
}
_USAGE = "%(prog)s [OPTIONS] [accelerate launch's options] SCRIPT [ARGS]\n       %(prog)s [OPTIONS] -- COMMAND..."
_STATUSES = """, 3 nothing allowed fits, 4 the job fails as
given, 5 out of time, 6 no stored result (with --no-tune).
Once training has begun, the status is its own."""
_SWITCHES = {
    "--retune": "ignore a stored result",
    "--no-tune": "use a stored result, or exit at once and say what differs",
    "--json": "print the result as JSON on stdout",
    ERRORS_AS_JSON: argparse.SUPPRESS,
}


@dataclass(frozen=True)
class Arguments:
    """A command line, divided into autofit's own options and the job."""

    own: dict[str, list[str]]  # by option name without dashes; a switch has no values
    own_words: list[str]  # as they would be typed again
    command: list[str]
    implied: bool  # `accelerate launch` was put in front


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message, f"see `{self.prog} --help`.")


def _parser(name: str, more: Valued, usage: str) -> argparse.ArgumentParser:
    knobs = "\n".join(f"  {knob.name:<14} {', '.join(knob.choices) or 'a number'}" for knob in KNOBS.values())
    other_statuses = _STATUSES
    if more:
        other_statuses = ", 3 it does not plainly fit (with --check)." if "--check" in more else "."
    parser = _Parser(
        prog=f"autofit {name}",
        usage=usage,
        description="Everything after SCRIPT is the script's. COMMAND begins with accelerate launch, torchrun,\n"
        "deepspeed, python, llamafactory-cli train, axolotl train or trl.\n"
        "The options can also be kept in ./autofit.yaml.",
        epilog=f"knobs:\n{knobs}\n\nexit status: 0 done, 2 wrong usage{other_statuses}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for flag, (metavar, summary) in (_VALUED | more).items():
        if metavar:
            parser.add_argument(flag, metavar=metavar, help=summary, action="append")
        else:
            parser.add_argument(flag, action="store_const", const=[], help=summary)
    for flag, summary in _SWITCHES.items():
        parser.add_argument(flag, action="store_const", const=[], help=summary)
    return parser


def own_flag(word: str, more: Iterable[str] = ()) -> str | None:
    flag = word.partition("=")[0].replace("_", "-")
    return flag if flag in (*_VALUED, *_SWITCHES, *more, "-h", "--help") else None


def first_option(words: list[str]) -> list[str]:
    """The option that the words begin with, and its value if accelerate would take one. Empty at the script."""
    from autofit.launchers.accelerate import Accelerate

    if not words or not words[0].startswith("-") or words[0] == "--":
        return []
    stands_alone = words[0] in _SWITCHES or Accelerate.script_index(words[:1]) == 1
    return words[:1] if stands_alone else words[:2]


def parse(name: str, words: list[str], more: Valued | None = None, usage: str = _USAGE) -> Arguments:
    """A command that has `more` options can do without a job."""
    more = more or {}
    valued = [flag for flag, (metavar, _) in (_VALUED | more).items() if metavar]
    own: list[str] = []
    passed: list[str] = []  # to accelerate
    while taken := first_option(words):
        word = words[0]
        flag = own_flag(word, more)
        if flag is None:
            _refuse_typo(word, more)
            passed += taken
        elif flag in valued and "=" not in word and words[1:] and not words[1].startswith("--"):
            taken = words[:2]
            own.append(f"{flag}={words[1]}")
        else:
            taken = [word]
            own.append(flag + word[len(flag) :])
        words = words[len(taken) :]
    parser = _parser(name, more, usage)
    values = {key: value for key, value in vars(parser.parse_args(own)).items() if value is not None}
    if more and not (words or passed):
        return Arguments(values, own, [], implied=False)
    if words in ([], ["--"]):
        parser.error("no training script was given")
    if words[0] != "--":
        return Arguments(values, own, ["accelerate", "launch", *passed, *words], implied=True)
    if passed:
        parser.error(f"{passed[0]} is not one of autofit's options; a launcher's go after its name in the command")
    return Arguments(values, own, words[1:], implied=False)


def _refuse_typo(word: str, more: Iterable[str]) -> None:
    flag = word.partition("=")[0]
    if flag.replace("-", "_") == "__gpu_ids":  # accelerate's
        return
    if close := difflib.get_close_matches(flag.replace("_", "-"), [*_VALUED, *_SWITCHES, *more], n=1, cutoff=0.8):
        raise UsageError(f"there is no option {flag}", f"did you mean {close[0]}?")
