"""sbatch's own options, as SLURM's src/common/slurm_opt.c has them from 22.05 to 26.05."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from autofit.core.errors import UsageError

_VALUED = """
    account acctg-freq array batch bb bbf begin chdir cluster-constraint clusters comment constraint container
    container-id context core-spec cores-per-socket cpu-freq cpus-per-gpu cpus-per-task deadline delay-boot dependency
    distribution error exclude export export-file extra extra-node-info gid gpu-bind gpu-freq gpus gpus-per-node
    gpus-per-socket gpus-per-task gres gres-flags hint input job-name kill-on-invalid-dep licenses mail-type mail-user
    mcs-label mem mem-bind mem-per-cpu mem-per-gpu mem-update mincpus network nodefile nodelist nodes ntasks
    ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket open-mode output partition power prefer priority
    profile qos reservation resources runtime segment signal sockets-per-node switches thread-spec threads-per-core
    time time-min tmp tres-bind tres-per-task uid wait-all-nodes wckey wrap
"""
_SWITCHES = """
    consolidate-segments contiguous external hold ignore-pbs no-requeue overcommit oversubscribe parsable quiet reboot
    spread-job spread-segments stepmgr test-only usage use-min-nodes verbose version wait
"""
VALUED = tuple(_VALUED.split())
SWITCHES = tuple(_SWITCHES.split())
# These take a value only in the same word.
OPTIONAL = ("exclusive", "get-user-env", "nice", "no-kill", "oom-kill-step", "propagate", "requeue", "resv-ports")
NAMES = (*VALUED, *SWITCHES, *OPTIONAL)
SHORT = {
    **{"A": "account", "a": "array", "B": "extra-node-info", "b": "begin", "C": "constraint", "c": "cpus-per-task"},
    **{"D": "chdir", "d": "dependency", "e": "error", "F": "nodefile", "G": "gpus", "H": "hold", "i": "input"},
    **{"J": "job-name", "k": "no-kill", "L": "licenses", "M": "clusters", "m": "distribution", "N": "nodes"},
    **{"n": "ntasks", "O": "overcommit", "o": "output", "p": "partition", "Q": "quiet", "q": "qos", "S": "core-spec"},
    **{"s": "oversubscribe", "t": "time", "V": "version", "v": "verbose", "W": "wait", "w": "nodelist", "x": "exclude"},
}
_ALIASES = {"tasks-per-node": "ntasks-per-node", "cluster": "clusters"}

Form = tuple[str, str]  # a pattern, and the same in words
TIME: Form = (r"(\d+-)?\d+(:\d\d?){0,2}|(?i:infinite|unlimited)", "SLURM's form, such as 08:00:00 or 2-00:00:00")
_COUNT: Form = (r"[1-9]\d{0,5}", "a whole number")
_GPUS: Form = (
    r"([\w.-]+:)?[1-9]\d{0,5}(,[\w.-]+:[1-9]\d{0,5})*",
    "a count, or a type and a count such as a100:8",
)
_SIZE: Form = (r"(?i)\d+([KMGT]B?)?", "a size such as 256G")
FORMS = {
    "nodes": (r"[1-9]\d{0,5}([-,:][1-9]\d{0,5})*", "a whole number, or a range such as 2-4"),
    "gres": (r"[\w.:/+-]+(,[\w.:/+-]+)*", "a list such as gpu:a100:8"),
    **dict.fromkeys(("time", "time-min"), TIME),
    **dict.fromkeys(("cpus-per-task", "cpus-per-gpu", "ntasks", "ntasks-per-node", "ntasks-per-gpu"), _COUNT),
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"), _GPUS),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), _SIZE),
    "sockets-per-node": _COUNT,
}
_EXCLUSIVE = (
    ("mem", "mem-per-cpu", "mem-per-gpu"),
    ("cpus-per-task", "cpus-per-gpu"),
    ("exclusive", "oversubscribe"),
    ("core-spec", "thread-spec"),
    ("requeue", "no-requeue"),
    *(("ntasks-per-gpu", other) for other in ("ntasks-per-node", "gpus-per-task", "gpus-per-socket", "tres-per-task")),
)
_NOT_FOR_A_SCRIPT = {
    "wrap": "give the command after --, as in `autofit sbatch -N2 -- torchrun train.py`.",
    "usage": "see `autofit sbatch --help`.",
    "version": "see `autofit --version`.",
}

Directives = dict[str, str | None]  # by long name; None for one without a value


class Option(NamedTuple):
    name: str
    value: str | None


def _long_name(typed: str) -> str | None:
    """sbatch takes any beginning that only one name has."""
    name = _ALIASES.get(typed, typed)
    matches = [known for known in NAMES if known == name] or [known for known in NAMES if known.startswith(name)]
    return matches[0] if len(matches) == 1 else None


def _next_value(flag: str, words: list[str]) -> str:
    if len(words) < 2 or words[1].startswith("-"):
        raise UsageError(f"{flag} has no value", "put one after it; see `man sbatch`.")
    return words[1]


def read(words: list[str]) -> tuple[list[Option], int]:
    """The options in the first word, and how many words they take. No options if that word is not sbatch's."""
    word = words[0]
    if word.startswith("--"):
        flag, equals, value = word.partition("=")
        name = _long_name(flag[2:].replace("_", "-"))
        if name is None:
            return [], 0
        if equals and name in SWITCHES:
            raise UsageError(f"--{name} takes no value", f"write --{name} alone.")
        if equals or name not in VALUED:
            return [Option(name, value if equals else None)], 1
        return [Option(name, _next_value(flag, words))], 2
    found: list[Option] = []
    for end, letter in enumerate(word[1:], 2):  # as in -HN2
        name = SHORT.get(letter)
        if name is None:
            return [], 0
        attached = word[end:].removeprefix("=")
        if name in SWITCHES:
            found.append(Option(name, None))
        elif attached or name in OPTIONAL:
            return [*found, Option(name, attached or None)], 1
        else:
            return [*found, Option(name, _next_value(f"-{letter}", words))], 2
    return found, 1


def check_form(name: str, value: str, form: Form) -> None:
    pattern, in_words = form
    if not re.fullmatch(pattern, value, re.A):
        raise UsageError(f"--{name} cannot be {value!r}", f"give {in_words}.")


def collect(options: Iterable[Option]) -> Directives:
    """Refuses what sbatch would. Of an option that is repeated the last counts, but mail types add up."""
    given: Directives = {}
    for name, value in options:
        if name in _NOT_FOR_A_SCRIPT:
            raise UsageError(f"sbatch's --{name} has no place in a script", _NOT_FOR_A_SCRIPT[name])
        if name in FORMS:
            check_form(name, str(value), FORMS[name])
        given[name] = f"{given[name]},{value}" if name == "mail-type" and name in given else value
    for group in _EXCLUSIVE:
        if len(clashing := [name for name in group if name in given]) > 1:
            raise UsageError(f"--{clashing[0]} and --{clashing[1]} exclude each other", "give one of them.")
    return given
