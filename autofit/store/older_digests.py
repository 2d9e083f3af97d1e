"""Results without `tuned_at` have the configs' names in their digests of settings. Later ones leave the names out."""

import copy
from dataclasses import replace

from autofit.config.setting_roles import Setting
from autofit.core.result import Result
from autofit.job.job import Job
from autofit.store import fingerprint


class _WithFileName(Setting):
    @property
    def place(self) -> str:
        return self.label


def updated(result: Result, job: Job) -> Result:
    """With today's form of each digest that holds for this job."""
    if result.tuned_at or result.facts is None:
        return result
    older = copy.copy(job)
    older.settings = [_WithFileName(setting.label, setting.value) for setting in job.settings]
    ranks = result.facts.topology.ranks
    if result.schedule == fingerprint.schedule(older, result.facts):
        result = replace(result, schedule=fingerprint.schedule(job, result.facts))
    if result.order == fingerprint.order(older, ranks):
        result = replace(result, order=fingerprint.order(job, ranks))
    if result.too_short_at == fingerprint.length(older):
        result = replace(result, too_short_at=fingerprint.length(job))
    return result
