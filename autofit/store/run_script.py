"""run.sh: a rendered job as a shell script that needs no autofit."""

import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from autofit.config.editor import RenderedJob
from autofit.config.setting_roles import is_carried
from autofit.core.paths import portable
from autofit.hardware import slurm
from autofit.launchers.base import MARK, reference
from autofit.report.phrases import counted
from autofit.secrets.hiding import Secrets

# The same test as slurm.is_in_step, which gives the reasons.
_OUTSIDE_STEP = f"""\
# A batch script or salloc's shell is no step, but may have an id of its own or that of the step that submitted it.
if [ "${{SLURM_STEP_ID:--1}}" -lt 0 ] || [ "$SLURM_STEP_ID" -gt {slurm.HIGHEST_STEP_ID} ] ||
  {{ [ "$ENVIRONMENT" = BATCH ] && [ -z "$SLURM_UMASK" ]; }}; then
  unset SLURM_STEP_ID SLURM_STEP_NODELIST SLURM_STEP_NUM_TASKS
fi"""
_FIRST_NODE = """\
if [ -z "$MASTER_ADDR" ] && [ -n "$SLURM_JOB_ID" ]; then
  first=$(scontrol show hostnames "${SLURM_STEP_NODELIST:-$SLURM_JOB_NODELIST}" | head -n 1)
  MASTER_ADDR=$first  # c10d knows its host by this name, which need not resolve
  getent hosts "$first" >/dev/null ||
    MASTER_ADDR=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\\([^ ]*\\).*/\\1/p')
fi
export MASTER_ADDR="${MASTER_ADDR:?set it to the address of the first node}\""""
_SAY = """\
say() { [ "${SLURM_PROCID:-0}" != 0 ] || printf '%s: %s\\n' "${0##*/}" "$1" >&2; }"""
_HAS_HASH = """\
has_hash() {
  sum=$(sha256sum 2>/dev/null <"$1") || return 0
  case $2 in *"${sum%% *}"*) ;; *) return 1 ;; esac
}"""
_READ_LOCAL = """\
# shellcheck source=/dev/null
[ ! -r "${self%/*}/local.sh" ] || . "${self%/*}/local.sh\""""
_DEFAULTS = {
    "MASTER_PORT": 'MASTER_PORT="${MASTER_PORT:-$((20000 + ${SLURM_JOB_ID:-9500} % 10000))}"',
    "JOB_ID": 'JOB_ID="${SLURM_JOB_ID:-0}"',
    "NODE_RANK": '[ "${SLURM_STEP_NUM_TASKS:-1}" = 1 ] || NODE_RANK="$SLURM_PROCID"\n'
    ': "${NODE_RANK:?set it to the rank of this node, from 0}"',
    "LOCAL_RANK": 'LOCAL_RANK="${SLURM_LOCALID:-${LOCAL_RANK:?set it to the rank of this task on its node}}"',
}


@dataclass(frozen=True, kw_only=True)
class Tasks:
    """How often the command is started, and the options with which srun does that."""

    count: int = 1
    srun: Sequence[str] = ()


def variables(rendered: RenderedJob, original: Mapping[str, str]) -> dict[str, str]:
    """Those that belong to the job, and those that autofit set."""
    return {
        name: value
        for name, value in sorted(rendered.environment.items())
        if name.isidentifier() and (is_carried(name) or name in rendered.variables or original.get(name) != value)
    }


def quote(word: str, secrets: Secrets) -> str:
    """One word for a shell. What stands between two marks is the name of a variable."""
    parts = [f'"${part}"' if at % 2 else secrets.quote(part) for at, part in enumerate(word.split(MARK)) if part]
    return "".join(parts) or "''"


def _from_here(word: str) -> str:
    """With $PWD for the job's folder, which another user has elsewhere."""
    here = re.escape(os.getcwd())
    return re.sub(rf"(?<![^=:,]){here}(?![^/:,])", reference("PWD"), word) if os.getcwd() != os.sep else word


def for_result(
    rendered: RenderedJob, original: Mapping[str, str], secrets: Secrets
) -> tuple[list[str], dict[str, str]]:
    """The command and the variables, as result.json shows them."""

    def shown(word: str) -> str:
        return "".join(f"${{{part}}}" if at % 2 else secrets.hide(part) for at, part in enumerate(word.split(MARK)))

    env = {name: shown(value) for name, value in variables(rendered, original).items()}
    return list(map(shown, rendered.command)), env


def _allocation(used: str, tasks: Tasks, original: Mapping[str, str]) -> Iterator[str]:
    """Lines that take from the allocation at hand what differs from one to the next."""
    if tasks.count > 1 or tasks.srun or reference("NODE_RANK") in used:
        yield _OUTSIDE_STEP
    if reference("MASTER_ADDR") in used:
        yield _FIRST_NODE if tasks.count > 1 else "MASTER_ADDR=127.0.0.1"
    if tasks.count > 1 or tasks.srun:
        secrets = Secrets(tasks.srun, original)  # srun's options are not part of the job's command
        options = " ".join(quote(word, secrets) for word in tasks.srun)
        yield f"# It runs as {counted(tasks.count, 'task')}. From a batch script, it starts them itself."
        yield 'if [ -n "$SLURM_JOB_ID" ] && [ -z "$SLURM_STEP_ID" ]; then'
        yield f'  exec srun {options} sh "$self" "$@"'
        yield "fi"
    yield from (line for name, line in _DEFAULTS.items() if reference(name) in used)


