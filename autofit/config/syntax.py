"""Where each key and value lies in the text of a YAML or JSON file, so that one can be changed and no other byte."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

DEEPEST = 64
MOST_VALUES = 200_000
# A launch opens the job's configs about ten times, and PyYAML is slow.
_CACHED_TEXTS = 16


class TooLargeError(ValueError):
    pass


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
    size: int = 1  # values, with aliases expanded

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()


@dataclass
class Entry:
    key: Node
    value: Node


def _close(node: Node) -> Node:
    node.size += sum(child.size for child in node.children)
    if node.size > MOST_VALUES:
        raise TooLargeError(f"it holds more than {MOST_VALUES:,} values")
    if node.entries is not None:
        node.entries += [Entry(*pair) for pair in zip(node.children[::2], node.children[1::2], strict=True)]
    return node


def _open(stack: list[Node], node: Node, is_mapping: bool) -> None:
    node.entries = [] if is_mapping else None
    stack.append(node)
    if len(stack) > DEEPEST:
        raise TooLargeError(f"it is nested more than {DEEPEST} deep")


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
                raise TooLargeError(f"*{event.anchor} contains itself")
            target = anchors.get(event.anchor or "", Node(0, 0))
            node = Node(start, end, alias=target, size=target.size)
        elif isinstance(event, yaml.ScalarEvent):
            node = Node(start, start + len(text[start:end].rstrip()), anchor=event.anchor, text=event.value)
        else:
            continue
        if node.anchor:
            anchors[node.anchor] = node
        stack[-1].children.append(node)
    return stack[0].children[0] if stack[0].children else None


_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[{}\[\]]|[^\s,:{}\[\]"\ufeff]+')


def json_tree(text: str) -> Node | None:
    """Tokens only: whether they make valid JSON is for `json.loads` to say."""
    stack = [Node(0, 0)]
    for token in _JSON_TOKEN.finditer(text):
        if token[0] in "{[":
            _open(stack, Node(token.start(), token.end(), flow=True), token[0] == "{")
            continue
        if token[0] in "}]":
            node = _close(stack.pop())
            node.end = token.end()
        else:
            node = Node(token.start(), token.end(), text=json.loads(token[0]) if token[0][0] == '"' else token[0])
        stack[-1].children.append(node)
    return stack[0].children[0] if stack[0].children else None


class _Loader(yaml.SafeLoader):
    """Reads a tag that only the script knows (!include, !!python/tuple) as the plain value under it."""


def _untagged(loader: _Loader, _: str, node: yaml.Node) -> object:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    return loader.construct_sequence(node, deep=True) if isinstance(node, yaml.SequenceNode) else node.value


_Loader.add_multi_constructor("", _untagged)


@functools.lru_cache(_CACHED_TEXTS)
def load_yaml(text: str) -> Any:
    """The result is cached and shared, so it must not be changed."""
    return yaml.load(text, Loader=_Loader)
