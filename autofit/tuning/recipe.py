"""What a follower needs to write, from its own command, the job that the leader has written."""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autofit.config.editor import RenderedJob
from autofit.core.candidate import Candidate
from autofit.core.facts import Facts
from autofit.core.options import Options
from autofit.core.problem import JobConstraints, Problem
from autofit.job.job import Job
from autofit.store.fingerprint import digest
from autofit.store.folder import is_on_disk, put_on_disk

_LAG_SECONDS = 1.0  # NFS may take a minute to show another node's files; a copy of one's own is quicker


@dataclass(frozen=True, kw_only=True)
class Recipe:
    candidate: Candidate
    given: Candidate
    facts: Facts
    constraints: JobConstraints
    host_bytes: int | None
    folder: str
    files: str  # digest
    cap: float | None

    def write(self, job: Job, options: Options, task: int, port: int | None) -> RenderedJob:
        problem = Problem(
            given=self.given,
            facts=self.facts,
            options=options,
            constraints=self.constraints,
            packages=job.packages,
            host_bytes=self.host_bytes,
        )
        written = job.write(self.candidate, problem, Path(self.folder), port, self.cap)
        own, deadline = digest(written.files), time.monotonic() + _LAG_SECONDS
        while own == self.files and time.monotonic() < deadline:
            if is_on_disk(written):
                return written
            time.sleep(0.1)
        # Each node may have a config of its own. The digest keeps this copy apart from one that is still in use.
        written = job.write(self.candidate, problem, Path(f"{self.folder}-task-{task}-{own[:6]}"), port, self.cap)
        if not is_on_disk(written):
            put_on_disk(written)
        return written


def of(written: RenderedJob, candidate: Candidate, problem: Problem, cap: float | None = None) -> dict[str, Any]:
    recipe = Recipe(
        candidate=candidate,
        given=problem.given,
        facts=problem.facts.without_lengths(),
        constraints=problem.constraints,
        host_bytes=problem.host_bytes,
        folder=str(written.folder),
        files=digest(written.files),
        cap=cap,
    )
    return dataclasses.asdict(recipe)
