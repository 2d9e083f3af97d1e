"""How each kind of failure is spelled."""

from __future__ import annotations

import re
from dataclasses import dataclass

from autofit.core.trial import Verdict

_DEVICE = (
    r"(CUDA|HIP) out of memory|CUDA error: out of memory|CUBLAS_STATUS_ALLOC_FAILED|CUDNN_STATUS_ALLOC_FAILED|"
    r"Triton Error \[CUDA\]: out of memory|Error out of memory at line \d+|Cuda failure 2? ?'out of memory'|"
    r"Failed to CUDA calloc|NVML_SUCCESS == r INTERNAL ASSERT FAILED|\bOutOfMemoryError\b|cudaErrorMemoryAllocation"
)
_HOST = (
    r"DefaultCPUAllocator: (can't allocate memory|not enough memory)|\bMemoryError\b|Cannot allocate memory|"
    r"oom[-_]kill event|exceeded memory limit|: Out Of Memory|std::bad_alloc"
)
# In order: a message can match several.
_SPELLINGS = (
    (Verdict.HANG, re.compile(r"Tried to allocate more than 1EB")),  # a garbled size from a collective out of step
    (Verdict.HOST_OOM, re.compile(r"(?s:pin_memory\b|pin memory thread).*CUDA error: out of memory", re.S)),
    (Verdict.DEVICE_OOM, re.compile(_DEVICE)),
    (Verdict.HOST_OOM, re.compile(_HOST)),
    (Verdict.DISK_FULL, re.compile(r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing")),
    (Verdict.HANG, re.compile(r"Watchdog caught collective operation timeout|Timed out waiting \d+ms for")),
)
_KILLED = re.compile(r"exitcode\s*: -9\b|Signal 9 \(SIGKILL\)|return code = -9|died with <Signals\.SIGKILL")
# What launchers and the other ranks say after any failure.
_AFTERMATH = re.compile(
    r"ChildFailedError|CalledProcessError|SignalException|Connection (closed|reset) by peer|ncclRemoteError"
)
_ERROR_LINE = re.compile(r"\b\w*(Error|Exception)\b: |: error: |Segmentation fault|Fatal Python error|Signal \d+")
_DECORATION = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|^(\[rank\d+\]: ?)+", re.M)


@dataclass(frozen=True)
class Failure:
    verdict: Verdict
    reason: str  # one line
    detail: str = ""


def failed_rank(log: str) -> int | None:
    """The one that torchrun's closing summary blames."""
    blamed = re.search(r"Root Cause .*?\brank\s*: (\d+)", log, re.S)
    return int(blamed[1]) if blamed else None


def is_aftermath(error: str) -> bool:
    return bool(_AFTERMATH.search(error))


def from_exception(error: str, traceback: str) -> Failure:
    """The whole chain counts: libraries wrap an out-of-memory error in their own."""
    # Source lines are indented, and may mention any error without it having happened.
    said = "\n".join(line for line in traceback.splitlines() if not line.startswith("    ")) or error
    verdict = next((verdict for verdict, spelling in _SPELLINGS if spelling.search(said)), Verdict.CRASHED)
    first_line = error.strip().partition("\n")[0]
    return Failure(verdict, re.sub(r"(Tried to allocate [^ ]+ \w+)\..*", r"\1", first_line)[:300], traceback)


def from_log(text: str, status: int | None, oom_killed: bool | None) -> Failure:
    """`oom_killed` is what the kernel's counter says, or None where there is none to read."""
    lines = [line for line in re.split(r"[\r\n]+", _DECORATION.sub("", text)) if line.strip()]
    tail = "\n".join(lines[-30:])
    for line in lines:
        for verdict, spelling in _SPELLINGS:
            if spelling.search(line) and not line.startswith("    "):
                return Failure(verdict, line.strip()[:300], tail)
    if oom_killed:
        return Failure(Verdict.HOST_OOM, "the kernel killed a process for lack of host memory", tail)
    if status in (-9, 137) or _KILLED.search(text):
        if oom_killed is None:
            return Failure(Verdict.HOST_OOM, "a rank was killed by SIGKILL, probably for lack of host memory", tail)
        return Failure(Verdict.CRASHED, "a rank was killed by SIGKILL, and not by the kernel for memory", tail)
    errors = [index for index, line in enumerate(lines) if _ERROR_LINE.search(line) and not is_aftermath(line)]
    if errors:
        return Failure(Verdict.CRASHED, lines[errors[0]].strip()[:300], "\n".join(lines[: errors[0] + 1][-30:]))
    # The launcher's own traceback follows the last thing that the script said.
    end = next((index for index, line in enumerate(lines) if line.startswith("Traceback (")), len(lines))
    said = f": {lines[end - 1].strip()[:200]}" if end else ""
    return Failure(Verdict.CRASHED, f"it ended with status {status}{said}", "\n".join(lines[:end][-30:]))
