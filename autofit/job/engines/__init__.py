"""DeepSpeed's, FSDP's and the allocator's settings, spelled once for every launcher and framework.

An engine may be turned on in the script's settings (Trainer's `deepspeed` and `fsdp`) or in the launcher's. A job that
stays with its engine is edited where it stands. One that moves has the old engine cleared from both places.
Imports the rest of `job` but `frameworks`, and `core`.
"""

from __future__ import annotations

from autofit.core.knobs import Candidate
from autofit.core.problem import Problem
from autofit.job.draft import Draft
from autofit.job.engines import allocator
from autofit.job.engines.deepspeed import DeepSpeed
from autofit.job.engines.fsdp import Fsdp
from autofit.job.launchers.base import Launcher


def write(
    launcher: Launcher,
    draft: Draft,
    deepspeed: DeepSpeed,
    fsdp: Fsdp,
    candidate: Candidate,
    problem: Problem,
    cap: float | None,
) -> None:
    """`cap` is a share of each card."""
    given = problem.given
    if (candidate.sharding, candidate.offload) != (given.sharding, given.offload):
        own = "deepspeed" if deepspeed.in_use() else "fsdp" if fsdp.in_use() else "ddp"
        if candidate.engine != own:
            deepspeed.clear()
            fsdp.clear()
            if launcher.engine(draft):
                launcher.switch_engine(draft, None, problem.world_size)
        if candidate.engine == "deepspeed":
            deepspeed.write(candidate, problem)
        elif candidate.engine == "fsdp":
            fsdp.write(candidate, problem)
    if deepspeed.in_use():
        deepspeed.match_batch(candidate, problem.world_size)
    if candidate.allocator != given.allocator:
        allocator.set_option(draft.environment, "expandable_segments", str(candidate.allocator == "expandable"))
    if cap:
        allocator.cap(draft.environment, cap)
