"""Earlier trials of the same model on the same kind of hardware: in this result folder, and in those beside it."""

import collections
import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from autofit.core.facts import Facts
from autofit.core.problem import Problem
from autofit.core.trial import Outcome, Trial, Verdict
from autofit.search.estimator import WarmStart
from autofit.store.folder import ResultFolder

_MOST_FOLDERS = 20
_MOST_JOBS = 3


def _kind(facts: Facts) -> tuple[object, ...] | None:
    model = facts.model
    device = facts.device
    if not (model and device and facts.data):
        return None
    hardware = (device.device, device.world_size, device.nodes, device.capability, device.card_bytes)
    return model.name, model.parameters, model.trainable, facts.compute_bits, facts.data.sequences, *hardware


def _in_folder(folder: ResultFolder, problem: Problem, used: set[int]) -> Iterator[WarmStart]:
    kind = _kind(problem.facts)
    data = problem.facts.data
    own_sizes = {"cutoff": problem.given.cutoff, "eval_batch": problem.given.eval_batch}
    jobs: dict[tuple[str, int], list[Outcome]] = collections.defaultdict(list)
    for trial in reversed(folder.read_trials(folder.read_state().first_trial)):
        if problem.given.keys() - trial.request.launched.keys():
            continue  # it was stored before some knob existed, so it is not known what it measured
        if kind and trial.number not in used and _kind(trial.facts) == kind and trial.facts.data:
            jobs[trial.fingerprint, trial.facts.data.longest] += trial.outcomes
    for (_, longest), outcomes in jobs.items():
        ours = (
            replace(outcome, candidate=outcome.candidate.replace(**own_sizes))
            for outcome in outcomes
            if outcome.verdict in (Verdict.FITS, Verdict.OVER_LIMIT)
        )
        yield WarmStart(tuple(ours), longest / data.longest if data and data.longest else 1.0)


def find(own: ResultFolder, problem: Problem, current: Sequence[Trial]) -> list[WarmStart]:
    """They only correct the prediction: nothing is vetted or ruled out by them."""
    found: list[WarmStart] = []
    with contextlib.suppress(OSError):
        beside = [path.parent for path in own.path.parent.glob("*/state.json")]
        beside = [path for path in beside if os.path.isfile(path / ".lock")]
        beside.sort(key=os.path.getmtime, reverse=True)
        for folder in map(ResultFolder, beside[:_MOST_FOLDERS]):
            with contextlib.suppress(Exception):  # another job's folder may be in any state
                found += _in_folder(folder, problem, {trial.number for trial in current if folder.path == own.path})
    return found[:_MOST_JOBS]
