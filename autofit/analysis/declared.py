"""What a script's code declares, read without running it: its parser's options, and literals in its calls."""

import ast
import contextlib
import re
from typing import Any

from autofit.analysis.code import Code, text_of
from autofit.config.argv import canonical
from autofit.core.facts import Flag

_CALLS = re.compile(r"(from_pretrained|TrainingArguments|Config|Accelerator|DataLoader|AdamW)$")


def _literal(node: ast.AST) -> Any:
    if isinstance(node, ast.Call) and text_of(node.func).endswith("field"):
        return next((_literal(word.value) for word in node.keywords if word.arg == "default"), None)
    if isinstance(node, ast.Attribute) and text_of(node.value) == "torch":
        return node.attr
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(node)
    return None


class Declared:
    """The options, fields, defaults and literals in a job's code."""

    def __init__(self, code: Code) -> None:
        self.flags: list[Flag] = []
        self.fields: list[str] = []  # of its dataclasses
        self.defaults: dict[str, Any] = {}
        self.literals: dict[str, Any] = {}  # by keyword; "model" is what from_pretrained is given
        for node in code.nodes(ast.AST):
            if isinstance(node, ast.ClassDef):
                self._read_fields(node)
            elif isinstance(node, ast.Call) and text_of(node.func).endswith("add_argument"):
                self._read_option(node)
            elif isinstance(node, ast.Call) and _CALLS.search(text_of(node.func)):
                self._read_call(node)

    def _read_fields(self, node: ast.ClassDef) -> None:
        for line in node.body:
            if isinstance(line, ast.AnnAssign) and isinstance(line.target, ast.Name):
                self.fields.append(line.target.id)
                self.defaults[line.target.id] = _literal(line.value) if line.value else None

    def _read_option(self, call: ast.Call) -> None:
        names = tuple(name for name in map(_literal, call.args) if isinstance(name, str) and name.startswith("--"))
        given = {word.arg: _literal(word.value) for word in call.keywords}
        if names:
            dest = canonical(names[0])
            switch = given.get("action") == "store_true"
            default = given.get("default")
            number = default if type(default) is int else None
            self.flags.append(Flag(names=names, dest=dest, takes_value=not switch, const=switch or None, value=number))
            self.defaults[dest] = False if switch else default

    def _read_call(self, call: ast.Call) -> None:
        found = {word.arg: _literal(word.value) for word in call.keywords if word.arg}
        if call.args and re.search(r"(Model|For)\w*\.from_pretrained$", text_of(call.func)):
            found["model"] = _literal(call.args[0])
        self.literals = {name: value for name, value in found.items() if value is not None} | self.literals
