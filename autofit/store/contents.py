"""Hashes of values and of files, such that a copy has the same and a new learning rate changes nothing."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import yaml

from autofit.config.setting_roles import Setting
from autofit.core.units import MiB
from autofit.frameworks.knob_settings import is_batch_setting

WHOLE_BYTES = 16 * MiB
_EDGE_BYTES = MiB
_CONFIG_BYTES = 64 * 1024  # a larger YAML or JSON file is data
_DATED = " of "
_YAML = (".yaml", ".yml")


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def of_settings(settings: Iterable[Setting]) -> str:
    return digest([(setting.place, setting.value) for setting in settings])


def is_config(path: str) -> bool:
    return path.lower().endswith((*_YAML, ".json", ".toml", ".ini", ".cfg", ".gin"))


def _leaves(value: object, label: str, depth: int = 0) -> Iterator[Setting]:
    if isinstance(value, dict) and depth < 8:
        for key, item in value.items():
            yield from _leaves(item, f"{label}.{key}" if depth else f"{label}: {key}", depth + 1)
    else:
        yield Setting(label, value)


def settings_in(path: str) -> list[Setting] | None:
    """Of a small YAML or JSON mapping that the script opens by itself."""
    with contextlib.suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
        if path.lower().endswith((*_YAML, ".json")) and os.path.getsize(path) <= _CONFIG_BYTES:
            content = Path(path).read_bytes()
            if b"*" in content and b"&" in content:  # aliases can expand without bound
                return None
            data = yaml.load(content, yaml.BaseLoader) if path.lower().endswith(_YAML) else json.loads(content)
            return list(_leaves(data, "file")) if isinstance(data, dict) else None
    return None


def of_split(path: str) -> str:
    """What a config says of the batch. A flag that autofit adds would hide a change to it."""
    return of_settings(setting for setting in settings_in(path) or () if is_batch_setting(setting.name))


def of_volatile(path: str) -> str:
    return of_settings(setting for setting in settings_in(path) or () if setting.shapes_updates)


def of_file(path: str | Path) -> str:
    """Of a large file only the ends are read, so its date follows the hash."""
    # Not JSON, whose "name" or "output" is as likely to be data.
    if str(path).lower().endswith(_YAML) and (settings := settings_in(str(path))):
        # A file such as model.yaml has the model's name at its top.
        return of_settings(setting for setting in settings if not setting.is_harmless or setting.label == "file: name")
    with contextlib.suppress(OSError), open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size <= WHOLE_BYTES:
            return hashlib.sha256(file.read()).hexdigest()[:16]
        head = file.read(_EDGE_BYTES)
        file.seek(-_EDGE_BYTES, os.SEEK_END)
        ends = digest([hashlib.sha256(head + file.read()).hexdigest(), status.st_size])
        return f"{ends}{_DATED}{status.st_mtime_ns}"
    return "missing"


def without_date(content_hash: str) -> str:
    """For a file in another checkout, where every date is new."""
    return content_hash.partition(_DATED)[0]


def bytes_read(size: int) -> int:
    """By `of_file`."""
    return size if size <= WHOLE_BYTES else 2 * _EDGE_BYTES
