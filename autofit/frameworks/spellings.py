"""The knobs' usual spellings, narrowed for a framework or guessed for a script, and the values that they hold."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace

from autofit.config.refs import truth, whole_number
from autofit.core.candidate import Value
from autofit.knobs import KNOBS, SPLIT
from autofit.knobs.domains import Numbers
from autofit.knobs.spelling import NOT_TRAINING, Spelling

SPELLINGS = {knob.name: knob.spellings for knob in KNOBS.values() if knob.spellings}
LIKELY = {knob.name: re.compile(knob.likely_names) for knob in KNOBS.values() if knob.likely_names}
# The samples of an update, from which a script may work out its accumulation.
UPDATE = re.compile(NOT_TRAINING + r".*batch(_size)?$")


def number_for(knob: str, raw: object) -> int | None:
    """None unless it is one of the knob's numbers: a cutoff of 0 or -1 means that there is none."""
    number = whole_number(raw)
    domain = KNOBS[knob].domain
    is_valid = number is not None and isinstance(domain, Numbers) and number >= domain.least
    return number if is_valid else None


def decode(knob: str, spelling: Spelling, raw: object) -> Value:
    if spelling.values is None:
        return number_for(knob, raw)
    for value, spelled in spelling.values.items():
        matches = truth(raw) is spelled if isinstance(spelled, bool) else str(raw) == str(spelled)
        if matches:
            return value
    return None


def among(spellings: tuple[Spelling, ...], known: Collection[str]) -> tuple[Spelling, ...]:
    """The spellings with only the names that a framework knows. If nothing is known of it, they stay whole."""
    if not known:
        return spellings
    narrowed = (replace(usual, names=tuple(name for name in usual.names if name in known)) for usual in spellings)
    return tuple(spelling for spelling in narrowed if spelling.names)


def names_split(name: str) -> bool:
    usual = any(name in spelling.names for knob in SPLIT for spelling in SPELLINGS[knob])
    return usual or any(pattern.match(name) for pattern in (UPDATE, *(LIKELY[knob] for knob in SPLIT)))


def for_mapped(knob: str, name: str) -> Spelling:
    """The values to write to a setting that --map has named."""
    known = next((spelling for spelling in SPELLINGS[knob] if name in spelling.names), None)
    if known is None and knob == "quantization":
        bits = next((value for value in ("4bit", "8bit") if value[0] in name), None)
        if bits:
            return Spelling((name,), {bits: True, "none": False})
        return Spelling((name,), {value: value for value in KNOBS[knob].choices})
    return known or SPELLINGS[knob][0]
