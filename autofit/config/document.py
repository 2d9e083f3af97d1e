"""A YAML or JSON config that is edited in its text, so comments, order, quoting and line ends stay as they were."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from autofit.config.syntax import DEEPEST, Entry, Node, TooLargeError, json_tree, load_yaml, yaml_tree
from autofit.core.errors import UsageError

SUFFIXES = (".yaml", ".yml", ".json")
Keys = tuple[str, ...]


class SyntaxFaultError(UsageError):
    def __init__(self, path: Path, line: int, problem: str) -> None:
        super().__init__(f"{path}, line {line}: {problem}", "mend that line or the one before it.")
        self.line = line


class Document:
    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.original = text
        self.is_json = path.suffix.lower() == ".json"
        self._newline = "\r\n" if "\r\n" in text else "\r" if "\r" in text and "\n" not in text else "\n"
        try:
            self._parse(text)
        except (TooLargeError, RecursionError) as error:
            reason = error if isinstance(error, TooLargeError) else f"it is nested more than {DEEPEST} deep"
            raise UsageError(f"{path} is refused: {reason}", "keep data in a file of its own.") from None
        except json.JSONDecodeError as error:
            raise SyntaxFaultError(path, error.lineno, error.msg) from None
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            if error.context_mark and mark and mark.index >= len(text.rstrip()):  # something was left open
                mark = error.context_mark
            problem = " ".join(filter(None, [error.context, error.problem]))
            raise SyntaxFaultError(path, mark.line + 1 if mark else 1, problem) from None
        except (yaml.YAMLError, ValueError, TypeError, AttributeError, KeyError) as error:  # "!!int x", 2024-13-45
            raise UsageError(f"{path} cannot be read: {error}", "mend or quote that value.") from None
        if not isinstance(self.data, dict):
            raise UsageError(f"{path} does not hold settings", "it should be a mapping of names to values.")

    @classmethod
    def new(cls, name: str, data: dict[str, Any]) -> Document:
        text = json.dumps(data, indent=2) + "\n" if name.endswith(".json") else yaml.safe_dump(data, sort_keys=False)
        document = cls(Path(name), text)
        document.original = ""
        return document

    def _parse(self, text: str) -> None:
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

    def line_of(self, keys: Keys) -> int | None:
        """Of the key that counts; None for one that is absent or inherited."""
        parent, depth = self._deepest(keys[:-1])
        entry = self._entry(parent, keys[-1]) if parent and depth == len(keys) - 1 else None
        return self._line(entry.key) if entry else None

    def _line(self, node: Node) -> int:
        return len(re.findall(r"\r\n|\r|\n", self.text[: node.start])) + 1

    def repeated_keys(self) -> Iterator[tuple[str, int, int]]:
        """Each with the line on which it stood before, and the line on which it stands again."""
        for node in self._root.walk() if self._root else ():
            seen: dict[str | None, Node] = {}
            for key in (entry.key for entry in node.entries or ()):
                if key.text in seen and key.text not in (None, "<<"):
                    yield str(key.text), self._line(seen[key.text]), self._line(key)
                seen[key.text] = key

    def set(self, keys: Keys, value: Any) -> None:
        if self.has(keys) and self.get(keys) == value and type(self.get(keys)) is type(value):
            return
        self._detach(keys)
        node, depth = self._deepest(keys)
        if depth == len(keys):
            assert node
            self._replace(node, value)
        elif node is not None and node.entries is not None:
            inherited = self.get(keys[: depth + 1])  # through a merge key
            self._append(node, keys[depth], _nested(inherited, keys[depth + 1 :], value))
        elif depth == 0:
            self._splice(len(self.text), len(self.text), self._lines(_nested(None, keys, value), "", lead=self.text))
        else:
            assert node
            self._replace(node, _nested(self.get(keys[:depth]), keys[depth:], value))

    def remove(self, keys: Keys) -> None:
        while self.has(keys):
            self._detach(keys)
            parent, depth = self._deepest(keys[:-1])
            entry = self._entry(parent, keys[-1]) if parent and depth == len(keys) - 1 else None
            if parent is None or entry is None:  # inherited through a merge key, so it can only be overridden
                self.set(keys, None)
                return
            self._delete(parent, entry)

    @staticmethod
    def _entry(node: Node, key: str) -> Entry | None:
        """The last of a repeated key, which is the one that counts."""
        return next((entry for entry in reversed(node.entries or []) if entry.key.text == key), None)

    def _path_nodes(self, keys: Keys) -> list[Node]:
        nodes = [self._root] if self._root else []
        for key in keys if nodes else ():
            entry = self._entry(nodes[-1], key)
            if entry is None:
                break
            nodes.append(entry.value)
        return nodes

    def _deepest(self, keys: Keys) -> tuple[Node | None, int]:
        nodes = self._path_nodes(keys)
        return (nodes[-1], len(nodes) - 1) if nodes else (None, 0)

    def _detach(self, keys: Keys) -> None:
        """Writes out each alias of what is about to change, so that it keeps today's value."""
        nodes = self._path_nodes(keys)
        if not nodes or self.is_json:
            return
        changing = nodes + (list(nodes[-1].walk()) if len(nodes) > len(keys) else [])
        aliases = [node for node in nodes[0].walk() if any(node.alias is target for target in changing)]
        text = self.text
        for alias in reversed(aliases):
            text = text[: alias.start] + self._source_of(alias) + text[alias.end :]
        if aliases:
            self._parse(text)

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
        return (source or "null") if plain_enough and "\n" not in source else json.dumps(node.text, ensure_ascii=False)

    def _spell(self, value: Any) -> str:
        if self.is_json:
            return json.dumps(value, ensure_ascii=False)
        if not json.dumps(value, ensure_ascii=False, default=str).replace("\\n", "\n").isprintable():
            return json.dumps(value)  # on one line
        # Inside a list, so that it is quoted safely for flow style too.
        return yaml.safe_dump(
            [value], default_flow_style=True, width=10**9, allow_unicode=True, sort_keys=False
        ).strip()[1:-1]

    def _lines(self, mapping: dict[str, Any], indent: str, lead: str) -> str:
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

    def _replace(self, node: Node, value: Any) -> None:
        start, text = node.start, self._spell(value)
        if node.start == node.end:  # "key:" with nothing after it
            text = " " + text
        elif node.children and not node.flow:  # a block list may begin in its key's own column
            start, text = len(self.text[:start].rstrip()), " " + text
            if self.text[start - 1] != ":":  # a comment lies between
                start, text = node.start, " " + text
        self._splice(start, node.end, text)

    def _append(self, mapping: Node, key: str, value: Any) -> None:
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
        if len(entries) == 1:
            self._replace(mapping, {}) if mapping is not self._root else self._splice(mapping.start, mapping.end, "{}")
        elif not mapping.flow:
            self._splice(self._line_start(entry.key.start), self._line_end(entry.value.end), "")
        elif index + 1 < len(entries):
            self._splice(entry.key.start, entries[index + 1].key.start, "")
        else:
            self._splice(entries[index - 1].value.end, entry.value.end, "")


def _nested(base: Any, keys: Keys, value: Any) -> Any:
    """`base` with `value` at `keys`."""
    if not keys:
        return value
    mapping = base if isinstance(base, dict) else {}
    return {**mapping, keys[0]: _nested(mapping.get(keys[0]), keys[1:], value)}
