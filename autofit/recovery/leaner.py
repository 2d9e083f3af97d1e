"""Has the search find and vet the fastest config that is clearly leaner, changing as little as will do."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from autofit.core.answer import Answer
from autofit.core.candidate import Candidate, Value
from autofit.core.problem import Problem
from autofit.core.recovery import LateFailure
from autofit.core.result import Result, Status
from autofit.engines import engine_of
from autofit.knobs import KNOBS, SPLIT
from autofit.knobs.base import Effect
from autofit.search.search import search
from autofit.tuning import conclusion
from autofit.tuning.budget import Budget
from autofit.tuning.context import Context
from autofit.tuning.launches import Launches
from autofit.tuning.prior import Priors

_FIRST = ("allocator", "eval_batch", "checkpointing", *SPLIT)  # they leave the kernels and the checkpoint as they are
_ANY_SAVING = 0.95

Only = dict[str, tuple[Value, ...]]


@dataclass(frozen=True, kw_only=True)
class Found:
    result: Result
    failure: LateFailure  # with the share that this config meets


def _stages(failed: Candidate, problem: Problem, resumes: bool) -> list[Only]:
    """The values that the knobs are held to, from the least change to the most."""
    same: Only = {knob: (failed[knob],) for knob in KNOBS if knob not in _FIRST}
    training = [knob.name for knob in KNOBS.values() if knob.effect is Effect.TRAINING]
    # Quantized weights and another optimizer cannot load the checkpoint.
    allowed = [knob for knob in training if problem.options.permits(knob) and (knob == "cutoff" or not resumes)]
    kept = {knob: same[knob] for knob in training}
    sharding: Only = {}
    if resumes:
        sharding = {"sharding": engine_of(failed).shardings_that_load(failed.sharding)}
        kept |= {knob.name: same[knob.name] for knob in KNOBS.values() if not knob.may_change_on_resume}
    stages = [same, kept | {"sharding": same["sharding"]}, kept | sharding]
    return [*stages, {knob: values for knob, values in stages[-1].items() if knob not in allowed}]


class LeanerSearch:
    """Searches that share their trials and the traced model."""

    def __init__(self, context: Context, launches: Launches, budget: Budget, exits: contextlib.ExitStack) -> None:
        self._context = context
        self._launches = launches
        self._budget = budget
        self._priors = Priors(context, exits)

    def _attempts(self, failures: Sequence[LateFailure], resumes: bool) -> Iterator[tuple[Only, LateFailure]]:
        """A crash tells only that more was needed, and not how much. So each further one doubles the step down."""
        last = failures[-1]
        stages = _stages(last.candidate, self._launches.problem(), resumes)
        repeats = sum(one.phase == last.phase and one.verdict is last.verdict for one in failures[:-1])
        for halvings in range(min(repeats, 3), 0, -1):
            yield stages[0], replace(last, share=last.share / 2**halvings)
        yield from ((only, last) for only in stages)
        for only in (stages[0], stages[2]):
            yield only, replace(last, share=_ANY_SAVING, lacking_bytes=0, neighbour_bytes=0)

    def find(self, failures: Sequence[LateFailure], *, resumes: bool, held: Sequence[str]) -> Found | None:
        """The `held` knobs stay as they were when it failed."""
        if not self._launches.trials:
            self._launches.run_as_given()
        if conclusion.without_search(self._launches.problem(), self._launches.trials[0]):
            return None
        failures = list(map(self._launches.completed, failures))
        kept: Only = {knob: (failures[-1].candidate[knob],) for knob in held}
        for only, failure in self._attempts(failures, resumes):
            problem = functools.partial(self._problem, (failure,), only | kept)
            answer = self._search(problem)
            if answer.split_held and not (answer.confirmed or "micro_batch" in held):
                return self.find(failures, resumes=resumes, held=[*held, *SPLIT])
            if answer.confirmed and answer.permitted:
                result = conclusion.conclude(answer, problem(), self._launches.trials)
                return Found(result=result, failure=failure) if result.status is Status.VETTED else None
            if answer.unfinished or answer.stopped_by:
                break
        return None

    def _problem(self, failures: tuple[LateFailure, ...], only: Only) -> Problem:
        # A job that keeps the split which it trains with is not held to its own by an objection.
        resumed = failures[-1].candidate if "micro_batch" in only else None
        return replace(self._launches.problem(), late_failures=failures, only=only, resumed=resumed)

    def _search(self, problem: "functools.partial[Problem]") -> Answer:
        trials = self._launches.trials
        config = self._context.folder.first_model_config(trials)
        return search(
            lambda: (problem(), trials),
            lambda request: self._launches.run(request, problem()),
            lambda: self._budget.is_short(trials),
            lambda known, layouts: self._priors.prior(known, config, layouts),
        )
