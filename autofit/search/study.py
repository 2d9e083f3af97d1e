"""The Optuna study: throughput to maximise, with memory as a constraint. Its TPE orders what the estimator cannot."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import optuna

from autofit.core.candidate import Candidate
from autofit.core.trial import Outcome, Verdict
from autofit.knobs import KNOBS

_DISTRIBUTIONS = {
    knob.name: optuna.distributions.CategoricalDistribution([*knob.choices, "other"])
    for knob in KNOBS.values()
    if knob.choices
}


def _parameters(candidate: Candidate) -> dict[str, Any]:
    return {name: candidate[name] if candidate[name] in KNOBS[name].choices else "other" for name in _DISTRIBUTIONS}


class Study:
    """Made anew from our own trial records, which are the stored truth."""

    def __init__(self, outcomes: Sequence[Outcome]) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._has_setter = hasattr(optuna.Trial, "set_constraint")  # before it, the sampler took a function
        by_function = {} if self._has_setter else {"constraints_func": lambda trial: [trial.user_attrs["excess"]]}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # constraints are marked experimental
            sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=0, **by_function)
            self._study = optuna.create_study(direction="maximize", sampler=sampler)
            for outcome in outcomes:
                self._tell(outcome)

    def _tell(self, outcome: Outcome) -> None:
        # Samplers pass over failed trials, so a failure is told as a violated constraint.
        memory, excess = outcome.memory, 1.0
        if memory and memory.capacity_bytes and outcome.verdict is Verdict.OVER_LIMIT:
            excess = max(memory.device_bytes / memory.capacity_bytes - 1, 0.01)
        elif outcome.verdict is Verdict.FITS:
            excess = 0.0
        self._study.enqueue_trial(_parameters(outcome.candidate))
        trial = self._study.ask(_DISTRIBUTIONS)
        trial.set_constraint("memory", excess) if self._has_setter else trial.set_user_attr("excess", excess)
        self._study.tell(trial, outcome.speed.samples_per_second if outcome.speed else 0.0)

    def ask(self, candidates: Sequence[Candidate]) -> Candidate:
        """The one nearest to what TPE proposes, which knows nothing of what may be combined."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            proposed = self._study.ask(_DISTRIBUTIONS).params
        return max(candidates, key=lambda candidate: len(_parameters(candidate).items() & proposed.items()))
