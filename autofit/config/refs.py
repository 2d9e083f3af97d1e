"""Where one setting lives. Whoever edits through a SettingRef need not know which kind it is."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from autofit.config.argv import Argv
from autofit.config.document import Document, Keys
from autofit.config.syntax import json_tree
from autofit.core.facts import Flag

_FALSE_WORDS = ("", "false", "no", "n", "f", "off", "0")


def truth(value: object) -> bool:
    return value.lower() not in _FALSE_WORDS if isinstance(value, str) else bool(value)


def whole_number(value: object) -> int | None:
    """Also from 2.0 and 1e3, which YAML leaves as text."""
    text = str(value).strip()
    is_number = re.fullmatch(r"[0-9]{1,15}(\.[0-9]*)?([eE]\+?0?[0-9])?", text)
    return int(float(text)) if is_number and float(text).is_integer() else None


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


class SettingRef:
    """A flag, a key or a variable, which the job may or may not set. The methods here are those of `NOWHERE`."""

    def __bool__(self) -> bool:
        return self is not NOWHERE

    def get(self) -> Any:
        """None if it is not present."""

    def set(self, value: object) -> None: ...

    def clear(self) -> None: ...

    def present(self) -> bool:
        return self.get() is not None

    def is_on(self) -> bool:
        return truth(self.get())


NOWHERE = SettingRef()  # of a setting that the job cannot have: it is false, reads as absent, and takes no value


@dataclass
class KeyRef(SettingRef):
    document: Document
    keys: Keys

    def present(self) -> bool:
        return self.document.has(self.keys)

    def get(self) -> Any:
        return self.document.get(self.keys)

    def set(self, value: object) -> None:
        self.document.set(self.keys, value)

    def clear(self) -> None:
        self.document.remove(self.keys)


@dataclass
class FlagRef(SettingRef):
    argv: Argv
    name: str
    parsed_as: Sequence[Flag] = ()  # the parser's options that set the same thing, this one first

    def present(self) -> bool:
        return self.argv.find(self.name, *self._names()) is not None

    def _names(self) -> list[str]:
        return [name for flag in self.parsed_as for name in flag.names]

    def get(self) -> str | bool | None:
        use = self.argv.find(self.name)
        if use is None:
            return None
        return True if use.value is None else use.value

    def set(self, value: object) -> None:
        if value is None:
            self.clear()
        elif any(flag.is_python for flag in self.parsed_as):
            self.clear()  # the last word counts, also against a config file among them
            self.argv.words.append(f"{self.name}={value}")
        elif isinstance(value, bool):
            self._switch(value)
        else:
            self.argv.set(self.name, _as_text(value))

    def _switch(self, on: bool) -> None:
        flag = self.parsed_as[0] if self.parsed_as else None
        typed = self.argv.get(self.name)
        takes_value = flag.takes_value if flag else typed is not None
        negations = [name for name in self._names() if name.startswith(("--no-", "--no_")) and name != self.name]
        self.argv.remove(*negations)
        if flag and flag.text_is_true and not on:
            self.argv.set(self.name, "")
        elif takes_value:
            self.argv.set(self.name, _in_the_style_of(typed or "", on))
        elif on:
            self.argv.set(self.name, None)
        else:
            self.argv.remove(self.name)
            if negations:
                self.argv.set(negations[0], None)

    def clear(self) -> None:
        self.argv.remove(self.name)


def _in_the_style_of(typed: str, on: bool) -> str:
    if typed in ("0", "1"):
        return str(int(on))
    return str(on) if typed[:1].isupper() else _as_text(on)


@dataclass
class ArgumentRef(SettingRef):
    """A bare argument."""

    argv: Argv
    index: int

    def get(self) -> str:
        return self.argv.words[self.index]

    def set(self, value: object) -> None:
        self.argv.words[self.index] = _as_text(value)


@dataclass
class OverrideRef(SettingRef):
    """A word such as train.batch=8, as Hydra and OmegaConf take it."""

    argv: Argv
    prefix: str  # up to the "="

    def _index(self) -> int | None:
        found = (index for index, word in enumerate(self.argv.words) if word.lstrip("+").startswith(self.prefix))
        return max(found, default=None)

    def get(self) -> str | None:
        index = self._index()
        return None if index is None else self.argv.words[index].partition("=")[2]

    def set(self, value: object) -> None:
        words = self.argv.words
        index = self._index()
        if index is None:
            # Beside the others: argparse takes Hydra's overrides only as one run of words.
            others = [at + 1 for at in self.argv.positionals() if "=" in words[at]]
            words.insert(max(others, default=len(words)), self.prefix + _as_text(value))
        else:
            words[index] = f"{words[index].partition('=')[0]}={_as_text(value)}"

    def clear(self) -> None:
        if (index := self._index()) is not None:
            del self.argv.words[index]


@dataclass
class VariableRef(SettingRef):
    environment: dict[str, str]
    name: str

    def get(self) -> str | None:
        return self.environment.get(self.name)

    def set(self, value: object) -> None:
        self.environment[self.name] = _as_text(value)

    def clear(self) -> None:
        self.environment.pop(self.name, None)


@dataclass
class JsonTextRef(SettingRef):
    """A key of a mapping that is given as JSON text, as Trainer's flags take one."""

    outer: SettingRef
    keys: Keys

    def _document(self) -> Document:
        text = self.outer.get()
        if not (isinstance(text, str) and text.startswith("{")) or inline_json_fault(self.outer):
            text = "{}"
        return Document.new("inline.json", json.loads(text))

    def present(self) -> bool:
        return self._document().has(self.keys)

    def get(self) -> Any:
        return self._document().get(self.keys)

    def set(self, value: object) -> None:
        document = self._document()
        document.set(self.keys, value)
        self.outer.set(json.dumps(document.data))

    def clear(self) -> None:
        document = self._document()
        if document.has(self.keys):
            document.remove(self.keys)
            self.outer.set(json.dumps(document.data))


def inline_json_fault(ref: SettingRef) -> str | None:
    text = ref.get()
    try:
        if isinstance(text, str) and text.startswith("{"):
            json.loads(text)
            json_tree(text)  # which bounds its depth and size
    except (ValueError, RecursionError) as error:
        return str(error)
    return None


def inside(ref: SettingRef, *keys: str) -> SettingRef:
    """A key of the mapping that `ref` holds."""
    if isinstance(ref, KeyRef) and not isinstance(ref.get(), str):
        return KeyRef(ref.document, (*ref.keys, *keys))
    return JsonTextRef(ref, keys) if ref else NOWHERE


def where(ref: SettingRef) -> str:
    """The setting's place, as a message names it."""
    if isinstance(ref, KeyRef):
        line = ref.document.line_of(ref.keys)
        return f"{ref.document.path}, line {line}" if line else str(ref.document.path)
    return "the environment" if isinstance(ref, VariableRef) else "the command"


def as_mapped(ref: SettingRef) -> str | None:
    """The setting's place, as --map takes it."""
    if isinstance(ref, KeyRef):
        return f"{ref.document.path}:{'.'.join(ref.keys)}"
    if isinstance(ref, VariableRef):
        return f"env:{ref.name}"
    if isinstance(ref, OverrideRef):
        return ref.prefix
    return ref.name if isinstance(ref, FlagRef) else None
