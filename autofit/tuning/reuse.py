"""Whether a stored result still answers today's command."""

from __future__ import annotations

import contextlib
import dataclasses

from autofit.core.errors import UsageError
from autofit.core.knobs import Candidate
from autofit.core.result import Proposal, Result, Status, Vetted
from autofit.core.rules import KEPT_ON_RESUME
from autofit.core.serial import build
from autofit.report.progress import say
from autofit.store import fingerprint
from autofit.tuning.context import Context


def reusable(context: Context, stored: Result) -> Result | None:
    if stored.facts is None or stored.as_given is None:
        return None
    if changed := fingerprint.changes(stored.fingerprint, context.fingerprint(stored.facts.sources)):
        more = f", and {len(changed) - 5} more" if len(changed) > 5 else ""
        say(f"the stored result no longer holds. Changed: {', '.join(changed[:5])}{more}")
        return None
    steering = context.options.steering()
    if stored.status is Status.VETTED and stored.steering == steering:
        if stored.too_short_at and _may_be_worth_more(context, stored):
            say("the search was cut short for a short job, and goes on")
            return None
        result = stored
    elif proposal := next((p for p in stored.proposals if _accepts(context, stored, p)), None):
        vetted = {field.name: getattr(proposal, field.name) for field in dataclasses.fields(Vetted)}
        result = dataclasses.replace(
            stored, **vetted, status=Status.VETTED, reason="", proposals=[], advice=[], steering=steering
        )
    else:
        return None
    resumed, ours = context.resumed(stored.facts, stored.as_given.candidate), build(Candidate, result.knobs)
    if resumed and any(resumed[knob] != ours[knob] for knob in KEPT_ON_RESUME):
        say("the output folder holds checkpoints from another config, which the stored result would not load")
        return None
    return result


def _may_be_worth_more(context: Context, stored: Result) -> bool:
    return stored.too_short_at != fingerprint.length(context.job) or context.options.time_budget_seconds is not None


def borrowed(context: Context) -> Result | None:
    """For a task of an array: what was vetted for the same job before the array, or by another of its tasks."""
    for folder in context.relatives:
        with contextlib.suppress(UsageError):
            stored = folder.read_result()
            holds = stored and stored.facts and stored.fingerprint == context.fingerprint(stored.facts.sources)
            if stored and holds and (result := reusable(context, stored)):
                source = [f"its trials are in {folder}"] * folder.trial_folder(1).is_dir()
                return dataclasses.replace(result, notes=[*result.notes, *source])
    return None


def _accepts(context: Context, stored: Result, proposal: Proposal) -> bool:
    options, knobs = context.options, proposal.knobs or {}
    unchanged = all(stored.steering[name] == options.steering()[name] for name in ("global_batch", "headroom"))
    pins_hold = all(knobs[knob] in values for knob, values in options.pins.items())
    return unchanged and pins_hold and all(map(options.permits, proposal.changes_training))
