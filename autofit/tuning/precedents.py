"""Earlier trials of the same model on the same kind of hardware: in this result folder, and in those beside it."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Sequence

from autofit.core.facts import Facts
from autofit.core.problem import Problem
from autofit.core.trial import Outcome, Trial, Verdict
from autofit.search.estimator import Precedent
from autofit.store.folder import ResultFolder

_MOST_FOLDERS, _MOST_JOBS = 20, 3


def _kind(facts: Facts) -> tuple[object, ...] | None:
    model, device = facts.model, facts.device
    if not (model and device and facts.data):
        return None
    hardware = (device.device, device.world_size, device.nodes, device.capability, device.card_bytes)
    return model.name, model.parameters, model.trainable, facts.compute_bits, facts.data.sequences, *hardware


def _folders(own: ResultFolder) -> list[ResultFolder]:
    with contextlib.suppress(OSError):
        results = sorted(own.path.parent.glob("*/state.json"), key=lambda path: -path.stat().st_mtime)
        return [ResultFolder(path.parent) for path in results[:_MOST_FOLDERS]]
    return [own]


def find(own: ResultFolder, problem: Problem, current: Sequence[Trial]) -> list[Precedent]:
    """The latest first. They only correct the prediction: nothing is vetted or ruled out by them."""
    kind, given, data = _kind(problem.facts), problem.given, problem.facts.data
    if kind is None or data is None:
        return []
    found, used = [], {trial.number for trial in current}
    for folder in _folders(own):
        jobs: dict[tuple[str, int], list[Outcome]] = collections.defaultdict(list)
        for trial in reversed(folder.read_trials(folder.read_state().first_trial)):
            is_current = folder.path == own.path and trial.number in used
            if not is_current and _kind(trial.facts) == kind and trial.facts.data:
                jobs[trial.fingerprint, trial.facts.data.longest] += trial.outcomes
        for (_, longest), outcomes in jobs.items():
            ours = (
                dataclasses.replace(o, candidate=o.candidate.but(cutoff=given.cutoff, eval_batch=given.eval_batch))
                for o in outcomes
                if o.verdict in (Verdict.FITS, Verdict.OVER_LIMIT)
            )
            found.append(Precedent(tuple(ours), longest / data.longest if data.longest else 1.0))
    return found[:_MOST_JOBS]
