"""The command line that `launch` and `tune` share: autofit's options, then the job."""

from __future__ import annotations

import argparse
import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NoReturn

from autofit.core.errors import UsageError
from autofit.knobs import KNOBS

Valued = dict[str, tuple[str, str]]  # options with their value's name and their help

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
}
_USAGE = "%(prog)s [OPTIONS] [accelerate launch's options] SCRIPT [ARGS]\n       %(prog)s [OPTIONS] -- COMMAND..."
_STATUSES = """, 3 nothing allowed fits, 4 the job fails as
given, 5 out of time. Once training has begun, the status is its own."""
_SWITCHES = {"--retune": "ignore a stored result", "--json": "print the result as JSON on stdout"}


@dataclass(frozen=True)
class Arguments:
    own: dict[str, list[str]]  # by option name without dashes; a switch has no values
    own_words: list[str]  # as they would be typed again
    command: list[str]
    implied: bool  # `accelerate launch` was put in front


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message, f"see `{self.prog} --help`.")


def _parser(name: str, more: Valued, usage: str) -> argparse.ArgumentParser:
    knobs = "\n".join(f"  {knob.name:<14} {', '.join(knob.choices) or 'a number'}" for knob in KNOBS.values())
    parser = _Parser(
        prog=f"autofit {name}",
        usage=usage,
        description="Everything after SCRIPT is the script's. COMMAND begins with accelerate launch, torchrun,\n"
        "deepspeed, python, llamafactory-cli train, axolotl train or trl.\n"
        "The options can also be kept in ./autofit.yaml.",
        epilog=f"knobs:\n{knobs}\n\nexit status: 0 done, 2 wrong usage" + ("." if more else _STATUSES),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for flag, (metavar, summary) in (_VALUED | more).items():
        parser.add_argument(flag, metavar=metavar, help=summary, action="append")
    for flag, summary in _SWITCHES.items():
        parser.add_argument(flag, action="store_const", const=[], help=summary)
    return parser


def own_flag(word: str, more: Iterable[str] = ()) -> str | None:
    flag = word.partition("=")[0].replace("_", "-")
    return flag if flag in (*_VALUED, *_SWITCHES, *more, "-h", "--help") else None


def parse(name: str, words: list[str], more: Valued | None = None, usage: str = _USAGE) -> Arguments:
    """A command that has `more` options can do without a job."""
    from autofit.launchers.accelerate import Accelerate

    more = more or {}
    own: list[str] = []
    passed: list[str] = []
    index = 0
    while index < len(words) and words[index].startswith("-") and words[index] != "--":
        word, flag = words[index], own_flag(words[index], more)
        if flag is None:
            _refuse_typo(word, more)
            length = 1 if Accelerate.script_index([word]) == 1 else 2
            passed += words[index : index + length]
        elif (
            flag in _VALUED | more
            and "=" not in word
            and index + 1 < len(words)
            and not words[index + 1].startswith("--")
        ):
            own, length = [*own, f"{flag}={words[index + 1]}"], 2
        else:
            own, length = [*own, flag + word[len(flag) :]], 1
        index += length
    parser = _parser(name, more, usage)
    values = {key: value for key, value in vars(parser.parse_args(own)).items() if value is not None}
    whole, rest = words[index : index + 1] == ["--"], words[index:]
    if more and not (rest or passed):
        return Arguments(values, own, [], implied=False)
    if not rest[whole:]:
        parser.error("no training script was given")
    if whole and passed:
        parser.error(f"{passed[0]} is not one of autofit's options; a launcher's go after its name in the command")
    return Arguments(values, own, rest[1:] if whole else ["accelerate", "launch", *passed, *rest], implied=not whole)


def _refuse_typo(word: str, more: Iterable[str]) -> None:
    flag = word.partition("=")[0]
    if flag.replace("-", "_") == "__gpu_ids":  # accelerate's
        return
    if close := difflib.get_close_matches(flag.replace("_", "-"), [*_VALUED, *_SWITCHES, *more], n=1, cutoff=0.8):
        raise UsageError(f"there is no option {flag}", f"did you mean {close[0]}?")
