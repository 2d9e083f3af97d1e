"""What is known of a job without a launch, as named parts, so that a change can be told in words."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from autofit.config.editor import mentioned_paths
from autofit.config.installed import WATCHED
from autofit.config.refs import KeyRef
from autofit.config.setting_roles import Setting, is_carried, is_of_the_place, matters
from autofit.core.facts import Facts
from autofit.core.paths import portable
from autofit.core.units import GiB, size
from autofit.hardware import amd, slurm
from autofit.hardware.node import Node
from autofit.job.job import Job
from autofit.secrets.hiding import Secrets
from autofit.secrets.names import is_secret_name
from autofit.store import contents, file_names
from autofit.store.contents import digest as digest
from autofit.store.file_names import FileNames
from autofit.store.file_names import Parts as Parts
from autofit.store.files import read_json
from autofit.store.folder import RUNS
from autofit.store.reads import Change, Kind

CONTENTS = "contents of "
SCRIPT = "script name"  # a part that every fingerprint has
_MACHINE = ("GPUs", "GPU memory that others hold", "host memory", "--memory-limit")
_HASHED = "#"
_LENGTH = re.compile(r"(max|num|total|train).*(steps|iters)|epochs")
_TOO_PLAIN_TO_HIDE = re.compile(r".{0,5}|[-+.\de]{1,10}")  # numbers, switches and words such as sdpa


def _kept(text: str) -> str:
    """Any text may be a secret, so only its hash is stored."""
    return text if _TOO_PLAIN_TO_HIDE.fullmatch(text) else _HASHED + digest(text)


def default_folder(job: Job) -> Path:
    """Named by the job's identity: its script, its config files and its model."""
    paths = [os.path.relpath(path) for path in (job.script or job.target, *job.config_paths)]
    stems = [Path(path).stem for path in paths[:2]]
    if not job.script:
        stems[0] = job.target  # a module's name, of which the last part is no suffix
    name = re.sub(r"[^\w.-]+", "_", "-".join(dict.fromkeys(stems)))[:60]
    without_model = RUNS / f"{name}-{digest(paths)[:6]}"
    models = [setting for setting in job.settings if setting.names_model]
    if not models or _holds_result_for(without_model, models):
        return without_model
    return RUNS / f"{name}-{digest([paths, [_text(model, job, job.secrets) for model in models]])[:6]}"


def _holds_result_for(folder: Path, models: list[Setting]) -> bool:
    """Release 0.1 left the model out of the folder's name, and its results are used where they are."""

    def names_them(result: dict[str, Parts]) -> bool:
        stored = result["fingerprint"]
        return all(stored.get(own.label) in (own.value, digest(own.value), _kept(own.value)) for own in models)

    return bool(read_json(folder / "result.json", names_them))


def _inputs(job: Job) -> Parts:
    """The files that the settings name. Their dates, folders, and all else that the job reads are in its `Reads`."""
    homes = dict.fromkeys([Path.cwd(), *(path.absolute().parent for path in job.config_paths)])
    outputs = (home / setting.value for setting in job.settings if setting.is_output for home in homes)
    skipped = {*(Path(os.path.normpath(path)) for path in outputs), *job.files}
    parts: Parts = {}
    texts = {text for setting in job.settings if setting.is_input for text in mentioned_paths(setting.value)}
    for text in sorted(texts):
        for path in (Path(os.path.normpath(home / os.path.expanduser(text))) for home in homes):
            if path not in skipped and os.path.isfile(path):
                parts.setdefault(CONTENTS + portable(text), contents.without_date(contents.of_file(path)))
    return parts


def sources(paths: Iterable[str]) -> Parts:
    return {CONTENTS + os.path.relpath(path): contents.of_file(path) for path in paths}


def _text(setting: Setting, job: Job, secrets: Secrets) -> str:
    text = secrets.hide(setting.value if isinstance(setting.value, str) else repr(setting.value))
    job_id = slurm.job_id(job.environment) or ""
    if len(job_id) > 3 and text != job_id:  # a short id could be any number
        text = re.sub(rf"(?<!\d){job_id}(?!\d)", "%j", text)
    return text


def of_settings(job: Job) -> Parts:
    """Of the command, its files and its variables."""
    names = FileNames(job.files)
    parts = {}
    for setting in job.settings:
        if setting.is_volatile or is_secret_name(setting.name):
            continue
        text = _text(setting, job, job.secrets)
        if not isinstance(setting.ref, KeyRef):  # $PWD/x on the command line is x in every checkout
            text = portable(text)
        parts[names.label(setting)] = _kept(text)
        if name := names.named_by(setting):
            parts[file_names.NAMED_BY + names.label(setting)] = name
    carried = (name for name in job.environment if is_carried(name) and name != "PYTHONPATH")
    return parts | {name: _kept(job.environment[name]) for name in carried}


