"""A script's settings: its flags, the config files that they name, its overrides and the variables that it reads."""

import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from autofit.config.argv import canonical
from autofit.config.document import SUFFIXES, Document, Keys
from autofit.config.editor import JobEditor
from autofit.config.reading import LARGEST_BYTES
from autofit.config.refs import (
    NOWHERE,
    ArgumentRef,
    FlagRef,
    KeyRef,
    OverrideRef,
    SettingRef,
    VariableRef,
    whole_number,
)
from autofit.config.setting_roles import Setting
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
    """Finds a script's settings by name."""

    def __init__(self, editor: JobEditor, facts: Facts, code: str, schemas: tuple[str, ...]) -> None:
        self.editor = editor
        self.facts = facts
        self.fields = editor.installed.fields(*schemas)  # that the program's source declares; empty if it is not known
        self._variables = {name.lower(): whole_number(default) for name, default in _VARIABLE.findall(code)}
        self._argv = editor.arguments
        self._flags: dict[str | None, list[tuple[Flag, str]]] = {}  # by the last part of each of their names
        for flag in facts.flags:
            for typed in flag.names:
                self._flags.setdefault(_leaf(canonical(typed)), []).append((flag, typed))
        self._overrides = {_leaf(path): path for path in reversed(facts.overrides)}  # the first of each name
        self._argv.valueless |= {canonical(name) for flag in facts.flags if not flag.takes_value for name in flag.names}
        self.configs = [editor.follow(ref) for ref in self._arguments() if self._names_config(ref)]

    def _arguments(self) -> list[FlagRef | ArgumentRef]:
        flags = [FlagRef(self._argv, use.name) for use in self._argv.uses()]
        return [*flags, *(ArgumentRef(self._argv, index) for index in self._argv.positionals())]

    def _names_config(self, ref: FlagRef | ArgumentRef) -> bool:
        path = str(ref.get())
        suffix = Path(path).suffix.lower()
        if suffix not in SUFFIXES or "://" in path:
            return False
        if isinstance(ref, ArgumentRef):
            return not _OVERRIDE.match(path) and not (suffix == ".json" and _is_data(path))
        name = canonical(ref.name)
        if _FOREIGN.search(name) or name == "config_name":  # which is Hydra's
            return False
        return bool(_CONFIG_FLAG.fullmatch(name)) or (suffix != ".json" and self.editor.can_read(path))

    def _flag(self, name: str) -> SettingRef:
        """The parser's option of this name, if it has one."""
        if name not in self._flags:
            return NOWHERE
        flag, typed = min(self._flags[name], key=self._rank)
        siblings = [other for other in self.facts.flags if other.dest == flag.dest and other is not flag]
        return FlagRef(self._argv, typed, [flag, *siblings])

    def _rank(self, spelled: tuple[Flag, str]) -> tuple[bool, ...]:
        """A plain name comes first. Of dotted ones, one that the command has, and then one that holds a number."""
        flag, typed = spelled
        return (True, self._argv.find(typed) is None, flag.value is None) if "." in typed else ()

    def _variable(self, name: str) -> SettingRef:
        return VariableRef(self.editor.environment, name.upper()) if name in self._variables else NOWHERE

    def _override(self, name: str) -> str:
        """The path of the key of this name that Hydra composed, if there is one."""
        return self._overrides.get(name, "")

    def _mappings(self) -> Iterator[tuple[Document, Keys, dict[Any, Any]]]:
        for document in reversed(self.configs):
            for keys, mapping in document.mappings(_FOREIGN):
                yield document, keys, mapping

    def find_all(self, name: str) -> Iterator[SettingRef]:
        """The command line wins over a file, a later file over an earlier one, and an outer key over an inner."""
        flag = self._flag(name) or FlagRef(self._argv, f"--{name}")
        if flag.present():
            yield flag
            return
        matches = map(_OVERRIDE.match, reversed(self._argv.words))
        overrides = [match[1] for match in matches if match and _leaf(match[1]) == name]
        yield from (OverrideRef(self._argv, f"{path}=") for path in overrides)
        for document in reversed(self.configs):
            paths = document.paths_named(name, _FOREIGN)
            yield from (KeyRef(document, path) for path in paths if ".".join(path) not in overrides)
        if self._variable(name).present():
            yield self._variable(name)

    def find(self, name: str) -> SettingRef:
        """Where the job sets this."""
        return next(self.find_all(name), NOWHERE)

    def offer(self, name: str) -> SettingRef:
        """Where the job would take this, which it does not set now."""
        if name in self.facts.keys:
            return self._beside(self.facts.keys, name) or self._flag(name)
        if ref := self._flag(name) or self._variable(name):
            return ref
        if path := self._override(name):
            return OverrideRef(self._argv, f"{path}=")
        # TrainingArguments(**config): nothing tells but a trial.
        fields = self.facts.trainer.fields if self.facts.trainer else ()
        return self._beside(fields, name) if name in fields else NOWHERE

    def _beside(self, siblings: Collection[str], name: str) -> SettingRef:
        """A new key in the mapping that has the most of its siblings."""
        counted = [
            (sum(key in siblings for key in mapping), KeyRef(document, (*keys, name)))
            for document, keys, mapping in self._mappings()
        ]
        count, ref = max(counted, key=lambda pair: pair[0], default=(0, NOWHERE))
        return ref if count or name in self.facts.keys else NOWHERE

    def ref(self, name: str) -> SettingRef:
        return self.find(name) or self.offer(name)

    def get(self, name: str) -> Any:
        return self.find(name).get()

    def is_on(self, name: str) -> bool:
        return self.find(name).is_on()

    def number(self, name: str) -> int | None:
        """As the job sets it, or else its default."""
        return whole_number(self.get(name)) if self.find(name) else self.default(name)

    def number_at(self, ref: SettingRef) -> int | None:
        """The same for a setting that has been found already."""
        if ref.present():
            return whole_number(ref.get())
        return next((self.default(name) for name in self.names() if self.offer(name) == ref), None)

    def default(self, name: str) -> int | None:
        flag = self._flag(name)
        parsed = flag.parsed_as[0].value if isinstance(flag, FlagRef) else None
        composed = self.facts.overrides.get(self._override(name))
        defaults = (self.facts.keys.get(name), parsed, composed, self._variables.get(name))
        return next((default for default in defaults if default is not None), None)

    def names(self) -> list[str]:
        """The names of all that the job sets or would take."""
        typed = (setting.label for setting in self.settings() if setting.ref)
        keys = (key for document in self.configs for _, mapping in document.mappings(_FOREIGN) for key in mapping)
        parsed = (flag.names[-1] for flag in self.facts.flags)
        found = (*typed, *keys, *parsed, *self.facts.keys, *self.facts.overrides, *self._variables)
        leaves = (_leaf(name) for name in found if isinstance(name, str))
        return list(dict.fromkeys(leaf for leaf in leaves if leaf))

    def top_level(self) -> dict[str, SettingRef]:
        """The names that a framework's parser gets, each where it counts."""
        in_files = {key: KeyRef(file, (key,)) for file in self.configs for key in map(str, file.data)}
        typed = (setting for setting in self.settings() if setting.ref)
        return in_files | {setting.label.removeprefix("--").partition(".")[0]: setting.ref for setting in typed}

    def mapped(self, knob: str, text: str) -> tuple[str, SettingRef]:
        """The name and the place of the setting that --map names."""
        if text.startswith("-"):
            name = canonical(text)
            return name.rpartition(".")[2], self._flag(name) or FlagRef(self._argv, text)
        if text.endswith("="):
            return text[:-1].rpartition(".")[2], OverrideRef(self._argv, text.lstrip("+"))
        file, _, keys = text.rpartition(":")
        if file == "env" and keys.isidentifier():
            return keys.lower(), VariableRef(self.editor.environment, keys)
        if not file or not all(keys.split(".")):
            hint = f"give a flag ({knob}=--name), a key ({knob}=x.yaml:a.name) or an override ({knob}=a.name=)."
            raise UsageError(f"--map {knob}={text} does not name a place", hint)
        document = self.editor.read(file)
        if document not in self.configs and document not in self.editor.unreadable:
            path = os.path.abspath(document.path)
            naming = [ref for ref in self._arguments() if os.path.abspath(str(ref.get())) == path]
            if not naming:
                hint = "autofit changes a copy of the file, so the script must take its path as an argument."
                raise UsageError(f"--map {knob} names {document.path}, which the command does not", hint)
            self.configs.append(self.editor.follow(naming[0]))
        return keys.rpartition(".")[2], KeyRef(document, tuple(keys.split(".")))

    def settings(self) -> Iterator[Setting]:
        """Every flag and argument."""
        for use in self._argv.uses():
            yield Setting(f"--{canonical(use.name)}", use.value, FlagRef(self._argv, use.name))
        for count, index in enumerate(self._argv.positionals(), 1):
            word = self._argv.words[index]
            if match := _OVERRIDE.match(word):
                yield Setting(match[1], word[match.end() :], OverrideRef(self._argv, f"{match[1]}="))
            else:
                yield Setting(f"argument {count}", word)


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
