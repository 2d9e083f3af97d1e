"""The Python environment that the job runs in, which need not be autofit's own."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

# Those that can change memory or speed.
WATCHED = (
    "torch",
    "transformers",
    "accelerate",
    "deepspeed",
    "peft",
    "trl",
    "bitsandbytes",
    "flash-attn",
    "liger-kernel",
    "triton",
    "datasets",
    "xformers",
)
_CARRIED = re.compile(
    r"ACCELERATE_|FSDP_|PYTORCH_(CUDA_)?ALLOC_CONF$|(OMP|MKL)_NUM_THREADS$|PYTHONPATH$|USE_HUB_KERNELS$"
)


def is_carried(name: str) -> bool:
    """Whether a variable is part of the job, and so belongs in run.sh."""
    return bool(_CARRIED.match(name))


def locate(program: str, environment: Mapping[str, str], own_first: bool) -> str | None:
    """autofit's own environment need not be activated, and it is where `autofit launch` finds accelerate."""
    own, path = os.path.dirname(sys.executable), environment.get("PATH", os.defpath)
    found = shutil.which(program, path=os.pathsep.join([own, path] if own_first else [path, own]))
    return found and os.path.abspath(found)


def _interpreter(program: str) -> str | None:
    if Path(program).name.startswith("python"):
        return program
    with contextlib.suppress(OSError), open(program, "rb") as file:
        first = file.readline(4096).decode(errors="replace")
        if first.startswith("#!/") and os.path.isfile(first[2:].strip()) and "python" in first:
            return first[2:].strip()
    return shutil.which("python", path=os.path.dirname(program))  # a shim, or a path that is too long for "#!"


def packages(program: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Versions, from the names of metadata folders: importlib.metadata is slow, and sees only this interpreter."""
    folders, interpreter = sys.path, _interpreter(program)
    if interpreter and os.path.dirname(interpreter) != os.path.dirname(sys.executable):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            query = [interpreter, "-c", "import sys; print(*sys.path, sep='\\n')"]
            folders = subprocess.run(
                query, env=environment, capture_output=True, text=True, timeout=60
            ).stdout.splitlines()
    found: dict[str, str] = {}
    for folder in folders:
        with contextlib.suppress(OSError):
            for entry in os.listdir(folder or "."):
                if match := re.fullmatch(r"(\w+)-([^-]+).*\.(dist|egg)-info", entry):
                    found.setdefault(match[1].lower().replace("_", "-"), match[2])
    return {name: found[name] for name in WATCHED if name in found}


def at_least(version: str | None, *wanted: int) -> bool:
    return tuple(map(int, re.findall(r"\d+", version or "")[: len(wanted)])) >= wanted
