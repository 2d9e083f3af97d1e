"""Finds a script's own saving code that works only while every rank holds the whole model.

A trial may not reach that code, and a file of shards is written without an error, so this is read from the source.
"""

import ast
import re
from collections.abc import Iterator

from autofit.analysis.code import Code, nodes_in, text_of

_ONE_RANK = re.compile(r"main_process|process_zero|rank\b.*==|should_save")
_GATHERING = ("get_state_dict", "save_model", "save_state")
_NOT_WEIGHTS = re.compile(r"(tokenizer|processor|config|extractor|processing_class)$", re.I)


def _method_calls(tree: ast.AST) -> Iterator[tuple[ast.Call, ast.Attribute]]:
    return ((call, call.func) for call in nodes_in(tree, ast.Call) if isinstance(call.func, ast.Attribute))


def _unsafe_lines(tree: ast.AST) -> Iterator[int]:
    for call, method in _method_calls(tree):
        if method.attr == "save_pretrained" and not any(keyword.arg == "state_dict" for keyword in call.keywords):
            receiver = text_of(method.value)
            if "model" in receiver.lower() and not _NOT_WEIGHTS.search(receiver):
                yield call.lineno
        elif method.attr == "save" and re.search(r"model\w*\)?\.state_dict\(\)", text_of(call)):
            yield call.lineno
    # Gathering is a collective, so on one rank alone it waits for ever.
    for node in nodes_in(tree, ast.If):
        if _ONE_RANK.search(text_of(node.test)):
            calls = (pair for statement in node.body for pair in _method_calls(statement))
            yield from (call.lineno for call, method in calls if method.attr in _GATHERING)


def needs_whole_weights(code: Code) -> str | None:
    """The file and line of the first such code."""
    for source in code.sources:
        if "save" in source.text and (lines := list(_unsafe_lines(source.tree))):
            return source.where(min(lines))
    return None
