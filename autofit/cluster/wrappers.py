"""Commands that start a launcher in their turn: srun, `bash -c`, `uv run`, a container.

autofit puts itself directly in front of the launcher and becomes that command. So it runs where the launcher would,
once in each task, after the shell has put in each task's own variables.
"""

import os
import re
import shlex
import sys
from collections.abc import Iterator

from autofit import frameworks, launchers
from autofit.launchers.base import is_python

_SHELLS = ("bash", "sh", "dash", "zsh")
_CONTAINERS = ("apptainer", "singularity", "enroot")
_CONTAINER_WORD = re.compile(rf"\b({'|'.join(_CONTAINERS)})\s|--container(-image|-name)?\b")
_ENVIRONMENTS = ("uv", "poetry", "pixi", "conda", "mamba", "micromamba")
_PREFIXES = ("srun", "env", "nice", "numactl", "taskset", "stdbuf")
# srun's options that take no value, or only after "=".
_VALUELESS = re.compile(
    r"-[XHlZOsEQuv]*([IKk].*)?|--(bcast|compress|contiguous|disable-status|exact|exclusive|hold|immediate|label|nice|"
    r"kill-on-bad-exit|multi-prog|no-allocate|no-kill|overcommit|overlap|oversubscribe|preserve-env|propagate|pty|"
    r"quiet|quit-on-interrupt|reboot|resv-ports|send-libs|spread-job|unbuffered|use-min-nodes|verbose|whole|x11|"
    r"(no-)?container-(mount-home|remap-root|writable|readonly|entrypoint(-log)?))"
)
_NAMING_NODES = re.compile(r"-[wxFr].*|--(nodelist|exclude|nodefile|relative|jobid|output|error)(=.*)?|-[oe].*")
# As in `conda run -n deepspeed`.
_NAMING = ("-n", "--name", "-p", "--prefix", "--python", "--with", "-e", "--environment", "--extra", "--group", "-C")
_TOKEN = re.compile(r"""#[^\n]*|\\\n|([;&|()\n])|((?:[^\s'"\\;&|()]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+)""", re.S)


def is_wrapped(command: list[str]) -> bool:
    return os.path.basename(command[0]) in (*_SHELLS, *_CONTAINERS, *_ENVIRONMENTS, *_PREFIXES)


def _srun_options(command: list[str]) -> Iterator[list[str]]:
    """Each with its value."""
    index = 1
    while os.path.basename(command[0]) == "srun" and index < len(command) and command[index].startswith("-"):
        word = command[index]
        length = 1 if _VALUELESS.fullmatch(word) or "=" in word or re.match(r"-[^-].", word) else 2
        yield command[index : index + length]
        index += length


def lasting_srun_options(command: list[str]) -> list[str]:
    """Those that hold in any allocation."""
    kept = (word for option in _srun_options(command) if not _NAMING_NODES.fullmatch(option[0]) for word in option)
    return [re.sub(r",(MASTER_ADDR|MASTER_PORT|NODE_RANK)=[^,]*", "", word) for word in kept]  # in --export


def take_out_srun(command: list[str]) -> tuple[list[list[str]] | None, list[str]]:
    """Each option of the srun among the wrappers, or None if there is none, and the command without that srun."""
    end = (find_launcher(command) or (1, None))[0] if is_wrapped(command) else 0
    for index, word in enumerate(command[:end]):
        if os.path.basename(word) == "srun":
            options = list(_srun_options(command[index:]))
            return options, [*command[:index], *command[index + 1 + sum(map(len, options)) :]]
    return None, command


def changes_environment(wrappers: list[str]) -> bool:
    """Whether what they start may have other libraries than this process."""
    return any(os.path.basename(word) in (*_SHELLS, *_CONTAINERS, *_ENVIRONMENTS) for word in wrappers)


def enters_container(command: list[str]) -> bool:
    return any(_CONTAINER_WORD.search(f"{word} ") for word in command)


def with_autofit(command: list[str], own: list[str]) -> list[str] | None:
    """`own` is autofit's verb and options. None if no launcher, or no one launcher, can be told."""
    program = ["autofit"] if enters_container(command) else [sys.executable, "-m", "autofit"]
    position = find_launcher(command)
    if position is None:
        return None
    index, offset = position
    words = [*program, *own, "--"]
    if offset is None:
        return [*command[:index], *words, *command[index:]]
    text = command[index]
    # What follows the launcher, such as an upload, is meant for after the training, which `tune` does not reach.
    start = max(found[0][0] for found in _commands(text) if found and found[0][0] <= offset)
    needs_exec = own[0] == "tune" and not text[:start].rstrip().endswith(("exec", "time"))
    last = "exec " if needs_exec else ""
    text = f"{text[:start]}{last}{text[start:offset]}{shlex.join(words)} {text[offset:]}"
    return [*command[:index], text, *command[index + 1 :]]


def inner(command: list[str]) -> list[str]:
    """The launcher's own command, where no shell has to run to tell it. Otherwise the command as it is."""
    position = find_launcher(command)
    return command[position[0] :] if position and position[1] is None else command


def find_launcher(words: list[str]) -> tuple[int, int | None] | None:
    """The launcher's word, or the word that is a shell's script and the launcher's offset in it."""
    first = 1 + sum(map(len, _srun_options(words)))
    doubtful = None
    for index in range(first, len(words)):
        before = words[index - 1]
        if re.fullmatch(r"-\w*c", before) and any(os.path.basename(word) in _SHELLS for word in words[:index]):
            offset = _offset_in(words[index])
            return None if offset is None else (index, offset)
        if frameworks.begins_command(words[index:]):
            if index == first or not re.fullmatch(r"--?\w[\w-]*", before):
                return doubtful if doubtful and is_python(words[index]) else (index, None)
            if before not in _NAMING:  # it may be the value of any other option too
                doubtful = doubtful or (index, None)
    return doubtful


def _commands(script: str) -> Iterator[list[tuple[int, str]]]:
    """The words of each simple command, without quotes and with their offsets."""
    words: list[tuple[int, str]] = []
    for token in _TOKEN.finditer(script + "\n"):
        if token[1]:
            yield words
            words = []
        elif token[2] and (words or not re.match(r"\w+=|(exec|time|then|do|else|\{)$", token[2])):
            words.append((token.start(), re.sub(r"""\\\n|['"\\]""", "", token[2])))


def _offset_in(script: str) -> int | None:
    found = []
    for command in filter(None, _commands(script)):
        words = [word for _, word in command]
        if is_wrapped(words) and not frameworks.begins_command(words):
            words = inner(words)
        if frameworks.begins_command(words):
            offset, _ = command[-len(words)]
            found.append((offset, launchers.is_bare_python(words)))
    # A bare interpreter beside a launcher prepares data or the like.
    chosen = [offset for offset, bare in found if not bare] or [offset for offset, _ in found]
    return chosen[0] if len(chosen) == 1 else None