def _container(original: Mapping[str, str], spell: Callable[[str], str]) -> Iterator[str]:
    """The host's libraries are not the ones that were vetted."""
    for program in ("apptainer", "singularity"):
        if image := original.get(f"{program.upper()}_CONTAINER"):
            binds = ["--bind", bound] if (bound := original.get(f"{program.upper()}_BIND")) else []
            enter = " ".join(map(spell, [program, "exec", "--nv", *binds, image]))
            yield f'[ -n "${program.upper()}_CONTAINER" ] || exec {enter} sh "$self" "$@"'
            return


def _own_gpus(original: Mapping[str, str]) -> list[str]:
    """Some launchers take every GPU that they see. Under SLURM, which those are is the allocation's matter."""
    listed = original.get("CUDA_VISIBLE_DEVICES")
    if listed is None or (listed and slurm.job_id(original)):
        return []
    return [f'[ -n "${{CUDA_VISIBLE_DEVICES+set}}" ] || export CUDA_VISIBLE_DEVICES={shlex.quote(listed)}']


def _before_python_path(entries: str) -> str:
    return f'export PYTHONPATH={entries}"${{PYTHONPATH:+:$PYTHONPATH}}"'


def local_lines(rendered: RenderedJob, original: Mapping[str, str], checks: Sequence[str]) -> str:
    """local.sh: what run.sh knows only where autofit has run, and so what must not be committed."""
    program = rendered.command[0]
    name = os.path.basename(program)
    on_path = (shutil.which(name, path=folder) for folder in original.get("PATH", "").split(os.pathsep) if folder)
    others = [name, *(path for path in dict.fromkeys(on_path) if path and path != program)]
    lines = [
        "# run.sh reads this. It holds for this checkout alone, and git ignores it.",
        f"vetted={shlex.quote(program)}",
        "# The active environment comes first, unless it has no such program or one that autofit did not take.",
        "case $program in",
        f'  {" | ".join(map(shlex.quote, others))}) [ ! -x "$vetted" ] || program=$vetted ;;',
        '  "$vetted") ;;',
        """  *) say "note: this is $program, and the job was vetted with $vetted" ;;""",
        "esac",
    ]
    python_path = rendered.environment.get("PYTHONPATH", "")
    if any(os.path.isabs(portable(entry)) for entry in python_path.split(os.pathsep)):
        lines.append(_before_python_path(quote(_from_here(python_path), Secrets([], {}))))
    gpus = _own_gpus(original) if original.get("CUDA_VISIBLE_DEVICES") else []
    return "\n".join([*lines, *gpus, *checks, ""])


def render(
    rendered: RenderedJob,
    original: Mapping[str, str],
    home: Path,
    secrets: Secrets,
    title: str,
    tasks: Tasks | None = None,
    guard: Sequence[str] = (),
    checks: Sequence[str] | None = None,
) -> str:
    """`guard` are lines that run first, in the job's folder.

    A script that others run too has `checks`, and takes what is this user's from local.sh beside it.
    """
    # Relative, so that a project can be moved with its results.
    inside = Path(os.path.realpath(home)).is_relative_to(Path.cwd())
    steps_up = os.path.relpath(Path.cwd(), os.path.realpath(home))
    folder = f'"$(dirname -- "$self")"/{steps_up}' if inside else shlex.quote(str(Path.cwd()))
    exported = variables(rendered, original)
    program, *words = rendered.command

    def spell(word: str) -> str:
        return quote(_from_here(word) if inside else word, secrets)

    lines = ["#!/bin/sh", f"# {title}", "set -e"]
    if inside or tasks or checks is not None:
        lines.append('self=$(readlink -f -- "$0")')
    lines += ["# The job's relative paths start here.", f"cd -P -- {folder}", *guard]
    lines += _allocation(" ".join([*words, *exported.values()]), tasks or Tasks(), original)
    if tasks:
        lines += _container(original, spell)
    lines += [f"unset {name}" for name in sorted(original) if name not in rendered.environment and name.isidentifier()]
    if checks is not None:  # the entries outside the project are in local.sh
        entries = exported.pop("PYTHONPATH", "").split(os.pathsep)
        if own := [entry for entry in entries if entry and not os.path.isabs(portable(entry))]:
            lines.append(_before_python_path(spell(os.pathsep.join(own))))
    lines += [f"export {name}={spell(value)}" for name, value in exported.items()]
    if checks is None or not original.get("CUDA_VISIBLE_DEVICES"):
        lines += _own_gpus(original)
    name = shlex.quote(os.path.basename(program))
    if checks is None:
        lines += [f"program={shlex.quote(program)}", f'[ -x "$program" ] || program={name}  # on another machine']
    else:
        lines += [_SAY, _HAS_HASH] if rendered.files else [_SAY]
        lines += [f"program=$(command -v {name}) || program={name}", _READ_LOCAL, *checks]
    return "\n".join([*lines, " ".join(['exec "$program"', *map(spell, words), '"$@"']), ""])
