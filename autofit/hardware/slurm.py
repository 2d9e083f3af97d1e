"""The SLURM allocation that autofit runs in, if any."""

from __future__ import annotations

import subprocess
import time
from collections.abc import Mapping


def remaining_seconds(environment: Mapping[str, str]) -> float | None:
    job = environment.get("SLURM_JOB_ID")
    if not job:
        return None
    end = environment.get("SLURM_JOB_END_TIME", "")
    if not end.isdigit():  # not set before SLURM 23.02
        try:
            query = ["squeue", "-h", "-j", job, "-o", "%e"]
            timed = {**environment, "SLURM_TIME_FORMAT": "%s"}
            end = subprocess.run(query, env=timed, capture_output=True, text=True, timeout=10).stdout.strip()
        except (OSError, subprocess.TimeoutExpired):
            return None
    return max(int(end) - time.time(), 0) if end.isdigit() else None


def has_sibling_tasks(environment: Mapping[str, str]) -> bool:
    """Whether srun started several of this command. The batch shell has task variables too, but no step."""
    return "SLURM_STEP_ID" in environment and environment.get("SLURM_STEP_NUM_TASKS", "1") != "1"
