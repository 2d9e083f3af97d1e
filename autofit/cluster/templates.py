"""The scripts of launch_templates/, filled in. A user's text is quoted for the shell, or for sbatch's own reader.

A template is edited by its paragraphs, each of which is known by the start of one of its lines.
"""

import itertools
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from autofit.cluster import wrappers
from autofit.core.errors import UsageError, choices_hint
from autofit.launchers import allocation
from autofit.launchers.base import MARK
from autofit.secrets.hiding import Secrets

FOLDER = Path(__file__).parents[1] / "launch_templates"
CONTAINERS = ("apptainer", "pyxis")
_WIDTH = 90  # at which a command goes on in the next line
_SETUP = "# Load modules"
_END_TIME = "SLURM_JOB_END_TIME="
_TASK = "task() {"
_SRUN = "exec srun --kill-on-bad-exit "
_CONTAINER = '"${container[@]}"'
# These are shell functions, which a batch script does not always inherit.
_DEFINITIONS = {
    "module": ["# shellcheck source=/dev/null", "type module &>/dev/null || source /etc/profile || true"],
    "conda": ['eval "$("${CONDA_EXE:-conda}" shell.bash hook)"'],
    "source": ["# shellcheck source=/dev/null"],
}


@dataclass(frozen=True, kw_only=True)
class Additions:
    """What changes in a template beside its values. Words may hold references to the script's variables."""

    dropped: Sequence[str] = ()  # directives
    setup: Sequence[Sequence[str]] = ()  # commands that run first
    setup_inside: Sequence[Sequence[str]] = ()  # and those that run in each task
    container: str | None = None  # the template that has its paragraphs
    tells_end: bool = False  # autofit runs where SLURM's commands are missing
    srun: Sequence[str] = ()
    command: Sequence[str] | None = None  # in place of the template's launcher
    exports: Mapping[str, str] = field(default_factory=dict)  # for that command


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.sbatch"))


def check_name(name: str) -> None:
    if name not in names():
        raise UsageError(f"there is no template {name!r}", choices_hint(name, names()))


def _directive(name: str, value: str | None, secrets: Secrets) -> str:
    """sbatch reads these lines itself: it knows quotes and #, but no variables, and its escapes vary by version."""
    if value is None:
        return f"#SBATCH --{name}"
    if secrets.needed_by([value]) or Secrets(value.split(","), {}).needed_by([value]):
        hint = "export it before you submit the script; --export takes a variable's name alone."
        raise UsageError(f"--{name} holds a secret, which would be written into the script", hint)
    if not value or re.search(r"""["\\\x00-\x1f\x7f\x85\u2028\u2029]""", value):
        raise UsageError(f"--{name} cannot be {value!r}", "leave out double quotes, backslashes and line breaks.")
    if re.fullmatch(r"[\w@%+=:,./-]+", value):
        return f"#SBATCH --{name}={value}"
    return f'#SBATCH --{name}="{value}"'


def _word(text: str) -> str:
    """On one line, since sbatch refuses a script with a carriage return."""
    if text.isprintable():
        return shlex.quote(text)
    data = text.encode(errors="surrogateescape")
    return "$'" + "".join(chr(b) if chr(b).isalnum() and b < 128 else f"\\x{b:02x}" for b in data) + "'"


class _Template:
    """The lines of one template."""

    def __init__(self, name: str, secrets: Secrets) -> None:
        check_name(name)
        self.lines = (FOLDER / f"{name}.sbatch").read_text().splitlines()
        self._secrets = secrets

    def quote(self, words: Iterable[str]) -> str:
        return " ".join(map(self._quote_word, words))

    def _quote_word(self, word: str) -> str:
        parts = [(at % 2, part) for at, part in enumerate(word.split(MARK)) if part]
        return "".join(f'"${part}"' if is_name else self._secrets.quote(part, _word) for is_name, part in parts) or "''"

    def find(self, start: str) -> int | None:
        return next((index for index, line in enumerate(self.lines) if line.startswith(start)), None)

    def put(self, start: str, line: str) -> bool:
        index = self.find(start)
        if index is not None:
            self.lines[index] = line
        return index is not None

    def replace(self, start: str, old: str, new: str) -> None:
        self.lines = [line.replace(old, new, 1) if line.startswith(start) else line for line in self.lines]

    def paragraph(self, start: str) -> slice:
        first = last = self.find(start) or 0
        while first and self.lines[first - 1]:
            first -= 1
        while last < len(self.lines) and self.lines[last]:
            last += 1
        return slice(first, last)

    def borrow(self, name: str, start: str, before: str) -> None:
        """Copies a paragraph of another template, unless this one has it."""
        if self.find(start) is None:
            other = _Template(name, self._secrets)
            index = self.paragraph(before).start
            self.lines[index:index] = [*other.lines[other.paragraph(start)], ""]

    def commands(self, commands: Iterable[Sequence[str]]) -> list[str]:
        return [line for words in commands for line in (*_DEFINITIONS[words[0]], self.quote(words))]


