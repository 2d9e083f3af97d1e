"""`autofit sbatch`."""

import argparse
import os
import re
import sys

from autofit.cli import arguments
from autofit.cluster import templates
from autofit.core.errors import Exit, UsageError
from autofit.secrets.hiding import Secrets

_TIME = (r"(\d+-)?\d+(:\d\d){0,2}", "SLURM's form, such as 08:00:00 or 2-00:00:00")
_COUNT = (r"[1-9]\d{0,5}", "a whole number")
_TEXT = (r"(?s).+", "text")
# The form of each value, in a pattern and in words.
_DIRECTIVES = {
    "nodes": _COUNT,
    "gpus-per-node": (r"([\w.-]+:)?[1-9]\d{0,3}", "a count, or a type and a count such as a100:8"),
    "cpus-per-task": _COUNT,
    "mem": (r"\d+[KMGTkmgt]?", "each node's memory, such as 256G"),
    "time": _TIME,
    **dict.fromkeys(("job-name", "partition", "account", "qos", "constraint", "array", "output"), _TEXT),
}
_VARIABLES = {"training-time": _TIME, "image": _TEXT}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="autofit sbatch",
        usage="%(prog)s [OPTIONS] [autofit launch's options] [SCRIPT [ARGS]]",
        description="Prints a SLURM script, for `> job.sbatch` or `| sbatch`. SCRIPT can also go to sbatch later.",
        allow_abbrev=False,
    )
    choices = ", ".join(templates.names())
    parser.add_argument("--template", metavar="NAME", help=f"{choices} (default: one_node, or accelerate on several)")
    for name, (_, form) in (_DIRECTIVES | _VARIABLES).items():
        parser.add_argument(f"--{name}", dest=name, metavar="VALUE", help=form)
    return parser


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """This command's own options, which may stand among `launch`'s, and the rest."""
    own: list[str] = []
    rest: list[str] = []
    while taken := arguments.first_option(words):
        flag, equals, value = "=".join(taken).partition("=")
        name = flag.lstrip("-").replace("_", "-")
        if name not in (*_DIRECTIVES, *_VARIABLES, "template", "h", "help"):
            rest += taken
        elif equals and name not in ("h", "help"):
            own.append(f"--{name}={value}")
        else:
            own += taken
        words = words[len(taken) :]
    return own, rest + words


def run(words: list[str]) -> int:
    own, rest = _split(words)
    given = {name: value for name, value in vars(_parser().parse_args(own)).items() if value is not None}
    is_one_node = given.get("nodes", "1") == "1"
    usual = "one_node" if is_one_node else "accelerate"
    name = given.pop("template", usual).lower().replace("-", "_").removesuffix(".sbatch")
    for key, value in given.items():
        pattern, form = (_DIRECTIVES | _VARIABLES)[key]
        if not re.fullmatch(pattern, value, re.A):
            raise UsageError(f"--{key} cannot be {value!r}", f"give {form}.")
    if name == "one_node" and not is_one_node:
        raise UsageError("the template one_node is for one node", "pick accelerate, torchrun or deepspeed.")
    variables = {key.replace("-", "_"): given.pop(key) for key in _VARIABLES if key in given}
    if "gpus-per-node" in given:
        given["gpus-per-node"] = f"gpu:{given['gpus-per-node']}"
    directives = {key.replace("gpus-per-node", "gres"): value for key, value in given.items()}
    options, job = _job(name, rest)
    quoted = [*variables.values(), *options, *job]
    secrets = Secrets(quoted, os.environ)
    script = templates.fill(name, directives, variables, options, job, secrets)
    sys.stdout.buffer.write(script.encode(errors="surrogateescape"))
    # The script would say so too, but only after the wait in the queue.
    if unset := [variable for variable in secrets.needed_by(quoted) if variable not in os.environ]:
        print(f"autofit: the script holds no secret; export {', '.join(unset)} before you submit it", file=sys.stderr)
    return Exit.DONE


def _job(template: str, words: list[str]) -> tuple[list[str], list[str]]:
    """autofit's options, and what follows the template's launcher."""
    if not words:
        return [], []
    from autofit.cli import options

    parsed = arguments.parse("sbatch", words)
    options.read(parsed.own)  # a slip would otherwise show only after the wait in the queue
    first = parsed.command[2] if parsed.implied else ""
    if re.match(r"-[A-Za-ln-pr-z]|--(gres|gpus|ntasks|mem-|exclusive|mail-|dependency|reservation|error|wrap)", first):
        hint = "see `autofit sbatch --help`; give the others to sbatch itself."
        raise UsageError(f"there is no option {first}", hint)
    if first.startswith("-") and template not in ("one_node", "accelerate"):
        raise UsageError(f"the template {template} takes no launcher's option such as {first}", "add it to the script.")
    if parsed.implied:
        return parsed.own_words, parsed.command[2:]
    if template != "one_node":
        raise UsageError(f"the template {template} has its launcher already", "give only the script and its arguments.")
    return parsed.own_words, ["--", *parsed.command]
