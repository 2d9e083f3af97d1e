"""The scripts of launch_templates/, filled in. A user's text is quoted for the shell, or for sbatch's own reader."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from autofit.core.errors import UsageError, choices_hint
from autofit.secrets.hiding import Secrets

FOLDER = Path(__file__).parents[1] / "launch_templates"


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.sbatch"))


def _directive(name: str, value: str) -> str:
    """sbatch reads these lines itself: it knows quotes and #, and no escapes that hold in all versions."""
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


def fill(
    name: str,
    directives: Mapping[str, str],
    variables: Mapping[str, str],
    options: Sequence[str],
    job: Sequence[str],
    secrets: Secrets | None = None,
) -> str:
    known = secrets or Secrets([*variables.values(), *options, *job], {})

    def quote(text: str) -> str:
        return known.quote(text, _word)

    if name not in names():
        raise UsageError(f"there is no template {name!r}", choices_hint(name, names()))
    lines = (FOLDER / f"{name}.sbatch").read_text().splitlines()

    def put(start: str, line: str) -> bool:
        found = [index for index, known in enumerate(lines) if known.startswith(start)]
        for index in found:
            lines[index] = line
        return bool(found)

    for key, value in directives.items():
        if not put(f"#SBATCH --{key}=", _directive(key, value)):
            lines.insert(lines.index("#"), _directive(key, value))
    for key, value in variables.items():
        if not put(f"{key}=", f"{key}={quote(value)}"):
            raise UsageError(f"the template {name} has no use for --{key.replace('_', '-')}", "leave it out.")
    if options:
        put("options=", f"options=({' '.join(map(quote, options))})")
    if job:
        usage = lines.index("#") + 1
        del lines[usage : usage + 2]
        lines.insert(lines.index("set -e") + 1, f"set -- {' '.join(map(quote, job))}")
    return "\n".join(lines) + "\n"
