"""Where one setting lives. Whoever edits through a Place need not know which kind it is."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from autofit.config.argv import Argv
from autofit.config.document import Document, Keys
from autofit.core.facts import Flag

_TRUTH = dict.fromkeys(("true", "yes", "y", "t", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "n", "f", "off", "0"), False
)


def truth(value: Any) -> bool:
    return _TRUTH.get(value.lower(), bool(value)) if isinstance(value, str) else bool(value)


def whole_number(value: Any) -> int | None:
    """Also from 2.0 and 1e3, which YAML leaves as text."""
    text = str(value).strip()
    is_number = re.fullmatch(r"[0-9]{1,15}(\.[0-9]*)?([eE]\+?0?[0-9])?", text)
    return int(float(text)) if is_number and float(text).is_integer() else None


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


class SettingRef(Protocol):
    def present(self) -> bool: ...

    def get(self) -> Any:
        """None if it is not present."""

    def set(self, value: Any) -> None: ...

    def clear(self) -> None: ...


@dataclass
class KeyRef:
    document: Document
    keys: Keys

    def present(self) -> bool:
        return self.document.has(self.keys)

    def get(self) -> Any:
        return self.document.get(self.keys)

    def set(self, value: Any) -> None:
        self.document.set(self.keys, value)

    def clear(self) -> None:
        self.document.remove(self.keys)


@dataclass
class FlagRef:
    words: Argv
    name: str
    parsed_as: Sequence[Flag] = ()  # the parser's options that set the same thing, this one first

    def present(self) -> bool:
        return any(self.words.find(name) for name in (self.name, *self._names()))

    def _names(self) -> list[str]:
        return [name for flag in self.parsed_as for name in flag.names]

    def get(self) -> Any:
        use = self.words.find(self.name)
        return None if use is None else True if use.value is None else use.value

    def set(self, value: Any) -> None:
        if value is None:
            self.clear()
        elif isinstance(value, bool):
            self._switch(value)
        else:
            self.words.set(self.name, _as_text(value))

    def _switch(self, on: bool) -> None:
        flag = self.parsed_as[0] if self.parsed_as else None
        use = self.words.find(self.name)
        negations = [name for name in self._names() if name.startswith(("--no-", "--no_")) and name != self.name]
        for name in negations:
            self.words.remove(name)
        if flag and flag.text_is_true and not on:
            self.words.set(self.name, "")
        elif flag.takes_value if flag else use and use.value is not None:
            capitals = bool(use and use.value and use.value[:1].isupper())
            digits = bool(use and use.value in ("0", "1"))
            self.words.set(self.name, str(int(on)) if digits else str(on) if capitals else _as_text(on))
        elif on:
            self.words.set(self.name, None)
        else:
            self.words.remove(self.name)
            if negations:
                self.words.set(negations[0], None)

    def clear(self) -> None:
        self.words.remove(self.name)


@dataclass
class WordRef:
    """A bare argument, or a Hydra-style override when it has a prefix such as "train.batch="."""

    words: Argv
    prefix: str = ""
    index: int | None = None

    def _find(self) -> int | None:
        if self.index is not None:
            return self.index
        found = [index for index, word in enumerate(self.words.words) if word.lstrip("+").startswith(self.prefix)]
        return found[-1] if found else None

    def present(self) -> bool:
        return self._find() is not None

    def get(self) -> Any:
        index = self._find()
        return (
            None
            if index is None
            else self.words.words[index].split("=", 1)[-1]
            if self.prefix
            else self.words.words[index]
        )

    def set(self, value: Any) -> None:
        index = self._find()
        if index is None:
            # Beside the others: argparse takes Hydra's overrides only as one run of words.
            words = self.words.words
            others = [at + 1 for at in self.words.positionals() if "=" in words[at]]
            words.insert(max(others, default=len(words)), self.prefix + _as_text(value))
        else:
            name = self.words.words[index].partition("=")[0] + "=" if self.prefix else ""
            self.words.words[index] = name + _as_text(value)

    def clear(self) -> None:
        if (index := self._find()) is not None:
            del self.words.words[index]


@dataclass
class VariableRef:
    environment: dict[str, str]
    name: str

    def present(self) -> bool:
        return self.name in self.environment

    def get(self) -> Any:
        return self.environment.get(self.name)

    def set(self, value: Any) -> None:
        self.environment[self.name] = _as_text(value)

    def clear(self) -> None:
        self.environment.pop(self.name, None)


@dataclass
class JsonTextRef:
    """A key of a mapping that is given as JSON text, as Trainer's flags take one."""

    outer: SettingRef
    keys: Keys

    def _document(self) -> Document:
        text = self.outer.get()
        is_mapping = isinstance(text, str) and text.startswith("{") and not inline_json_fault(self.outer)
        return Document.new("inline.json", json.loads(text) if is_mapping else {})

    def present(self) -> bool:
        return self._document().has(self.keys)

    def get(self) -> Any:
        return self._document().get(self.keys)

    def set(self, value: Any) -> None:
        document = self._document()
        document.set(self.keys, value)
        self.outer.set(json.dumps(document.data))

    def clear(self) -> None:
        document = self._document()
        document.remove(self.keys)
        self.outer.set(json.dumps(document.data))


def inline_json_fault(place: SettingRef) -> str | None:
    text = place.get()
    try:
        if isinstance(text, str) and text.startswith("{"):
            json.loads(text)
    except (ValueError, RecursionError) as error:
        return str(error)
    return None


def inside(place: SettingRef, *keys: str) -> SettingRef:
    """A key of the mapping that `place` holds."""
    if isinstance(place, KeyRef) and not isinstance(place.get(), str):
        return KeyRef(place.document, (*place.keys, *keys))
    return JsonTextRef(place, keys)


def where(place: SettingRef) -> str:
    """For a message."""
    if isinstance(place, KeyRef):
        line = place.document.line_of(place.keys)
        return f"{place.document.path}, line {line}" if line else str(place.document.path)
    return "the environment" if isinstance(place, VariableRef) else "the command"


def as_mapped(place: SettingRef) -> str | None:
    """As --map takes it."""
    if isinstance(place, KeyRef):
        return f"{place.document.path}:{'.'.join(place.keys)}"
    if isinstance(place, VariableRef):
        return f"env:{place.name}"
    return place.name if isinstance(place, FlagRef) else place.prefix if isinstance(place, WordRef) else None
