"""From the command line and autofit.yaml to Options. The command line wins."""

from pathlib import Path

import yaml

from autofit.config.diagnostics import refuse_faults
from autofit.config.reading import parse, read_text
from autofit.core.errors import UsageError, choices_hint
from autofit.core.options import Options
from autofit.core.units import parse_duration, parse_size
from autofit.knobs import knob_named
from autofit.knobs.base import Knob
from autofit.knobs.domains import Numbers

FILE = Path("autofit.yaml")
_KEYS = ("out", "pin", "allow", "map", "global_batch", "memory_limit", "headroom", "time_budget", "scratch", "recover")
_DATA_ORDER = "data_order"  # --allow takes it beside the knobs
_EMPTY = ("", "~", "null")

Texts = dict[str, list[str]]


def _texts(value: object) -> list[str]:
    if isinstance(value, dict):
        pairs = {key: _texts(item) for key, item in value.items()}
        return [f"{key}={','.join(items)}" for key, items in pairs.items() if items]
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    return [] if str(value).strip().lower() in _EMPTY else [str(value)]


def _from_file(path: Path) -> Texts:
    if not path.exists():
        return {}
    text = read_text(path)
    refuse_faults(parse(path, text)[1])
    # As text: YAML would read `checkpointing: off` as false, and 1:30:00 as a number.
    values = {}
    for key, value in (yaml.load(text, Loader=yaml.BaseLoader) or {}).items():
        name = _plain(str(key))
        if name not in _KEYS:
            raise UsageError(f"{path} has an unknown key {key!r}", choices_hint(name, _KEYS))
        values[name] = _texts(value)
    try:
        _build(values)
    except UsageError as error:
        raise UsageError(f"{path}: {error}", error.hint) from None
    return values


def _pair(option: str, text: str) -> tuple[Knob, str]:
    name, equals, value = text.partition("=")
    knob = knob_named(name)
    if not equals or not value.strip():
        raise UsageError(f"--{option} {text} gives no value", f"write --{option} {knob.name}=VALUE.")
    return knob, value.strip()


def _plain(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def _resume_place(text: str) -> str:
    if place := text.partition("=")[2].strip():
        return place
    raise UsageError(f"--map {text} gives no value", "write --map resume=--FLAG, or name a key or a variable.")


def _percent(text: str) -> float:
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = -1
    if not 0 <= percent < 100:
        raise UsageError(f"headroom cannot be {text!r}", "give a percentage from 0 up to 100, such as 5.")
    return percent / 100


def _build(texts: Texts) -> Options:
    last = {name: values[-1] for name, values in texts.items() if values}
    pins = dict(_pair("pin", text) for text in texts.get("pin", []))
    named = [_plain(name) for text in texts.get("allow", []) for name in text.split(",") if name.strip()]
    allowed = [knob_named(name).name for name in named if name != _DATA_ORDER]
    resume = [text for text in texts.get("map", []) if _plain(text.partition("=")[0]) == "resume"]
    places = [_pair("map", text) for text in texts.get("map", []) if text not in resume]
    if "retune" in texts and "no_tune" in texts:
        raise UsageError("--retune and --no-tune contradict each other", "leave one out.")
    return Options(
        out=Path(last["out"]).expanduser() if last.get("out") else None,
        pins={knob.name: tuple(dict.fromkeys(map(knob.parse, values.split(",")))) for knob, values in pins.items()},
        allowed=tuple(dict.fromkeys(allowed)),
        places={knob.name: place for knob, place in places},
        global_batch=Numbers().parse("the global batch", last["global_batch"]) if "global_batch" in last else None,
        memory_limit_bytes=parse_size(last["memory_limit"]) if "memory_limit" in last else None,
        headroom=_percent(last["headroom"]) if "headroom" in last else Options.headroom,
        time_budget_seconds=parse_duration(last["time_budget"]) if "time_budget" in last else None,
        scratch=Path(last["scratch"]).expanduser() if last.get("scratch") else None,
        retune="retune" in texts,
        no_tune="no_tune" in texts,
        recover=Numbers(least=0).parse("recover", last["recover"]) if "recover" in last else None,
        resume_place=_resume_place(resume[-1]) if resume else None,
        allows_data_order=_DATA_ORDER in named,
    )


def _merged(own: Texts, path: Path | None) -> Texts:
    stored = _from_file(path) if path else {}
    return {name: stored.get(name, []) + own.get(name, []) for name in {**stored, **own}}


def read(own: Texts, path: Path | None = FILE) -> Options:
    return _build(_merged(own, path))


def as_words(own: Texts, path: Path | None = FILE) -> list[str]:
    """The options that take a value, for an autofit that must not depend on the file any more."""
    merged = _merged(own, path)
    return [f"--{name.replace('_', '-')}={text}" for name, texts in merged.items() for text in texts]
