"""The job's environment variables, and where its program is."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Mapping

from autofit.config.settings import Setting
from autofit.secrets.hiding import is_secret_name

_CARRIED = re.compile(
    r"ACCELERATE_|FSDP_|PYTORCH_(CUDA_)?ALLOC_CONF$|(OMP|MKL)_NUM_THREADS$|PYTHONPATH$|USE_HUB_KERNELS$|"
    r"FORCE_TORCHRUN$|NPROC_PER_NODE$|OPTIM_TORCH$|DISABLE_VERSION_CHECK$|ALLOW_EXTRA_ARGS$"  # LLaMA-Factory's
)
# Of the allocation, the login, the terminal and the trackers.
_OF_THE_PLACE = re.compile(
    r"(SLURMD?|SRUN|SBATCH|PMIX?|OMPI|MV2|PBS|LSB|TORCHELASTIC|PET|MASTER|SSH|XDG|LC|TMUX|VSCODE|DBUS|CONDA|KUBERNETES|"
    r"WANDB|MLFLOW|COMET|NEPTUNE|CLEARML|SWANLAB|TRACKIO|AUTOFIT|APPTAINER|SINGULARITY|JUPYTER|JPY|PYTEST)_.*|"
    r"((LOCAL|NODE|GROUP|ROLE|CROSS|MACHINE)_)?(RANK|WORLD_SIZE)|\w+_(VISIBLE_DEVICES|DEVICE_ORDINAL|IFNAME|PROXY|proxy)|"
    r"JOB_?ID|(NO_|FORCE_|CLI|LS_)COLORS?|(COLOR)?TERM|TERM_\w+|"
    r"HOST(NAME)?|(LOG|USER)NAME|USER|HOME|(OLD)?PWD|PATH|SHELL|SHLVL|_|LANG(UAGE)?|COLUMNS|LINES|DISPLAY|STY|TMUX|"
    r"TMP(DIR)?|TEMP|VIRTUAL_ENV.*|PS1|ENVIRONMENT|PYTHON(UNBUFFERED|DONTWRITEBYTECODE)"
)


def is_carried(name: str) -> bool:
    """Whether a variable is part of the job, and so belongs in run.sh."""
    return bool(_CARRIED.match(name))


def matters(name: str, by_script: bool) -> bool:
    """Whether a change to a variable that the job has read may change its memory or speed."""
    if by_script and name == "SLURM_ARRAY_TASK_ID":  # it picks the task's model or data
        return True
    is_known = _OF_THE_PLACE.fullmatch(name) or is_secret_name(name) or Setting(name.lower(), "").is_harmless
    return not is_known and not is_carried(name)  # the fingerprint has those


def locate(program: str, environment: Mapping[str, str], own_first: bool) -> str | None:
    """autofit's own environment need not be activated, and it is where `autofit launch` finds accelerate."""
    folders = [environment.get("PATH", os.defpath), os.path.dirname(sys.executable)]
    if own_first:
        folders.reverse()
    found = shutil.which(program, path=os.pathsep.join(folders))
    return os.path.abspath(found) if found else None
