"""The command line of `autofit sbatch`, which mixes its own options, sbatch's, `launch`'s and accelerate's."""

import argparse
import difflib
import os
import re
from dataclasses import dataclass, field
from typing import NoReturn

from autofit import frameworks
from autofit.cli import arguments
from autofit.cluster import templates, wrappers
from autofit.cluster.batch import directives, resources
from autofit.config.argv import Argv
from autofit.core.errors import UsageError
from autofit.launchers.accelerate import Accelerate

_OWN = {
    "--training-time": ("TIME", "of tune_then_train's second job"),
    "--module-load": ("NAME[,NAME...]", "load these modules first; repeatable"),
    "--source": ("FILE", "then run this shell file; repeatable"),
    "--conda": ("ENV", "activate this conda environment, within the container if there is one"),
    "--activate": ("DIR", "activate this virtual environment, likewise"),
    "--image": ("IMAGE", "run in this container, by Apptainer"),
    "--container-image": ("IMAGE", "run in this container, by Pyxis"),
    "--bind": ("DIR[:INSIDE][,...]", "give the container these too, beside the folders that the job names; repeatable"),
    "--container-mounts": ("DIR[:INSIDE][,...]", "the same"),
    "--container-option": ("OPTION", "for Apptainer or Pyxis, as in --container-option=--rocm; repeatable"),
}
_MOST_USED = {
    "nodes": "-N; by default as many as the command or its config names, or else 1",
    "gpus-per-node": "a count, or a type and a count such as a100:8; by default as the command or its config says",
    "cpus-per-task": f"-c; by default {resources.CPUS_PER_GPU} for each GPU",
    "mem": f"of each node; by default {resources.MEMORY_PER_GPU_GIB}G for each GPU",
    **{"time": "-t", "job-name": "-J", "partition": "-p", "account": "-A", "qos": "-q", "constraint": "-C"},
    **{"array": "-a", "output": "-o"},
}
_DISTRIBUTION = re.compile(r"(\*|block|cyclic|arbitrary|plane=\d+)([:,].*)?")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message, "see `autofit sbatch --help`.")


def parser() -> argparse.ArgumentParser:
    made = _Parser(
        prog="autofit sbatch",
        usage="%(prog)s [OPTIONS] [autofit launch's options] [SCRIPT [ARGS] | -- COMMAND...]",
        description="Prints a SLURM script, for `> job.sbatch` or `| sbatch`. SCRIPT can also go to sbatch later.",
        allow_abbrev=False,
    )
    choices = ", ".join(templates.names())
    made.add_argument("--template", metavar="NAME", help=f"{choices} (default: what suits the command and the nodes)")
    for flag, (metavar, summary) in _OWN.items():
        made.add_argument(flag, metavar=metavar, help=summary, action="append", default=[])
    # Only for the help: `split` takes these out.
    group = made.add_argument_group("sbatch's options", "All of them are taken, short and long. The most used:")
    for name, summary in _MOST_USED.items():
        group.add_argument(f"--{name}", metavar="VALUE", help=summary)
    return made


@dataclass
class Words:
    """A command line, by who reads it."""

    own: list[str] = field(default_factory=list)
    sbatch: list[directives.Option] = field(default_factory=list)
    launch: list[str] = field(default_factory=list)  # its options, accelerate's, and the job


def _is_accelerates(words: list[str]) -> bool:
    """Both have -m, -q, -t and --quiet. What follows tells -m and -q apart, and -t is always the time."""
    word = words[0]
    following = words[1] if len(words) > 1 else "-"
    if word == "-m":
        return not _DISTRIBUTION.fullmatch(following)
    if word == "-q":
        return following.startswith("-") or following.endswith(".py") or os.path.isfile(following)
    return word.startswith("--") and Accelerate.has_option(word.partition("=")[0])


def _refuse(flag: str) -> NoReturn:
    """It would go to accelerate, and might take the script's name for its value."""
    known = [*_OWN, "--template", *(f"--{name}" for name in directives.NAMES)]
    hint = "a launcher's option goes after its name in `-- COMMAND`, and one of your site's goes to sbatch itself."
    if re.match(r"--(no-)?container-", flag):
        hint = f"give Pyxis's options as in --container-option={flag}."
    if meant := [name for name in known if name.startswith(flag)] or difflib.get_close_matches(flag, known, 1, 0.8):
        hint = f"did you mean {' or '.join(meant)}? If not, {hint}"
    raise UsageError(f"there is no option {flag}", hint)


def _lacks_dashes(options: list[str], job: list[str]) -> bool:
    """Whether a command stands in the script's place, where accelerate would take it for a Python file."""
    is_no_file = Argv(options, Accelerate.valueless).find("-m", "--module", "--no_python")
    return bool(job) and not is_no_file and (frameworks.begins_command(job) or wrappers.is_wrapped(job))


def split(words: list[str]) -> Words:
    found = Words()
    while words and words[0].startswith("-") and words[0] != "--":
        typed, equals, value = words[0].partition("=")
        flag = typed.replace("_", "-")
        length = 1
        if flag in ("-h", "--help"):
            found.own.append(flag)
        elif flag in (*_OWN, "--template"):
            if not equals and len(words) > 1 and not words[1].startswith("-"):
                equals, value, length = "=", words[1], 2
            found.own.append(f"{flag}{equals}{value}")
        elif arguments.own_flag(flag) or _is_accelerates(words):
            length = len(arguments.first_option([flag + equals, *words[1:]]))
            found.launch += words[:length]
        else:
            options, length = directives.read(words)
            if not options:
                arguments.parse("sbatch", [typed, "value", "script"])  # which knows slips in `launch`'s options
                _refuse(typed)
            found.sbatch += options
        words = words[length:]
    if _lacks_dashes(found.launch, words):
        words = ["--", *words]
    if words[:1] == ["--"] and "--quiet" in found.launch:  # there is no accelerate to take it
        found.launch.remove("--quiet")
        found.sbatch.append(directives.Option("quiet", None))
    found.launch += words
    return found
