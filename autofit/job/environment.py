"""The job's environment variables, and where its program is."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Mapping

_CARRIED = re.compile(
    r"ACCELERATE_|FSDP_|PYTORCH_(CUDA_)?ALLOC_CONF$|(OMP|MKL)_NUM_THREADS$|PYTHONPATH$|USE_HUB_KERNELS$|"
    r"FORCE_TORCHRUN$|NPROC_PER_NODE$|OPTIM_TORCH$|DISABLE_VERSION_CHECK$|ALLOW_EXTRA_ARGS$"  # LLaMA-Factory's
)


def is_carried(name: str) -> bool:
    """Whether a variable is part of the job, and so belongs in run.sh."""
    return bool(_CARRIED.match(name))


def locate(program: str, environment: Mapping[str, str], own_first: bool) -> str | None:
    """autofit's own environment need not be activated, and it is where `autofit launch` finds accelerate."""
    own, path = os.path.dirname(sys.executable), environment.get("PATH", os.defpath)
    found = shutil.which(program, path=os.pathsep.join([own, path] if own_first else [path, own]))
    return found and os.path.abspath(found)
