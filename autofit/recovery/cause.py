"""What a crash says of the config, and what SLURM says of a training whose supervisor was killed with it."""

import contextlib
import os
import time
from collections.abc import Mapping
from pathlib import Path

from autofit.core.recovery import Crash, LateFailure
from autofit.core.trial import Verdict
from autofit.core.units import GiB, MiB
from autofit.explain import figures
from autofit.hardware import slurm
from autofit.recovery.record import Record

_LEAST_NEIGHBOUR_BYTES = GiB // 4  # less than any CUDA context
_LOG_BYTES = MiB


def late_failure(crash: Crash, record: Record, held_bytes: int) -> LateFailure:
    """`held_bytes` is what others hold of the fullest GPU, now that the job is gone."""
    neighbour_bytes = held_bytes if crash.verdict is Verdict.DEVICE_OOM else 0
    lacking_bytes = stranded_bytes = 0
    is_capped = False
    if told := figures.read(crash.message):
        stranded_bytes = told.unused_bytes or 0
        reserved_bytes = (told.allocated_bytes or 0) + stranded_bytes
        # The neighbour may have left again. A context that the job's own launcher holds was there in the trials too.
        device = record.result.facts and record.result.facts.device
        own_bytes = reserved_bytes + (device.context_bytes if device else 0)
        beside_bytes = (told.capacity_bytes or 0) - (told.free_bytes or 0) - own_bytes
        if not figures.is_crowded_by_ranks(told):
            neighbour_bytes = max(neighbour_bytes, min(figures.foreign_bytes(told), beside_bytes))
        over_cap_bytes = reserved_bytes + told.request_bytes - told.allowed_bytes if told.allowed_bytes else 0
        is_capped = over_cap_bytes > 0
        lacking_bytes = max(told.request_bytes - (told.free_bytes or 0), over_cap_bytes, 0)
    neighbour_bytes -= record.held_bytes
    is_cause = not is_capped and neighbour_bytes >= max(lacking_bytes, _LEAST_NEIGHBOUR_BYTES)
    return LateFailure(
        candidate=record.result.candidate,
        verdict=crash.verdict,
        phase=crash.phase,
        lacking_bytes=lacking_bytes,
        stranded_bytes=stranded_bytes,
        neighbour_bytes=neighbour_bytes if is_cause else 0,
    )


def killed_by_slurm(record: Record, environment: Mapping[str, str]) -> Crash | None:
    """By its accounting, or by its log where a cluster keeps none or enforces --mem by polling."""
    if record.slurm_step is None:
        return None
    ended_at = slurm.ended_out_of_memory(record.slurm_step, environment)
    if ended_at is None and record.log:
        with contextlib.suppress(OSError), open(record.log, "rb") as log:
            status = os.fstat(log.fileno())
            log.seek(max(record.log_bytes, status.st_size - _LOG_BYTES))
            if slurm.tells_of_memory_kill(log.read().decode(errors="replace"), record.slurm_step):
                ended_at = status.st_mtime
    if ended_at is None:
        return None
    message = f"SLURM killed {record.slurm_step} for lack of host memory"
    return Crash(time=min(ended_at, time.time()), status=137, verdict=Verdict.HOST_OOM, message=message)


def size_of(log: str | None) -> int:
    with contextlib.suppress(OSError):
        return Path(log).stat().st_size if log else 0
    return 0
