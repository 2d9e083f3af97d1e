"""A script's settings: its flags, the config files that they name, its overrides and the variables that it reads."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from autofit.config.argv import canonical
from autofit.config.document import SUFFIXES, Document
from autofit.config.editor import JobEditor
from autofit.config.reading import LARGEST_BYTES
from autofit.config.refs import FlagRef, KeyRef, SettingRef, VariableRef, WordRef, whole_number
from autofit.core.errors import UsageError
from autofit.core.facts import Facts, Flag

_CONFIG_FLAG = re.compile(r"c|cfg|conf|yaml|recipe|params|hparams|args_file|((train|training)_)?config(_file|_path)?")
# Their keys have the names of knobs and mean something else.
_FOREIGN = re.compile(
    r"fsdp|deepspeed|accelerator|_kwargs$|^(eval|val|dev$|test|generat|inference|tokenizer|preprocess)"
)
_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w.]*)=")
_VARIABLE = re.compile(r"""(?:environ\.get\(|getenv\(|environ\[)\s*["']([A-Z][A-Z0-9_]*)["'](?:\s*,\s*["']?(\d+))?""")


class ScriptSettings:
    def __init__(self, editor: JobEditor, facts: Facts, code: str = "") -> None:
        self.editor = editor
        self._facts = facts
        self._variables = {name.lower(): whole_number(default) for name, default in _VARIABLE.findall(code)}
        self._words = editor.arguments
        self._words.valueless |= {canonical(n) for flag in facts.flags if not flag.takes_value for n in flag.names}
        self.configs = [editor.follow(place) for place in self._config_places()]

    def _config_places(self) -> list[SettingRef]:
        places: list[SettingRef] = []
        for use in self._words.uses():
            name, suffix = canonical(use.name), Path(use.value or "").suffix.lower()
            if (
                use.value is None
                or "://" in use.value
                or suffix not in SUFFIXES
                or _FOREIGN.search(name)
                or name == "config_name"
            ):  # Hydra's
                continue
            named = _CONFIG_FLAG.fullmatch(name)
            if named or (suffix != ".json" and self.editor.can_read(use.value)):
                places.append(FlagRef(self._words, use.name))
        for index in self._words.positionals():
            word = self._words.words[index]
            suffix = Path(word).suffix.lower()
            is_path = not _OVERRIDE.match(word) and "://" not in word
            if suffix in SUFFIXES and is_path and not (suffix == ".json" and _is_data(word)):
                places.append(WordRef(self._words, index=index))
        return places

    def _flag(self, name: str) -> FlagRef | None:
        """The parser's option of this name, if it has one."""
        for flag in self._facts.flags:
            spelled = [typed for typed in flag.names if canonical(typed) == name]
            if spelled:
                siblings = [other for other in self._facts.flags if other.dest == flag.dest and other is not flag]
                typed = next((other for other in spelled if self._words.find(other)), spelled[0])
                return FlagRef(self._words, typed, [flag, *siblings])
        return None

    def find(self, name: str) -> SettingRef | None:
        """Where the job sets this."""
        return next(self.find_all(name), None)

    def find_all(self, name: str) -> Iterator[SettingRef]:
        """The command line wins over a file, a later file over an earlier one, and an outer key over an inner."""
        flag = self._flag(name) or FlagRef(self._words, f"--{name}")
        if flag.present():
            yield flag
            return
        overrides = [
            m[1] for word in reversed(self._words.words) if (m := _OVERRIDE.match(word)) and _leaf(m[1]) == name
        ]
        yield from (WordRef(self._words, path + "=") for path in overrides)
        for document in reversed(self.configs):
            for keys, mapping in document.mappings(_FOREIGN):
                paths = [(*keys, key) for key in mapping if isinstance(key, str) and canonical(key) == name]
                yield from (KeyRef(document, path) for path in paths if ".".join(path) not in overrides)
        if (variable := self._variable(name)) and variable.present():
            yield variable

    def _variable(self, name: str) -> SettingRef | None:
        return VariableRef(self.editor.environment, name.upper()) if name in self._variables else None

    def names(self) -> list[str]:
        """Of all that the job sets or would take."""
        typed = (label.rpartition(" ")[2] for label, _, place in self.settings() if place)
        keys = (key for document in self.configs for _, mapping in document.mappings(_FOREIGN) for key in mapping)
        parsed = (flag.names[-1] for flag in self._facts.flags)
        found: Iterable[Any] = (*typed, *keys, *parsed, *self._facts.keys, *self._facts.overrides, *self._variables)
        return list(dict.fromkeys(filter(None, (_leaf(name) for name in found if isinstance(name, str)))))

    def top_level(self) -> dict[str, SettingRef]:
        """The names that a framework's parser gets, each at the place that counts."""
        places: dict[str, SettingRef] = {str(k): KeyRef(file, (str(k),)) for file in self.configs for k in file.data}
        for label, _, place in self.settings():
            if place and not isinstance(place, VariableRef):
                places[label.removeprefix("--").partition(".")[0]] = place
        return places

    def offer(self, name: str) -> SettingRef | None:
        """Where the job would take this, which it does not set now."""
        if name in self._facts.keys:
            return self._beside(list(self._facts.keys), name) or self._flag(name)
        if place := self._flag(name) or self._variable(name):
            return place
        if path := self._override(name):
            return WordRef(self._words, path + "=")
        # TrainingArguments(**config): nothing tells but a trial.
        fields = self._facts.trainer.fields if self._facts.trainer else ()
        return self._beside(fields, name) if name in fields else None

    def _override(self, name: str) -> str | None:
        return next((path for path in self._facts.overrides if _leaf(path) == name), None)

    def place(self, name: str) -> SettingRef | None:
        return self.find(name) or self.offer(name)

    def _beside(self, siblings: Sequence[str], name: str) -> SettingRef | None:
        counted = [
            (sum(key in siblings for key in mapping), KeyRef(document, (*keys, name)))
            for document in reversed(self.configs)
            for keys, mapping in document.mappings(_FOREIGN)
        ]
        count, place = max(counted, key=lambda pair: pair[0], default=(0, None))
        return place if count or (name in self._facts.keys and place) else None

    def default(self, name: str) -> int | None:
        flags: Iterator[Flag] = (flag for flag in self._facts.flags if name in map(canonical, flag.names))
        composed = self._facts.overrides.get(self._override(name) or "")
        parsed = next((flag.value for flag in flags), None)
        defaults = (self._facts.keys.get(name), parsed, composed, self._variables.get(name))
        return next((default for default in defaults if default is not None), None)

    def mapped(self, knob: str, text: str) -> tuple[str, SettingRef]:
        """The place that --map names, and its own name."""
        if text.startswith("-"):
            return canonical(text), self._flag(canonical(text)) or FlagRef(self._words, text)
        if text.endswith("="):
            return text[:-1].rpartition(".")[2], WordRef(self._words, text.lstrip("+"))
        file, _, keys = text.rpartition(":")
        if file == "env" and keys.isidentifier():
            return keys.lower(), VariableRef(self.editor.environment, keys)
        if not file or not all(keys.split(".")):
            hint = f"give a flag ({knob}=--name), a key ({knob}=x.yaml:a.name) or an override ({knob}=a.name=)."
            raise UsageError(f"--map {knob}={text} does not name a place", hint)
        document = self.editor.read(file)
        if document not in self.configs and self.editor.was_read(document):
            self._adopt(document, knob)
        return keys.rpartition(".")[2], KeyRef(document, tuple(keys.split(".")))

    def _adopt(self, document: Document, knob: str) -> None:
        def names_it(value: str | None) -> bool:
            return bool(value) and os.path.abspath(str(value)) == os.path.abspath(document.path)

        places: list[SettingRef] = [FlagRef(self._words, use.name) for use in self._words.uses() if names_it(use.value)]
        places += [
            WordRef(self._words, index=at) for at in self._words.positionals() if names_it(self._words.words[at])
        ]
        if not places:
            raise UsageError(
                f"--map {knob} names {document.path}, which the command does not",
                "autofit changes a copy of the file, so the script must take its path as an argument.",
            )
        self.configs.append(self.editor.follow(places[0]))

    def settings(self) -> Iterator[tuple[str, Any, SettingRef | None]]:
        """Every flag and argument: its label, its value and its place."""
        for use in self._words.uses():
            yield f"--{canonical(use.name)}", use.value, FlagRef(self._words, use.name)
        for count, index in enumerate(self._words.positionals(), 1):
            word = self._words.words[index]
            if match := _OVERRIDE.match(word):
                yield match[1], word[match.end() :], WordRef(self._words, match[1] + "=")
            else:
                yield f"argument {count}", word, None


def _leaf(path: str) -> str | None:
    """A dotted name's last part, unless it lies in a section whose keys mean something else."""
    *sections, name = path.split(".")
    return None if any(map(_FOREIGN.search, sections)) else canonical(name)


def _is_data(path: str) -> bool:
    """A bare JSON argument may be the training data: large, a list, or one object a line."""
    try:
        if os.path.getsize(path) > LARGEST_BYTES:
            return True
        return not isinstance(json.loads(Path(path).read_bytes()), dict)
    except json.JSONDecodeError as error:
        return error.msg == "Extra data"
    except (OSError, ValueError, RecursionError):
        return not os.path.exists(path)  # it may be a file to write
