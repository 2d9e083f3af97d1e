"""Knobs that a script fixes in its code, and the one line that would free each.

The line reads a variable, so the script's parser and its behaviour without autofit stay as they are.
"""

import ast
import re
from collections.abc import Iterator

from autofit.analysis.code import Code, Source, nodes_in, text_of
from autofit.core.candidate import Value
from autofit.core.problem import FixedKnob
from autofit.frameworks.knob_settings import LIKELY, SPELLINGS, TRAINER_NUMBERS
from autofit.knobs import KNOBS, SPLIT

_TRAINERS = {knob: TRAINER_NUMBERS[knob] for knob in SPLIT} | {"checkpointing": "gradient_checkpointing"}
_ARGUMENTS = re.compile(r"(TrainingArguments|(SFT|DPO|KTO|Reward)Config)$")
_ENABLE = ("gradient_checkpointing_enable", "activation_checkpointing_enable")


def _literal(knob: str, value: Value) -> object:
    values = SPELLINGS[knob][0].values
    return value if values is None else values.get(str(value))


def _expression(knob: str, value: Value) -> str:
    literal = _literal(knob, value)
    name = KNOBS[knob].variable
    if isinstance(literal, bool):
        return f'os.environ.get("{name}", "{str(literal).lower()}") == "true"'
    if KNOBS[knob].choices:
        return f'os.environ.get("{name}", "{literal}")'
    return f'int(os.environ.get("{name}", {value}))'


def _bindings(tree: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """Keyword arguments and plain assignments."""
    for node in ast.walk(tree):
        if isinstance(node, ast.keyword) and node.arg:
            yield node.arg, node.value
        elif isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            yield text_of(target).rpartition(".")[2], node.value


def _for_other_work(tree: ast.AST) -> set[ast.AST]:
    """The parts of calls that prepare data, and of statements that make an evaluation loader."""
    maps = [call for call in nodes_in(tree, ast.Call) if text_of(call.func).endswith((".map", ".filter"))]
    loaders = [node for node in nodes_in(tree, ast.Assign) if re.search(r"(?i)val|test|dev_", text_of(node.targets[0]))]
    return {part for node in (*maps, *loaders) for part in ast.walk(node)}


def _constant(source: Source, knob: str, value: Value) -> tuple[int, str] | None:
    bindings = sorted(_bindings(source.tree), key=lambda pair: pair[1].lineno)
    elsewhere = _for_other_work(source.tree) if knob == "micro_batch" else set()
    for name, node in (pair for pair in bindings if pair[1] not in elsewhere):
        usual = name.lower() in SPELLINGS[knob][0].names
        if not (usual or (knob in LIKELY and LIKELY[knob].match(name.lower()))):
            continue
        if isinstance(node, ast.Name):  # batch_size=B, with B = 8 above
            name, node = next(((other, bound) for other, bound in bindings if other == node.id), (name, node))
        if isinstance(node, ast.Constant) and repr(node.value) == repr(_literal(knob, value)):
            return node.lineno, f"set {name} there to {_expression(knob, value)}"
    return None


def _missing(source: Source, knob: str, value: Value) -> tuple[int, str] | None:
    """Where the script leaves the knob at a default, or turns checkpointing on by a call."""
    calls = sorted(nodes_in(source.tree, ast.Call), key=lambda call: call.lineno)
    named = [(text_of(call.func), call) for call in calls]
    if knob == "checkpointing" and (call := next((call for name, call in named if name.endswith(_ENABLE)), None)):
        return call.lineno, f"make that call only if {_expression(knob, value)}"
    for name, call in named:
        if knob in _TRAINERS and _ARGUMENTS.search(name) and _TRAINERS[knob] not in text_of(call):
            return call.lineno, f"add {_TRAINERS[knob]}={_expression(knob, value)}"
        is_lightning = re.fullmatch(r"((L|pl|lightning)\.)?Trainer", name) and "lightning" in source.text
        if knob == "accumulation" and is_lightning and "accumulate_grad_batches" not in text_of(call):
            return call.lineno, f"add accumulate_grad_batches={_expression(knob, value)}"
    for name, node in _bindings(source.tree):
        loads_model = isinstance(node, ast.Call) and re.search(r"Model|For[A-Z]", text_of(node.func))
        if knob == "checkpointing" and loads_model and "model" in name:
            line = f"if {_expression(knob, value)}: {name}.gradient_checkpointing_enable()"
            return node.end_lineno or node.lineno, f"after it, add: {line}"
    return None


def freeing(code: Code, knob: str, value: Value, has_switch: bool = True) -> FixedKnob | None:
    """`has_switch`: the model has transformers' method that turns checkpointing on."""
    if KNOBS[knob].variable is None or _literal(knob, value) is None:
        return None
    for finder in (_constant, _missing) if has_switch or knob != "checkpointing" else (_constant,):
        for source in code.sources:
            if found := finder(source, knob, value):
                line, change = found
                if not re.search(r"^import (\w+, *)*os\b", source.text, re.M):
                    change += " (import os)"
                return FixedKnob(knob=knob, where=source.where(line), change=change)
    return None
