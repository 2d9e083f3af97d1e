"""The settings of a script that keeps them as globals, as nanoGPT does.

Such a script runs code that goes through its arguments: it runs each Python file among them, and sets the global that
each `--name=value` names.
"""

import ast
import contextlib
import os
import re
from collections.abc import Iterator, Sequence

from autofit.analysis.code import Code, Source
from autofit.core.facts import Flag
from autofit.probe.facts import python_flag

_RUN_FILE = re.compile(r"""exec\(\s*open\(\s*["']([^"']+)["']""")
_ARITHMETIC = (ast.Expression, ast.Constant, ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv)


def flags(code: Code, arguments: Sequence[str]) -> list[Flag]:
    """With the values that they have unless a flag sets them. Empty for any other kind of script."""
    if not code.sources or not ("exec(" in code.sources[0].text or "globals()[" in code.sources[0].text):
        return []
    script = code.sources[0]
    texts = [script.text, *(Source(path).text for path in _RUN_FILE.findall(script.text))]
    if not any("sys.argv" in text and "globals()[" in text for text in texts):
        return []
    values: dict[str, object] = {}
    for name, value in _assignments(script):
        values.setdefault(name, value)  # later ones come after the arguments are read
    for path in (word for word in arguments if word.endswith(".py") and os.path.isfile(word)):
        values.update(_assignments(Source(path)))
    return [python_flag(name, value) for name, value in values.items() if value is not None]


def _assignments(source: Source) -> Iterator[tuple[str, object]]:
    """Those at the top level. The value is None unless it is a literal, or plain arithmetic such as 5 * 8."""
    for statement in source.tree.body:
        if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
            yield statement.targets[0].id, _value(statement.value)


def _value(node: ast.expr) -> object:
    if isinstance(node, ast.Constant):
        return node.value
    expression = ast.Expression(node)
    parts = list(ast.walk(expression))
    is_whole = all(type(part.value) is int for part in parts if isinstance(part, ast.Constant))
    if is_whole and all(isinstance(part, _ARITHMETIC) for part in parts):
        with contextlib.suppress(ZeroDivisionError, RecursionError):
            return eval(compile(expression, "<setting>", "eval"), {})
    return None
