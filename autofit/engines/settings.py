"""DeepSpeed's, FSDP's and the allocator's settings, spelled once for every launcher and framework.

An engine may be turned on in the script's settings (Trainer's `deepspeed` and `fsdp`) or in the launcher's. A job that
stays with its engine is edited where it stands. One that moves has the old engine cleared from both places.
Imports the rest of `job` but `frameworks`, and `core`.
"""

from __future__ import annotations

from autofit.config.editor import JobEditor
from autofit.core.candidate import Candidate
from autofit.core.problem import Problem
from autofit.engines import engine_of
from autofit.engines.deepspeed.settings import DeepSpeed
from autofit.engines.fsdp.settings import Fsdp
from autofit.knobs import allocator
from autofit.launchers.base import Launcher


def write(
    launcher: Launcher,
    editor: JobEditor,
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
        if engine_of(candidate).name != own:
            deepspeed.clear()
            fsdp.clear()
            if launcher.engine(editor):
                launcher.switch_engine(editor, None, problem.topology.ranks)
        if engine_of(candidate).name == "deepspeed":
            deepspeed.write(candidate, problem)
        elif engine_of(candidate).name == "fsdp":
            fsdp.write(candidate, problem)
    if deepspeed.in_use():
        deepspeed.match_batch(candidate, problem.topology.ranks)
    if candidate.allocator != given.allocator:
        allocator.set_option(editor.environment, "expandable_segments", str(candidate.allocator == "expandable"))
    if cap:
        allocator.cap(editor.environment, cap)
