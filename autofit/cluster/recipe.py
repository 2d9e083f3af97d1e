"""How a follower renders, from its own command, the job that the leader has rendered."""

from __future__ import annotations

import dataclasses
import time
from pathlib import Path

from autofit.config.editor import RenderedJob
from autofit.core.candidate import Candidate
from autofit.core.options import Options
from autofit.core.problem import Problem
from autofit.job.job import Job
from autofit.run.request import LaunchRequest
from autofit.store.fingerprint import digest
from autofit.store.folder import is_on_disk, put_on_disk

_LAG_SECONDS = 1.0  # NFS may take a minute to show another node's files; a copy of one's own is quicker


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """What a job was rendered from, less what each task has of its own."""

    candidate: Candidate
    problem: Problem
    memory_fraction: float | None
    folder: str
    files_digest: str

    @staticmethod
    def of(request: LaunchRequest) -> Recipe | None:
        """None for the job as given."""
        if request.candidate is None or request.problem is None:
            return None
        facts = request.problem.facts.without_lengths()
        return Recipe(
            candidate=request.candidate,
            problem=dataclasses.replace(request.problem, facts=facts, options=Options(), resumed=None),
            memory_fraction=request.memory_fraction,
            folder=str(request.job.folder),
            files_digest=digest(request.job.files),
        )

    def render(self, job: Job, options: Options, task: int, port: int | None) -> RenderedJob:
        """Leaves its files on disk."""
        problem = dataclasses.replace(self.problem, options=options, packages=job.packages)
        rendered = job.write(self.candidate, problem, Path(self.folder), port, self.memory_fraction)
        own_digest = digest(rendered.files)
        deadline = time.monotonic() + _LAG_SECONDS
        while own_digest == self.files_digest and time.monotonic() < deadline:
            if is_on_disk(rendered):
                return rendered
            time.sleep(0.1)
        # Each node may have a config of its own. The digest keeps this copy apart from one that is still in use.
        own_folder = Path(f"{self.folder}-task-{task}-{own_digest[:6]}")
        rendered = job.write(self.candidate, problem, own_folder, port, self.memory_fraction)
        if not is_on_disk(rendered):
            put_on_disk(rendered)
        return rendered
