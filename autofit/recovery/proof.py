"""A sandboxed trial in which the job is told to resume, before the training is."""

from dataclasses import dataclass, replace

from autofit.core.recovery import Resume
from autofit.core.result import Result
from autofit.core.trial import Verdict
from autofit.diagnose.text import plain
from autofit.guards import resumption
from autofit.guards.resumption import Finding, Lapse
from autofit.probe import events
from autofit.recovery.checkpoints import Checkpoint
from autofit.tuning.context import Context
from autofit.tuning.launches import Launches


@dataclass(frozen=True, kw_only=True)
class Proof:
    finding: Finding
    ran_out: Verdict | None = None  # of memory, in the first update


def prove(context: Context, launches: Launches, result: Result, checkpoint: Checkpoint, resume: Resume) -> Proof:
    observation = launches.run_resumed(result, context.problem_of(result), resume)
    failure = observation.failure
    if failure or observation.out_of_scope:
        reason = f"it fails: {plain(failure.reason) if failure else observation.out_of_scope}"
        ran_out = failure.verdict if failure and failure.verdict.lacks_memory else None
        return Proof(finding=Finding(lapse=Lapse.STATE, reason=reason), ran_out=ran_out)
    rate_follows_updates = result.loop is not None and len(set(result.loop.rates.values())) > 1
    findings = [
        resumption.check(seen, checkpoint.saved, result.candidate, rate_follows_updates)
        for seen in observation.seen.all(events.Resumed)
    ]
    lapses = sorted((one for one in findings if one.lapse), key=lambda one: one.lapse is Lapse.DATA)
    finding = next(iter(lapses), findings[0])
    if finding.lapse is Lapse.DATA and context.options.allows_data_order:
        finding = replace(finding, lapse=None, unchecked=(f"the place in the data, as allowed: {finding.reason}",))
    return Proof(finding=finding)
