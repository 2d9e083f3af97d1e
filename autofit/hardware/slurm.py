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


def node_rank_slip(environment: Mapping[str, str]) -> str | None:
    """`export NODE_RANK=$SLURM_PROCID` in the batch script is expanded once, there, so every node gets 0."""
    name = next((name for name in ("NODE_RANK", "MACHINE_RANK") if environment.get(name) == "0"), None)
    in_batch_script = "SLURM_STEP_ID" not in environment
    several = environment.get("SLURM_JOB_NUM_NODES", "1") != "1"
    if name and several and (in_batch_script or environment.get("SLURM_NODEID", "0") != "0"):
        return f"{name} is 0 on every node; set it inside the command that srun starts, as \\$SLURM_NODEID."
    return None
