"""What to launch."""

from autofit.config.editor import RenderedJob
from autofit.core.candidate import Candidate
from autofit.core.problem import Problem
from autofit.core.recovery import Resume
from autofit.probe.config import ProbeConfig
from autofit.probe.facts import Record


class LaunchRequest(Record):
    """This node's job, and what it was rendered from. Each other node renders the same from its own command."""

    job: RenderedJob
    port: int | None = None  # for the job's rendezvous, in place of its own
    candidate: Candidate | None = None  # None, like `problem`, for the job as given
    problem: Problem | None = None
    memory_fraction: float | None = None
    resume: Resume | None = None
    probe: ProbeConfig | None = None  # only a trial has one
