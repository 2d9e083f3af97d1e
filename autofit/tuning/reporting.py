"""Gathers what report.html shows from the result folder, and writes it."""

from __future__ import annotations

import contextlib

from autofit.config.editor import RenderedJob
from autofit.core.candidate import Candidate
from autofit.core.result import Result
from autofit.core.trial import Memory, Trial
from autofit.predict.prior import Prior
from autofit.probe.events import Reader, Record
from autofit.report import page, result_page
from autofit.run.launch import RECORDS
from autofit.store.folder import write_whole
from autofit.tuning.context import Context


def _parts(context: Context, result: Result, candidate: Candidate, memory: Memory) -> dict[str, float]:
    """A trial measures only the sum of the tensors, so the prediction splits it."""
    assert result.facts and result.as_given
    prior = Prior(context.problem(result.facts, result.as_given.candidate))
    resident = min(prior.resident_bytes(candidate), memory.allocated_bytes)
    gradients = min(prior.gradient_bytes(candidate), memory.allocated_bytes - resident)
    parts = {
        "weights and optimizer state (predicted)": resident,
        "gradients (predicted)": gradients,
        "activations and temporaries (the rest of the measured tensors)": memory.allocated_bytes - resident - gradients,
        "the allocator's cache (measured)": memory.device_bytes - memory.context_bytes - memory.allocated_bytes,
        "the CUDA context (measured)": memory.context_bytes,
    }
    return {name: amount for name, amount in parts.items() if amount > memory.device_bytes / 1000}


def _records(context: Context, trial: Trial) -> list[Record]:
    with contextlib.suppress(OSError):
        return Reader(str(context.folder.trial_folder(trial.number) / RECORDS)).new()
    return []


def _trials(context: Context, result: Result) -> list[Trial]:
    """None if the result was borrowed from another folder."""
    stored = context.folder.read_trials(context.folder.read_state().first_trial)
    return [trial for trial in stored if trial.reads == result.reads]


def write(context: Context, result: Result, written: RenderedJob | None) -> None:
    folder, job, vetted = context.folder, context.job, result_page.shown(result)
    trials = _trials(context, result)
    last = next((t for t in trials if t.number == (vetted.confirmed_in_trial if vetted else trials[-1].number)), None)
    outcome = last.outcomes[0] if vetted and last and last.outcomes else None
    made = result_page.page(
        result,
        trials,
        _records(context, last) if last else [],
        job=" ".join(page.by_option(job.command, context.secrets)),
        folder=str(folder),
        changes=page.changes(job.as_given(), written, context.secrets) if written else {},
        parts=_parts(context, result, outcome.candidate, outcome.memory) if outcome and outcome.memory else {},
    )
    write_whole(folder.report, page.render(made))
