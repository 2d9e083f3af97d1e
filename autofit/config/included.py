"""Configs that autofit does not edit and that a script may still print: those that others include, and Hydra's."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from autofit.config.document import Document
from autofit.config.editor import strings
from autofit.config.reading import read_text
from autofit.core.errors import UsageError

_MOST_BYTES = 24 * 1024  # of all together: they are parsed on every reuse, and YAML parses slowly
_MOST_IN_FOLDER = 64
# Most JSON files that a job names are data.
_CONFIG = re.compile(r"(?i)\.ya?ml$|(?:secret|cred|key|auth|account|conf|setting)[^/]*\.json$")
_HYDRA_FOLDER = re.compile(r"""(?:\bconfig_path\s*=\s*["']|--config-(?:path|dir)[= ]|\s-c[pd] )([^\s"']+)""")


def _named_in(value: object, homes: Sequence[Path]) -> Iterator[Path]:
    texts = dict.fromkeys(strings(value))  # aliases may repeat one many times
    names = (text.rpartition("=")[2] for text in texts if len(text) < 1000 and "\0" not in text)
    return (home / os.path.expanduser(name) for name in names if _CONFIG.search(name) for home in homes)


def _of_hydra(command: Sequence[str], script: Path | None, code: str) -> Iterator[Path]:
    """Every file of its config folder, since which of them are composed shows only in a launch."""
    if script and "hydra" in code:
        for name in _HYDRA_FOLDER.findall(" ".join([*command, code])):
            for folder in (script.parent / name, Path(name)):
                # Not recursive: the folder may be the whole project, with its data.
                paths = itertools.chain(folder.glob("*.yaml"), folder.glob("*/*.yaml"))
                with contextlib.suppress(OSError):
                    yield from sorted(itertools.islice(paths, _MOST_IN_FOLDER))


def contents(command: Sequence[str], script: Path | None, code: str, documents: Iterable[Document]) -> Iterator[object]:
    """The data in the job's own configs, and then in the others that can be read."""
    seen: set[str] = set()
    pending = list(_named_in(list(command), [Path()]))
    for document in documents:
        yield document.data
        seen.add(os.path.abspath(document.path))
        pending += _named_in(document.data, [Path(), document.path.parent])
    pending += _of_hydra(command, script, code)
    bytes_left = _MOST_BYTES
    for path in pending:
        if os.path.abspath(path) in seen:
            continue
        seen.add(os.path.abspath(path))
        with contextlib.suppress(OSError, UsageError):
            if path.stat().st_size <= bytes_left:
                bytes_left -= path.stat().st_size
                data = Document(path, read_text(path)).data
                yield data
                pending += _named_in(data, [Path(), path.parent])