def take(job: Job, nodes: Sequence[Node], memory_limit_bytes: int | None) -> Parts:
    """All but the sources, which only a launch shows."""
    parts = of_settings(job)
    parts |= job.packages | {f"--map {knob}": place for knob, place in job.mapped.items()}
    parts["GPUs"] = _tally(_cards(node, job) for node in nodes)
    if any(node.gpus is not None for node in nodes):
        held = max((gpu.used_bytes for node in nodes for gpu in node.gpus or ()), default=0)
        parts["GPU memory that others hold"] = f"{held // GiB} GiB"
    host_bytes = {node.name: node.host_bytes for node in nodes}
    parts["host memory"] = _tally(f"{round(limit / GiB)} GiB" for limit in host_bytes.values())
    if memory_limit_bytes:
        parts["--memory-limit"] = f"{memory_limit_bytes:,} bytes"
    return parts | _inputs(job)


def _cards(node: Node, job: Job) -> str:
    if node.amd_gpus and amd.is_rocm(job.packages.get("torch", "")):  # many a CPU has an AMD GPU that no job uses
        return ", ".join(sorted(node.amd_gpus))
    if node.cuda_gpus:
        return ", ".join(sorted(node.cuda_gpus))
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
    """Of what the fingerprint leaves out and the first updates depend on. Only launches that share it are compared."""
    return contents.of_settings(setting for setting in job.settings if setting.shapes_updates)


def training(job: Job) -> str:
    """The same for each launch of one training: of what it trains on, how, and where it saves."""
    own = (one for one in job.settings if one.is_input or one.shapes_updates or one.names_run)
    settings = [(one.label, one.value) for one in own if not one.names_checkpoint]
    read = (name for name in sorted(job.environment) if re.search(rf"""["']{re.escape(name)}["']""", job.code.text))
    telling = (name for name in read if matters(name, by_script=True) or Setting(name.lower(), "").is_volatile)
    variables = [(name, job.environment[name]) for name in telling if not is_of_the_place(name)]
    return digest(job.secrets.hide_within([*settings, *variables]))


def identity(parts: Parts) -> str:
    """The same for two fingerprints that have no differences."""
    return digest(file_names.values_by_role(parts))


def hardware(parts: Parts) -> tuple[str, str]:
    """The GPUs and the --memory-limit."""
    return parts.get("GPUs", ""), parts.get("--memory-limit", "")


def differences(old: Parts, new: Parts, adopted: Parts | None = None) -> list[Change]:
    """A setting that has its value in `adopted` is not counted."""
    if not file_names.has_roles(old) and not adopted:
        new = file_names.without_roles(new)
    before = file_names.by_role(old)
    after = file_names.by_role(new)
    tuned = file_names.values_by_role(adopted or {})
    changes = []
    for key, (label, _) in (after | before | after).items():  # in today's order, and with today's names
        was = before[key][1] if key in before else None
        now = after[key][1] if key in after else None
        if was != now and not (adopted and now == tuned.get(key) and (now is not None or _is_setting(label))):
            changes.append(_change(label, was or "not set", now or "not set"))
    return changes


def _is_setting(label: str) -> bool:
    return not (label.startswith((CONTENTS, "--map ")) or label in _MACHINE or label in WATCHED)


def _change(label: str, before: str, after: str) -> Change:
    if label.startswith(CONTENTS):
        kind = Kind.SETTING if contents.is_config(label) else Kind.DATA
        return Change(Kind.CODE if label.endswith(".py") else kind, f"the {label}")
    is_hidden = before.startswith(_HASHED) or after.startswith(_HASHED)
    kind = Kind.MACHINE if label in _MACHINE else Kind.SETTING
    return Change(kind, label if is_hidden else f"{label} ({before} → {after})", label)


def length(job: Job) -> str:
    """Of the settings that say how long it trains."""
    volatile = (setting for setting in job.settings if setting.is_volatile)
    return contents.of_settings(setting for setting in volatile if _LENGTH.search(setting.name))


def order(job: Job, ranks: int) -> str:
    """Of what decides whether rebalanced batches make the job's own updates. On several ranks later epochs may not."""
    seeds = contents.of_settings(own for own in job.settings if own.shapes_updates and own.name.endswith("seed"))
    return digest([seeds, length(job)]) if ranks > 1 else seeds


def schedule(job: Job, facts: Facts | None) -> str:
    """Of the length and the warm-up, but for Trainer's own settings, which it always counts in updates."""
    trainers = facts.trainer.fields if facts and facts.trainer else ()
    return contents.of_settings(own for own in job.settings if own.is_schedule and own.name not in trainers)
