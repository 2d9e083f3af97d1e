"""A YAML or JSON config that is edited in its text, so comments, order, quoting and line ends stay as they were."""

from __future__ import annotations

import bisect
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from autofit.config.argv import canonical
from autofit.config.syntax import DEEPEST, Entry, Node, TooLargeError, json_tree, load_yaml, yaml_tree
from autofit.core.errors import UsageError

SUFFIXES = (".yaml", ".yml", ".json")
Keys = tuple[str, ...]


class SyntaxFaultError(UsageError):
    def __init__(self, path: Path, line: int, problem: str) -> None:
        super().__init__(f"{path}, line {line}: {problem}", "mend that line or the one before it.")
        self.line = line


class Document:
    """One config file: its text, and the data in it."""

    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.original = text
        self.is_json = path.suffix.lower() == ".json"
        self._newline = next((end for end in ("\r\n", "\n", "\r") if end in text), "\n")
        self._parse(text)
        if not isinstance(self.data, dict):
            raise UsageError(f"{path} does not hold settings", "it should be a mapping of names to values.")

    @classmethod
    def new(cls, name: str, data: Mapping[str, object]) -> Document:
        text = json.dumps(data, indent=2) + "\n" if name.endswith(".json") else yaml.safe_dump(data, sort_keys=False)
        document = cls(Path(name), text)
        document.original = ""
        return document

    def _parse(self, text: str) -> None:
        path = self.path
        self._line_starts = _line_starts(text)
        self._paths: dict[re.Pattern[str], dict[str, list[Keys]]] = {}
        try:
            self._load(text)
        except TooLargeError as error:
            raise UsageError(f"{path}, line {self._line(error.at)}: {error}", error.hint) from None
        except RecursionError:
            raise UsageError(f"{path} is nested more than {DEEPEST} deep", "keep data in a file of its own.") from None
        except json.JSONDecodeError as error:
            raise SyntaxFaultError(path, error.lineno, error.msg) from None
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            if error.context_mark and mark and mark.index >= len(text.rstrip()):  # something was left open
                mark = error.context_mark
            problem = " ".join(filter(None, [error.context, error.problem]))
            line = mark.line + 1 if mark else 1
            raise SyntaxFaultError(path, line, problem) from None
        except (yaml.YAMLError, ValueError, TypeError, AttributeError, KeyError) as error:  # "!!int x", 2024-13-45
            raise UsageError(f"{path} cannot be read: {error}", "mend or quote that value.") from None

    def _load(self, text: str) -> None:
        if self.is_json:
            self.data: Any = json.loads(text.removeprefix("\ufeff"))
            self._root = json_tree(text)
        else:
            self._root = yaml_tree(text)  # first, since it bounds what loading would expand
            self.data = {} if self._root is None or self._root.text == "" else load_yaml(text)
        self.text = text

    def has(self, keys: Keys) -> bool:
        parent = self.get(keys[:-1])
        return isinstance(parent, dict) and keys[-1] in parent

    def get(self, keys: Keys) -> Any:
        value = self.data
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def mappings(self, skipping: re.Pattern[str] | None = None) -> Iterator[tuple[Keys, dict[Any, Any]]]:
        """Every mapping with its path, outermost first."""
        pending: list[tuple[Keys, dict[Any, Any]]] = [((), self.data)]
        for keys, mapping in pending:
            yield keys, mapping
            for key, value in mapping.items():
                if isinstance(value, dict) and isinstance(key, str) and not (skipping and skipping.search(key)):
                    pending.append(((*keys, key), value))

    def paths_named(self, name: str, skipping: re.Pattern[str]) -> list[Keys]:
        """Of the keys that have this canonical name, outermost first."""
        if skipping not in self._paths:
            by_name = self._paths.setdefault(skipping, {})
            for keys, mapping in self.mappings(skipping):
                for key in (key for key in mapping if isinstance(key, str)):
                    by_name.setdefault(canonical(key), []).append((*keys, key))
        return self._paths[skipping].get(name, [])

    def line_of(self, keys: Keys) -> int | None:
        """Of the key that counts; None for one that is absent or inherited."""
        entries = self._entries(keys)
        return self._line(entries[-1].key.start) if len(entries) == len(keys) else None

    def _line(self, index: int) -> int:
        return bisect.bisect_right(self._line_starts, index)

    def repeated_keys(self) -> Iterator[tuple[str, int, int]]:
        """Each with the line on which it stood before, and the line on which it stands again."""
        nodes = self._root.walk() if self._root else ()
        for node in nodes:
            seen: dict[str | None, Node] = {}
            for key in (entry.key for entry in node.entries or ()):
                if key.text in seen and key.text not in (None, "<<"):
                    yield str(key.text), self._line(seen[key.text].start), self._line(key.start)
                seen[key.text] = key

    def set(self, keys: Keys, value: object) -> None:
        if self.has(keys) and self.get(keys) == value and type(self.get(keys)) is type(value):
            return
        self._detach(keys)
        nodes = self._nodes(keys)
        depth = len(nodes) - 1
        if depth < len(keys) and nodes and nodes[-1].entries is not None:
            inherited = self.get(keys[: depth + 1])  # through a merge key
            self._append(nodes[-1], keys[depth], _nested(inherited, keys[depth + 1 :], value))
        elif depth > 0:
            self._replace(nodes[-1], _nested(self.get(keys[:depth]), keys[depth:], value))
        else:  # the file is empty
            self._splice(len(self.text), len(self.text), self._lines(_nested(None, keys, value), "", lead=self.text))

    def remove(self, keys: Keys) -> None:
        while self.has(keys):
            self._detach(keys)
            entries = self._entries(keys)
            if len(entries) < len(keys):  # inherited through a merge key, so it can only be overridden
                self.set(keys, None)
                return
            self._delete(self._nodes(keys)[-2], entries[-1])

    def _entries(self, keys: Keys) -> list[Entry]:
        """Those along the path, as far as the text has them. Of a repeated key, the last one counts."""
        found: list[Entry] = []
        node = self._root
        for key in keys:
            if node is None or key not in node.by_key:
                break
            found.append(node.by_key[key])
            node = found[-1].value
        return found

    def _nodes(self, keys: Keys) -> list[Node]:
        """The root, and the values along the path."""
        return [self._root, *(entry.value for entry in self._entries(keys))] if self._root else []

    def _detach(self, keys: Keys) -> None:
        """Writes out each alias of what is about to change, so that it keeps today's value."""
        nodes = self._nodes(keys)
        if not nodes or self.is_json:
            return
        changing = [*nodes, *nodes[-1].walk()] if len(nodes) > len(keys) else nodes
        targets = set(map(id, changing))
        parts = []
        position = 0
        for alias in (node for node in nodes[0].walk() if id(node.alias) in targets):
            parts += [self.text[position : alias.start], self._source_of(alias)]
            position = alias.end
        if parts:
            self._parse("".join([*parts, self.text[position:]]))

    def _source_of(self, alias: Node) -> str:
        """What an alias stands for, on one line, with each scalar spelled as the user spelled it."""
        node = alias.alias or alias
        if node.entries is not None:
            pairs = (f"{self._source_of(entry.key)}: {self._source_of(entry.value)}" for entry in node.entries)
            return "{" + ", ".join(pairs) + "}"
        if node.text is None:
            return "[" + ", ".join(map(self._source_of, node.children)) + "]"
        source = re.sub(r"^&\S+\s*", "", self.text[node.start : node.end])
        plain_enough = source[:1] in "'\"" or not re.search(r"[\n,\[\]{}?:]|^[|>]", source)
        if plain_enough and "\n" not in source:
            return source or "null"
        return json.dumps(node.text, ensure_ascii=False)

    def _spell(self, value: object) -> str:
        if self.is_json:
            return json.dumps(value, ensure_ascii=False)
        if not json.dumps(value, ensure_ascii=False, default=str).replace("\\n", "\n").isprintable():
            return json.dumps(value)  # on one line
        # Inside a list, so that it is quoted safely for flow style too.
        listed = yaml.safe_dump([value], default_flow_style=True, width=10**9, allow_unicode=True, sort_keys=False)
        return listed.strip()[1:-1]

    def _lines(self, mapping: dict[str, object], indent: str, lead: str) -> str:
        """Block-style lines. `lead` is the text before them."""
        text = "" if lead.endswith(("\n", "\r")) or lead in ("", "\ufeff") else self._newline
        for key, value in mapping.items():
            if isinstance(value, dict) and value:
                text += f"{indent}{self._spell(key)}:{self._newline}{self._lines(value, indent + '  ', '')}"
            else:
                text += f"{indent}{self._spell(key)}: {self._spell(value)}{self._newline}"
        return text

    def _splice(self, start: int, end: int, text: str) -> None:
        self._parse(self.text[:start] + text + self.text[end:])

    def _line_start(self, index: int) -> int:
        start = max(self.text.rfind("\n", 0, index), self.text.rfind("\r", 0, index)) + 1
        return start or int(self.text.startswith("\ufeff"))

    def _line_end(self, index: int) -> int:
        """Just past the line break."""
        found = re.compile(r"\r\n|\n|\r").search(self.text, index)
        return found.end() if found else len(self.text)

    def _replace(self, node: Node, value: object) -> None:
        before = self.text[: node.start].rstrip()
        if node.start == node.end:  # "key:" with nothing after it
            self._splice(node.start, node.end, f" {self._spell(value)}")
        elif node.flow or not node.children:
            self._splice(node.start, node.end, self._spell(value))
        elif before.endswith(":"):
            self._splice(len(before), node.end, f" {self._spell(value)}")
        else:  # a comment lies between, and a block list may begin in its key's own column
            self._splice(node.start, node.end, f"  {self._spell(value)}")

    def _append(self, mapping: Node, key: str, value: object) -> None:
        if not mapping.entries:
            self._splice(mapping.end - 1, mapping.end - 1, f"{self._spell(key)}: {self._spell(value)}")
            return
        last = mapping.entries[-1]
        indent = self.text[self._line_start(last.key.start) : last.key.start]
        if mapping.flow:
            gap = " " if indent.strip() else self._newline + indent
            self._splice(last.value.end, last.value.end, f",{gap}{self._spell(key)}: {self._spell(value)}")
            return
        # Blank lines after a block scalar may belong to it, so there the new key goes before the last one.
        block = self._ends_in_block_scalar(last.value)
        at = self._line_start(last.key.start) if block else self._line_end(last.value.end)
        self._splice(at, at, self._lines({key: value}, " " * len(indent), lead=self.text[:at]))

    def _ends_in_block_scalar(self, node: Node) -> bool:
        while node.children:
            node = node.children[-1]
        return bool(re.match(r"([&!]\S*\s+)*[|>]", self.text[node.start : node.end]))

    def _delete(self, mapping: Node, entry: Entry) -> None:
        entries = mapping.entries or []
        index = next(index for index, other in enumerate(entries) if other is entry)
        if len(entries) == 1 and mapping is self._root:
            self._splice(mapping.start, mapping.end, "{}")
        elif len(entries) == 1:
            self._replace(mapping, {})
        elif not mapping.flow:
            self._splice(self._line_start(entry.key.start), self._line_end(entry.value.end), "")
        elif index + 1 < len(entries):
            self._splice(entry.key.start, entries[index + 1].key.start, "")
        else:
            self._splice(entries[index - 1].value.end, entry.value.end, "")


def _line_starts(text: str) -> list[int]:
    return [0, *(found.end() for found in re.finditer(r"\r\n|\r|\n", text))]


def _nested(base: object, keys: Keys, value: object) -> Any:
    """`base` with `value` at `keys`."""
    if not keys:
        return value
    mapping = base if isinstance(base, dict) else {}
    return {**mapping, keys[0]: _nested(mapping.get(keys[0]), keys[1:], value)}
