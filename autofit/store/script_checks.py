"""The lines with which run.sh finds that the user's configs, or its own copies, are not those it was written for."""

import os
import shlex

from autofit.config.editor import RenderedJob
from autofit.core.paths import portable
from autofit.core.result import Result
from autofit.store.config_copies import sha256
from autofit.store.contents import digest
from autofit.store.patch import project_path

_ORIGINAL = (
    "warning: {} has changed, but this script runs a copy that was made before. To take the change in, run the job "
    "with autofit launch, or with autofit tune and then this script."
)
_COPY = "warning: {} is not as autofit wrote it for this script, so what runs was not vetted."
_PRIVATE = "{} holds a secret, so git has left it out. `autofit tune --no-tune` with the job writes it."


def _warning(path: str, message: str, *hashes: str) -> str:
    known = " ".join(dict.fromkeys(filter(None, hashes)))
    return f"{shlex.join(['has_hash', path, known])} ||\n  say {shlex.quote(message.format(path))}"


def of(result: Result, rendered: RenderedJob) -> tuple[list[str], list[str]]:
    """For run.sh, and for local.sh. That has what differs between users: secrets, and files outside the project."""
    assert rendered.folder and result.edits and result.config
    patched = {file.path: file.edited_sha256 for file in result.edits.files}
    shared: list[str] = []
    local: list[str] = []
    if rendered.private:
        # A `git pull` may bring another result, and leaves the ignored copy as it was.
        stamp = digest([result.config.knobs, result.reads])
        copy = portable(str(rendered.folder / rendered.private[0]))
        refusal = f"{{ say {shlex.quote(_PRIVATE.format(copy))}; exit 2; }}"
        local.append(f"written_for={stamp}")
        shared.append(f'[ "${{written_for:-}}" = {stamp} ] || {refusal}')
    for name, text in rendered.files.items():
        lines = local if name in rendered.private else shared
        lines.append(_warning(portable(str(rendered.folder / name)), _COPY, sha256(text)))
        if source := rendered.sources.get(name):
            own = project_path(source)
            hashes = (sha256(rendered.originals[name]), patched.get(own or "", ""))
            path = portable(os.path.abspath(source)) if os.path.isabs(source) else str(source)
            (lines if own else local).append(_warning(path, _ORIGINAL, *hashes))
    return shared, local
