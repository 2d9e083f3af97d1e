"""The SLURM allocation that autofit runs in, if any."""

import os
import re
import subprocess
import time
from collections.abc import Mapping

from autofit.core.units import MiB

Environment = Mapping[str, str]

HIGHEST_STEP_ID = 0xFFFFFFF0  # the ids above it stand for the batch script, salloc's shell and the like


def _number(environment: Environment, name: str) -> int | None:
    text = environment.get(name, "")
    return int(text) if text.isdecimal() else None


def _ask(environment: Environment, *command: str) -> str:
    """Empty where SLURM's commands are missing, as in a container, or do not answer."""
    try:
        timed = {**environment, "SLURM_TIME_FORMAT": "%s"}
        return subprocess.run(command, env=timed, capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def job_id(environment: Environment) -> str | None:
    return None if _number(environment, "SLURM_JOB_ID") is None else environment["SLURM_JOB_ID"]


def array_task(environment: Environment) -> int | None:
    return _number(environment, "SLURM_ARRAY_TASK_ID")


def is_requeued(environment: Environment) -> bool:
    return bool(_number(environment, "SLURM_RESTART_COUNT"))


def is_in_step(environment: Environment) -> bool:
    """Whether srun started this process as a task. run.sh makes the same test."""
    step = _number(environment, "SLURM_STEP_ID")
    if step is None or step > HIGHEST_STEP_ID:  # SLURM 26.05 gives a batch script -5, and salloc's shell -6
        return False
    # Before 26.05, a script that was submitted from within a step inherits all of that step's variables but one:
    # srun always sets SLURM_UMASK, and slurmstepd takes it away from a batch script.
    return "SLURM_UMASK" in environment or environment.get("ENVIRONMENT") != "BATCH"


def step_tasks(environment: Environment) -> int:
    """How many of this command srun started. The batch shell has task variables too, but no step."""
    if "SLURM_PTY_PORT" in environment and os.isatty(0):  # with --pty, only the first task has a shell
        return 1
    if not is_in_step(environment):
        return 1
    return _number(environment, "SLURM_STEP_NUM_TASKS") or 1


def task(environment: Environment) -> int:
    if step_tasks(environment) == 1:
        return 0
    return _number(environment, "SLURM_PROCID") or 0


def step_name(environment: Environment) -> str:
    """The same for all tasks of one start of a step, and for no other."""
    names = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    return ".".join(str(_number(environment, name) or 0) for name in names)


def remaining_seconds(environment: Environment) -> float | None:
    job = job_id(environment)
    if job is None:
        return None
    end = _number(environment, "SLURM_JOB_END_TIME")
    if end is None:  # not set before SLURM 23.02. An array's own id also lists its other tasks
        listed = re.search(rf"^{job} (\d+)$", _ask(environment, "squeue", "-h", "-j", job, "-o", "%A %e"), re.M)
        end = int(listed[1]) if listed else None
    return None if end is None else max(end - time.time(), 0)


def memory_limit_bytes(environment: Environment) -> int:
    """0 for none. SLURM may enforce --mem by polling, with no cgroup."""
    for_cpus = (_number(environment, "SLURM_MEM_PER_CPU") or 0) * (_number(environment, "SLURM_CPUS_ON_NODE") or 0)
    return (_number(environment, "SLURM_MEM_PER_NODE") or for_cpus) * MiB


def node_names(environment: Environment) -> list[str]:
    listed = environment.get("SLURM_JOB_NODELIST")
    return _ask(environment, "scontrol", "show", "hostnames", listed).split() if listed else []


def address_of(node: str, environment: Environment) -> str:
    """A node's name need not be one that resolves."""
    found = re.search(r"\bNodeAddr=(\S+)", _ask(environment, "scontrol", "show", "node", node))
    return found[1] if found else node


def node_rank_slip(environment: Environment) -> str | None:
    """`export NODE_RANK=$SLURM_PROCID` in the batch script is expanded once, there, so every node gets 0."""
    name = next((name for name in ("NODE_RANK", "MACHINE_RANK") if environment.get(name) == "0"), None)
    in_batch_script = not is_in_step(environment)
    several = environment.get("SLURM_JOB_NUM_NODES", "1") != "1"
    if name and several and (in_batch_script or environment.get("SLURM_NODEID", "0") != "0"):
        return f"{name} is 0 on every node; set it inside the command that srun starts, as \\$SLURM_NODEID."
    return None


def step_id(environment: Environment) -> str:
    """As sacct and SLURM's messages name it."""
    return f"{job_id(environment)}.{environment['SLURM_STEP_ID'] if is_in_step(environment) else 'batch'}"


def log_file(environment: Environment) -> str | None:
    """The batch script's stderr."""
    found = re.search(r"(?m)^ *StdErr=(/.*)$", _ask(environment, "scontrol", "show", "job", str(job_id(environment))))
    return found[1] if found else None


def ended_out_of_memory(step: str, environment: Environment) -> float | None:
    """When it did, by the accounting. Of a requeued job, the last start that has ended counts."""
    listed = _ask(environment, "sacct", "--duplicates", "-nP", "-o", "JobIDRaw,State,End", "-j", step)
    ends = re.findall(rf"(?m)^{re.escape(step)}\|([^|]*)\|(\d+)$", listed)
    return float(ends[-1][1]) if ends and ends[-1][0] == "OUT_OF_MEMORY" else None


def tells_of_memory_kill(log: str, step: str) -> bool:
    """slurmstepd's words for a kill by the cgroup, and by its own polling."""
    name = re.escape(step)
    return bool(re.search(rf"oom[-_]kill event.* (StepId=|step ){name}\b|{name} exceeded (virtual )?memory limit", log))
