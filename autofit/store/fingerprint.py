"""What a job's measurements depend on, as named parts, so that a change can be told in words."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from autofit.core.secrets import Secrets, is_secret_name
from autofit.core.units import GiB, MiB, size
from autofit.hardware.node import Node
from autofit.job.draft import mentioned_paths
from autofit.job.environment import is_carried
from autofit.job.job import Job
from autofit.store.folder import RUNS

Parts = dict[str, str]
CONTENTS = "contents of "
_EDGE_BYTES = MiB
_MOST_FILES = 2000
_DERIVED = re.compile(r"^\.|^cache-.*\.arrow$|^__pycache__$|\.lock$|^checkpoint-\d+$")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def default_folder(job: Job) -> Path:
    """Named by the job's identity: its script and its config files."""
    paths = [os.path.relpath(path) for path in (job.script or job.target, *job.config_paths)]
    stems = [Path(path).stem if job.script or index else job.target for index, path in enumerate(paths[:2])]
    name = re.sub(r"[^\w.-]+", "_", "-".join(dict.fromkeys(stems)))[:60]
    return RUNS / f"{name}-{digest(paths)[:6]}"


def _file(path: Path) -> str:
    """By content, which survives a copy. Of a large file only the ends are read, so its date counts as well."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size <= 16 * _EDGE_BYTES:
            return hashlib.sha256(file.read()).hexdigest()[:16]
        head = file.read(_EDGE_BYTES)
        file.seek(-_EDGE_BYTES, os.SEEK_END)
        return digest([hashlib.sha256(head + file.read()).hexdigest(), status.st_size, int(status.st_mtime)])
    return "missing"


def _listing(root: Path, skipped: set[Path]) -> Iterator[tuple[str, int | str]]:
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if not _DERIVED.search(name) and Path(folder, name) not in skipped)
        for name in sorted(name for name in names if not _DERIVED.search(name)):
            with contextlib.suppress(OSError):
                path = Path(folder, name)
                yield str(path.relative_to(root)), _file(path) if name.endswith("config.json") else path.stat().st_size


def inputs(job: Job, result_folder: Path) -> Parts:
    """The model and the data: whatever the settings name that is on disk."""
    homes = dict.fromkeys([Path.cwd(), *(path.absolute().parent for path in job.config_paths)])
    outputs = (home / s.value for s in job.settings() if s.is_output for home in homes)
    skipped = {*(Path(os.path.normpath(path)) for path in outputs), result_folder, RUNS.absolute(), *job.files}
    named = (s for s in job.settings() if s.is_input)
    parts: Parts = {}
    for text in {text for setting in named for text in mentioned_paths(setting.value)}:
        for path in (Path(os.path.normpath(home / os.path.expanduser(text))) for home in homes):
            if path in skipped or Path.cwd().is_relative_to(path):
                continue
            if os.path.isfile(path):
                parts.setdefault(CONTENTS + text, _file(path))
            elif os.path.isdir(path):
                entries = [entry for entry, _ in zip(_listing(path, skipped), range(_MOST_FILES), strict=False)]
                parts.setdefault(CONTENTS + text, digest(entries))
    return parts


def sources(paths: Iterable[str]) -> Parts:
    return {CONTENTS + os.path.relpath(path): _file(Path(path)) for path in paths}


def take(job: Job, nodes: Sequence[Node], memory_limit_bytes: int | None, secrets: Secrets) -> Parts:
    """All but the inputs and the sources."""
    parts = {}
    for setting in job.settings():
        if not setting.is_volatile and not is_secret_name(setting.name):
            text = secrets.hide(setting.value if isinstance(setting.value, str) else repr(setting.value))
            parts[setting.label] = text if len(text) <= 80 else digest(text)
    parts |= {name: value for name, value in job.environment.items() if is_carried(name) and name != "PYTHONPATH"}
    parts |= job.packages | {f"--map {knob}": place for knob, place in job.mapped.items()}
    parts["GPUs"] = _tally(_cards(node, job) for node in nodes)
    if any(node.gpus is not None for node in nodes):
        held = max((gpu.used_bytes for node in nodes for gpu in node.gpus or ()), default=0)
        parts["GPU memory that others hold"] = f"{held // GiB} GiB"
    parts["host memory"] = _tally(
        f"{round(limit / GiB)} GiB" for limit in {n.name: n.host_bytes for n in nodes}.values()
    )
    if memory_limit_bytes:
        parts["--memory-limit"] = f"{memory_limit_bytes:,} bytes"
    return parts


def _cards(node: Node, job: Job) -> str:
    if node.gpus is None:
        return f"unknown ({len(job.environment.get('CUDA_VISIBLE_DEVICES', '').split(','))} listed)"
    return ", ".join(sorted(f"{gpu.name} {size(gpu.total_bytes)}" for gpu in node.gpus)) or "none"


def _tally(texts: Iterable[str]) -> str:
    """Without names and order: any allocation of the same shape gives the same."""
    counts = Counter(texts)
    if counts.total() == 1:
        return next(iter(counts))
    return "; ".join(f"{count} × ({text})" for text, count in sorted(counts.items()))


def variant(job: Job) -> str:
    """Of what the fingerprint leaves out. Gradients are compared only between launches that share it."""
    return digest([(s.label, s.value) for s in job.settings() if s.is_volatile and not s.is_output])


def changes(old: Parts, new: Parts) -> list[str]:
    def told(label: str) -> str:
        if label.startswith(CONTENTS):
            return f"the {label}"
        return f"{label} ({old.get(label, 'not set')} → {new.get(label, 'not set')})"

    return [told(label) for label in {**new, **old} if old.get(label) != new.get(label)]


def length(job: Job) -> str:
    """Of the settings that say how long it trains."""
    own = (
        s for s in job.settings() if s.is_volatile and re.search(r"(max|num|total|train).*(steps|iters)|epochs", s.name)
    )
    return digest([(s.label, s.value) for s in own])
