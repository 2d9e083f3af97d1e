"""Where each key and value lies in the text of a YAML or JSON file, so that one can be changed and no other byte."""

from __future__ import annotations

import functools
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

DEEPEST = 64
MOST_VALUES = 200_000
MOST_CHARACTERS = 4_000_000
MOST_REPEATS = 16  # of one key in a mapping
_LONGEST_INTEGER = 1000  # characters. Python refuses to print one of over 4,300 digits
# A launch opens the job's configs about ten times, and PyYAML is slow.
_CACHED_TEXTS = 16


class TooLargeError(ValueError):
    """The text is, or stands for, more than a config can be. `at` is the index at which that showed."""

    def __init__(self, reason: str, at: int, hint: str = "keep data in a file of its own.") -> None:
        super().__init__(reason)
        self.at = at
        self.hint = hint


@dataclass
class Node:
    """A stretch of the text that is one value."""

    start: int
    end: int
    entries: list[Entry] | None = None  # of a mapping
    children: list[Node] = field(default_factory=list)
    flow: bool = False
    anchor: str | None = None
    alias: Node | None = None  # the node that it repeats
    text: str | None = None  # of a scalar
    by_key: dict[str | None, Entry] = field(default_factory=dict)  # of a repeated key, the last
    # With aliases expanded, as whoever goes through the data meets it.
    size: int = 1  # values
    depth: int = 0  # levels within it
    characters: int = 0  # a key counts for each value under it, since it is part of that one's dotted name

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()


@dataclass
class Entry:
    key: Node
    value: Node


def _scalar(start: int, end: int, text: str, anchor: str | None = None) -> Node:
    return Node(start, end, anchor=anchor, text=text, characters=len(text))


def _add(stack: list[Node], child: Node) -> None:
    """Puts a finished value into the innermost open one, and stops as soon as that is too large."""
    parent = stack[-1]
    parent.size += child.size
    parent.depth = max(parent.depth, child.depth + 1)
    parent.characters += child.characters
    if parent.entries is not None and len(parent.children) % 2:
        key = parent.children[-1]
        parent.characters += key.characters * (child.size - 1)
        parent.entries.append(Entry(key, child))
    parent.children.append(child)
    if len(stack) - 1 + child.depth > DEEPEST:
        excess = f"is nested more than {DEEPEST} deep"
    elif parent.size > MOST_VALUES:
        excess = f"holds more than {MOST_VALUES:,} values"
    elif parent.characters > MOST_CHARACTERS:
        excess = f"holds more than {MOST_CHARACTERS:,} characters in its values and their full names"
    else:
        return
    if any(node.alias for open_node in stack for node in open_node.walk()):
        raise TooLargeError(f"with its aliases written out, it {excess}", child.start, "use fewer aliases (*name).")
    raise TooLargeError(f"it {excess}", child.start)


def _close(node: Node) -> Node:
    if node.entries:
        node.by_key = {entry.key.text: entry for entry in node.entries}
        for key, count in Counter(entry.key.text for entry in node.entries).items():
            if key is not None and count > MOST_REPEATS:
                raise TooLargeError(f"{key[:80]} is set {count:,} times", node.by_key[key].key.start, "keep only one.")
    return node


def _open(stack: list[Node], node: Node, is_mapping: bool) -> None:
    node.entries = [] if is_mapping else None
    stack.append(node)
    if len(stack) > DEEPEST:
        raise TooLargeError(f"it is nested more than {DEEPEST} deep", node.start)


@functools.lru_cache(_CACHED_TEXTS)
def yaml_tree(text: str) -> Node | None:
    """From the parser's events: a composed tree no longer tells an alias from what it repeats. Not to be changed."""
    anchors: dict[str, Node] = {}
    stack = [Node(0, 0)]
    for event in yaml.parse(text, Loader=yaml.SafeLoader):
        assert event.start_mark and event.end_mark
        start = event.start_mark.index
        end = event.end_mark.index
        if isinstance(event, yaml.CollectionStartEvent):
            node = Node(start, end, flow=bool(event.flow_style), anchor=event.anchor)
            _open(stack, node, isinstance(event, yaml.MappingStartEvent))
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            node = _close(stack.pop())
            node.end = end if node.flow else node.children[-1].end
        elif isinstance(event, yaml.AliasEvent):
            if any(open_node.anchor == event.anchor for open_node in stack) and event.anchor not in anchors:
                raise TooLargeError(f"*{event.anchor} contains itself", start, "remove that alias.")
            target = anchors.get(event.anchor or "", Node(0, 0))
            node = Node(start, end, alias=target, size=target.size, depth=target.depth, characters=target.characters)
        elif isinstance(event, yaml.ScalarEvent):
            node = _scalar(start, start + len(text[start:end].rstrip()), event.value, event.anchor)
        else:
            continue
        if node.anchor:
            anchors[node.anchor] = node
        _add(stack, node)
    return stack[0].children[0] if stack[0].children else None


_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[{}\[\]]|[^\s,:{}\[\]"\ufeff]+')


@functools.lru_cache(_CACHED_TEXTS)
def json_tree(text: str) -> Node | None:
    """Tokens only: whether they make valid JSON is for `json.loads` to say. Not to be changed."""
    stack = [Node(0, 0)]
    for token in _JSON_TOKEN.finditer(text):
        if token[0] in "{[":
            _open(stack, Node(token.start(), token.end(), flow=True), token[0] == "{")
            continue
        if token[0] in "}]":
            node = _close(stack.pop())
            node.end = token.end()
        else:
            node = _scalar(token.start(), token.end(), json.loads(token[0]) if token[0][0] == '"' else token[0])
        _add(stack, node)
    return stack[0].children[0] if stack[0].children else None


class _Loader(yaml.SafeLoader):
    """Reads a tag that only the script knows (!include, !!python/tuple) as the plain value under it."""


def _untagged(loader: _Loader, _: str, node: yaml.Node) -> object:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    return loader.construct_sequence(node, deep=True) if isinstance(node, yaml.SequenceNode) else node.value


def _integer(loader: _Loader, node: yaml.ScalarNode) -> int:
    if len(node.value) > _LONGEST_INTEGER:
        raise TooLargeError(f"a number has {len(node.value):,} digits", node.start_mark.index, "quote it.")
    return loader.construct_yaml_int(node)


_Loader.add_multi_constructor("", _untagged)
_Loader.add_constructor("tag:yaml.org,2002:int", _integer)


@functools.lru_cache(_CACHED_TEXTS)
def load_yaml(text: str) -> Any:
    """The result is cached and shared, so it must not be changed."""
    return yaml.load(text, Loader=_Loader)
