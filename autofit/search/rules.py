"""Why a candidate is not worth a trial. The rules themselves stand with their knobs and engines."""

import functools
from collections.abc import Set

from autofit.core.candidate import Candidate
from autofit.core.problem import Problem
from autofit.engines import ENGINES, can_resume, engine_of, rules, value_of
from autofit.engines.base import Engine
from autofit.knobs import KNOBS, SPLIT
from autofit.knobs.base import Knob, Rule


def objection(candidate: Candidate, problem: Problem) -> str | None:
    return barred_by_job(candidate, problem) or dead_end(candidate, problem)


def are_about(knob: str) -> bool:
    """Whether any rule is about this knob."""
    groups = [rules.RULES, *(each.rules for each in KNOBS.values()), *(engine.rules for engine in ENGINES)]
    return any(knob in rule.knobs for group in groups for rule in group)


def dead_end(candidate: Candidate, problem: Problem, undecided: Set[str] = frozenset()) -> str | None:
    """What the machine, a knob or an engine has against it, under any split. What is hardest to change comes first.

    The rules about an `undecided` knob are left out.
    """
    changed = [KNOBS[name] for name in KNOBS if candidate[name] != problem.given[name]]
    needing_gpu = {knob.name for knob in changed if candidate[knob.name] in knob.needs_gpu}
    if not problem.on_cuda and needing_gpu.difference(problem.constraints.on_cpu):
        return "it needs a GPU"
    for knob in changed:
        package = knob.packages.get(str(candidate[knob.name]))
        if package and package not in problem.packages:
            return f"install {package} to bring it in"
    names = {knob.name for knob in changed}
    for rule in _rules_under(engine_of(candidate), tuple(KNOBS.values())):
        if not names.isdisjoint(rule.knobs) and undecided.isdisjoint(rule.knobs) and rule.applies(candidate, problem):
            return rule.reason.format(constraints=problem.constraints)
    return None


@functools.cache
def _rules_under(engine: Engine, knobs: tuple[Knob, ...]) -> list[Rule]:
    every_rule = (*(rule for knob in knobs for rule in knob.rules), *engine.rules, *rules.RULES)
    return sorted(every_rule, key=lambda rule: (rule.has_cure, rule.advisory))


def cannot_be_written(candidate: Candidate, problem: Problem, undecided: Set[str] = frozenset()) -> str | None:
    """What the job's own script or framework has against it."""
    for knob in candidate.changes_from(problem.given):
        if obstacle := problem.constraints.fixed.get(knob):
            return str(obstacle)
    for constraint in problem.constraints.forbidden:
        if constraint.if_accumulating and (candidate.accumulation == 1 or "accumulation" in undecided):
            continue
        if not undecided.isdisjoint(constraint.values):
            continue
        if all(value_of(candidate, name) in values for name, values in constraint.values.items()):
            is_own = all(value_of(candidate, name) == value_of(problem.given, name) for name in constraint.values)
            if not is_own or (constraint.if_accumulating and problem.given.accumulation == 1):
                return constraint.reason
    return None


def barred_by_job(candidate: Candidate, problem: Problem) -> str | None:
    """What the job's own script, framework or checkpoints have against it."""
    if reason := cannot_be_written(candidate, problem):
        return reason
    if problem.only is not None:
        is_held = any(candidate[knob] not in values for knob, values in problem.only.items())
        return "a recovery changes no more than it must, and its checkpoint must still load" if is_held else None
    if problem.resumed:
        # The user answers for what they have pinned.
        chosen = set(problem.options.pins)
        if chosen & set(SPLIT) or problem.options.global_batch is not None:
            chosen |= set(SPLIT)
        as_written = {knob: problem.resumed[knob] for knob in chosen}
        if not can_resume(problem.resumed, candidate.replace(**as_written)):
            return "the output folder holds checkpoints, which must still load; move them away to tune this"
    return None