def _add_paragraphs(template: _Template, additions: Additions) -> None:
    """Those that the template lacks for this job."""
    launch = _TASK if template.find(_TASK) else "exec autofit"
    words = " ".join([*(additions.command or ()), *additions.exports.values()])
    if allocation.GPUS in words or allocation.GPUS_PER_NODE in words:
        template.borrow("torchrun", "gpus=", before=launch)
    if allocation.ADDRESS in words:
        template.borrow("torchrun", "address=", before=launch)
    if allocation.HOSTFILE in words:
        template.borrow("deepspeed", "hostfile=", before=launch)
        template.replace("shared=", " port", " port hostfile")
    if additions.tells_end:
        template.borrow(CONTAINERS[0], _END_TIME, before=launch)
    if additions.container and template.find("container=") is None:
        template.borrow(additions.container, "image=", before=_SETUP)
        for start in ("binds=", "container="):
            template.borrow(additions.container, start, before=launch)
        template.replace(_SRUN, _SRUN, f"{_SRUN}{_CONTAINER} ")
    lasting = template.quote(wrappers.lasting_srun_options(["srun", *additions.srun]))
    if additions.container == "pyxis":
        lasting = f"{lasting} {_CONTAINER}".strip()
    if lasting:
        template.borrow("pyxis", "step=", before=launch)
        template.replace("step=", _CONTAINER, lasting)
    if additions.srun:
        template.replace(_SRUN, _SRUN, f"{_SRUN}{template.quote(additions.srun)} ")
    if allocation.HOSTFILE in words:
        template.replace(_SRUN, "exec ", "")  # the shell must stay to remove the hostfile


def _put_command(template: _Template, command: Sequence[str], additions: Additions) -> None:
    has_task = template.find(_TASK) is not None
    place = template.paragraph(_TASK if has_task else "exec autofit")
    launch = re.findall(r'exec autofit .*?"\$\{options\[@\]\}"', "\n".join(template.lines[place]))[0]
    lines = template.commands(additions.setup_inside)
    lines += [f"export {name}={template.quote([value])}" for name, value in additions.exports.items()]
    lines.append(launch)
    for before, word in itertools.pairwise(["", *command]):
        quoted = template.quote([word])
        is_value = before.startswith("--") and not word.startswith("-")
        if len(lines[-1]) + len(quoted) > _WIDTH and not is_value:
            lines[-1] += " \\"
            lines.append(" ")
        lines[-1] += f" {quoted}"
    lines[-1] += ' "$@"'
    template.lines[place] = [_TASK, *(f"  {line}" for line in lines), "}"] if has_task else lines


def fill(
    name: str,
    directives: Mapping[str, str | None],
    variables: Mapping[str, str | list[str]],
    options: Sequence[str],
    job: Sequence[str],
    secrets: Secrets | None = None,
    additions: Additions | None = None,
) -> str:
    """`job` becomes the script's arguments."""
    additions = additions or Additions()
    secrets = secrets or Secrets([*map(str, variables.values()), *options, *job], {})
    template = _Template(name, secrets)
    lines = template.lines
    lines[:] = [line for line in lines if line.partition("=")[0].removeprefix("#SBATCH --") not in additions.dropped]
    for key, value in directives.items():
        line = _directive(key, value, secrets)
        if not template.put(f"#SBATCH --{key}=", line):
            lines.insert(lines.index("#"), line)
    _add_paragraphs(template, additions)
    for key, text in variables.items():
        quoted = template.quote([text]) if isinstance(text, str) else f"({template.quote(text)})"
        if not template.put(f"{key}=", f"{key}={quoted}"):
            raise UsageError(f"the template {name} has no use for --{key.replace('_', '-')}", "leave it out.")
    if options:
        template.put("options=", f"options=({template.quote(options)})")
    lines = template.lines
    if additions.command is not None:
        _put_command(template, additions.command, additions)
    elif additions.setup_inside:
        body = lines.index(_TASK) + 1
        lines[body:body] = [f"  {line}" for line in template.commands(additions.setup_inside)]
    end = template.paragraph(_SETUP).stop
    if job or additions.command is not None:
        lines[end:end] = ["", f"set -- {template.quote(job)}".rstrip()]
    lines[end:end] = template.commands(additions.setup)
    if job or additions.command is not None:
        usage = lines.index("#") + 1
        del lines[usage : usage + 2]
    if re.search(r"[$`~\\\u2018-\u201d]", " ".join([*options, *job, *(additions.command or ()), str(variables)])):
        lines.insert(1, "# shellcheck disable=SC1003,SC1111,SC1112,SC2016,SC2088 # quoted text is meant to stay text")
    return "\n".join(lines) + "\n"
