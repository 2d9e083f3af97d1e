"""Sorts a job's settings and variables by name: outputs, inputs, and what cannot change memory or speed."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from autofit.config.argv import canonical
from autofit.config.document import Document
from autofit.config.refs import NOWHERE, KeyRef, SettingRef
from autofit.secrets.names import is_secret_name

_OUTPUT = re.compile(
    r"o|out|outdir|output|logdir|save_to|(out|output|save|log|logging|results?|exp|experiment|run|work|project)"
    r"(_\w+)?_(dir|folder|path|file)"
)
# People use these for the model to load and for the one to save alike.
_MAYBE_OUTPUT = re.compile(r"(model|checkpoints?|ckpt)_(dir|folder|path)")
# What the job fills by itself as it runs.
_DERIVED = re.compile(r"cache|tmp|temp_|^(dataset_prepared|tokenized)_path$|^(checkpoints?|ckpt)_(dir|folder)$")
# They shape the updates, and neither memory nor speed.
_OF_UPDATES = re.compile(
    r"(\w+_)?seed|(\w+_)?lr|(\w+_)?learning_rate|lr_(scheduler|schedule|decay|warmup)\w*|warmup\w*|num_warmup_steps|"
    r"(max|max_train|num_train|num|train|total)_(steps|iters)|steps|(num_|num_train_|max_|n_)?epochs|weight_decay|"
    r"adam_(beta\d|epsilon)"
)
_INTERVAL = r"(log|logging|print|report|save|saving|eval|validate|validation|ckpt|checkpoint(ing)?)"
_BOOKKEEPING = re.compile(
    r"(run|exp|experiment|project|job|trial|save|log)_(name|id|tags?|group|notes?)|project|tags?|notes?|"
    r"comment|description|(auto_)?resume\w*|overwrite_output_dir|report_to|logging_\w+|log_level|disable_tqdm|"
    rf"{_INTERVAL}(_model|_ckpt|_checkpoint)?_(every|interval|freq|frequency|period|steps|iters)\w*|"
    r"save_total_limit|(saves|evals)_per_epoch|(hf_)?(cache|tmp|temp|tensorboard|tb)_dir|"
    r"plot_loss|(hub|wandb|mlflow|swanlab|comet)_\w+|push_to_hub|main_process_ip|master_addr|(\w+_)?port|host(name)?|"
    r"rdzv_(id|endpoint)|dist_url"
)
# A bare `name` is the run's at the top or in one of these sections. In `model` or `dataset` it is not.
_RUN_NAME = re.compile(r"(--|.*: )?((run|exp|experiment|job|wandb|logg(ing|er)|tracking)\.)?name")
_MODEL = re.compile(
    r"(pretrained_|base_)?model(_name|_id|_type|_size)?(_or_path)?|model_path|arch|architecture|backbone|init_from"
)
_CARRIED_VARIABLE = re.compile(
    r"ACCELERATE_|FSDP_|PARALLELISM_CONFIG_|"
    r"PYTORCH_(CUDA_)?ALLOC_CONF$|(OMP|MKL)_NUM_THREADS$|PYTHONPATH$|USE_HUB_KERNELS$|"
    r"FORCE_TORCHRUN$|NPROC_PER_NODE$|OPTIM_TORCH$|DISABLE_VERSION_CHECK$|ALLOW_EXTRA_ARGS$"  # LLaMA-Factory's
)
# Of the allocation, the login, the terminal and the trackers.
_VARIABLE_OF_THE_PLACE = re.compile(
    r"(SLURMD?|SRUN|SBATCH|PMIX?|OMPI|MV2|PBS|LSB|TORCHELASTIC|PET|MASTER|SSH|XDG|LC|TMUX|VSCODE|DBUS|CONDA|KUBERNETES|"
    r"WANDB|MLFLOW|COMET|NEPTUNE|CLEARML|SWANLAB|TRACKIO|AUTOFIT|APPTAINER|SINGULARITY|JUPYTER|JPY|PYTEST)_.*|"
    r"((LOCAL|NODE|GROUP|ROLE|CROSS|MACHINE)_)?(RANK|WORLD_SIZE)|\w+_(VISIBLE_DEVICES|DEVICE_ORDINAL|IFNAME|PROXY|proxy)|"
    r"JOB_?ID|(NO_|FORCE_|CLI|LS_)COLORS?|(COLOR)?TERM|TERM_\w+|"
    r"HOST(NAME)?|(LOG|USER)NAME|USER|HOME|(OLD)?PWD|PATH|SHELL|SHLVL|_|LANG(UAGE)?|COLUMNS|LINES|DISPLAY|STY|TMUX|"
    r"TMP(DIR)?|TEMP|VIRTUAL_ENV.*|PS1|ENVIRONMENT|PYTHON(UNBUFFERED|DONTWRITEBYTECODE)"
)
# Libraries read these to learn where a user keeps things, how the network is reached, and how much to print.
_VARIABLE_OF_THE_USER = re.compile(
    r"(HF|HUGGINGFACE|TRANSFORMERS|TORCH\w*|TRITON|CUDA|CUTLASS|ROCM|MODELSCOPE)_\w*(HOME|CACHE|DIR|PATH|ENDPOINT)|"
    r"(LD_)?LIBRARY_PATH|CPATH|MPLCONFIGDIR|PYTHONUSERBASE|\w+_(OFFLINE|VERBOSITY|LOG_?LEVEL|CA_BUNDLE)|"
    r"(HF_HUB|HF_XET|SSL)_\w+|\w*(TELEMETRY|DO_NOT_TRACK|PROGRESS_BARS?)|NCCL_DEBUG\w*|CI|TZ|EDITOR|PAGER"
)


@dataclass(frozen=True)
class Setting:
    """One value that a job's command or files set."""

    label: str
    value: Any
    ref: SettingRef = NOWHERE

    @property
    def name(self) -> str:
        return canonical(re.split(r"[.: ]", self.label)[-1])

    @property
    def place(self) -> str:
        return without_file_name(self.label)

    @property
    def _is_text(self) -> bool:
        return isinstance(self.value, str) and bool(self.value)

    @property
    def is_output(self) -> bool:
        return bool(_OUTPUT.fullmatch(self.name)) and self._is_text

    @property
    def is_output_folder(self) -> bool:
        """Beyond doubt, so that it can be refused if it cannot be written."""
        return self.name == "output_dir" and self._is_text

    @property
    def may_be_output(self) -> bool:
        return self.is_output or (bool(_MAYBE_OUTPUT.fullmatch(self.name)) and self._is_text)

    @property
    def names_run(self) -> bool:
        return self.is_output or (self.is_volatile and self.name.endswith("name") and self._is_text)

    @property
    def names_checkpoint(self) -> bool:
        return (self.name.startswith("resume") or self.name == "ckpt_path") and self._is_text

    @property
    def is_input(self) -> bool:
        """Whether what it names on disk is part of the job."""
        return not self.is_volatile and not self.is_derived

    @property
    def is_derived(self) -> bool:
        return bool(_DERIVED.search(self.name))

    @property
    def names_model(self) -> bool:
        return self._is_text and (bool(_MODEL.fullmatch(self.name)) or self.label.endswith("model.name"))

    @property
    def clipping(self) -> float | None:
        with contextlib.suppress(TypeError, ValueError):
            return float(self.value) if self.name == "max_grad_norm" else None
        return None

    @property
    def shapes_updates(self) -> bool:
        # As in `accumulation.steps`, where the section says what is counted.
        return bool(_OF_UPDATES.fullmatch(self.name)) and "accum" not in self.label.rpartition(": ")[2]

    @property
    def is_schedule(self) -> bool:
        """A length or a warm-up, which a loop may count in batches."""
        return self.shapes_updates and bool(re.search("steps|iters|epochs|warmup|schedule|lr_decay", self.name))

    @property
    def is_harmless(self) -> bool:
        """Also where it is not known how the loop takes it: in a variable, or in a file that the script opens."""
        return self.is_volatile and not self.is_schedule

    @property
    def is_volatile(self) -> bool:
        is_bookkeeping = _BOOKKEEPING.fullmatch(self.name) or _RUN_NAME.fullmatch(self.label)
        return self.shapes_updates or bool(is_bookkeeping or _OUTPUT.fullmatch(self.name))


def without_file_name(label: str) -> str:
    """The same in a copy of the config that has another name."""
    name, colon, keys = label.partition(": ")
    return f"file: {keys}" if colon else name


def in_files(documents: Iterable[Document]) -> Iterator[Setting]:
    for document in documents:
        for keys, mapping in list(document.mappings()):
            for key, value in list(mapping.items()):
                if not isinstance(value, dict) or not isinstance(key, str):
                    path = (*keys, str(key))
                    yield Setting(f"{document.path.name}: {'.'.join(path)}", value, KeyRef(document, path))


def is_carried(name: str) -> bool:
    """Whether a variable is part of the job, and so belongs in run.sh."""
    return bool(_CARRIED_VARIABLE.match(name))


def is_of_the_place(name: str) -> bool:
    """Whether a variable tells where the job runs, and not what it does."""
    return bool(_VARIABLE_OF_THE_PLACE.fullmatch(name))


def matters(name: str, by_script: bool) -> bool:
    """Whether a change to a variable that the job has read may change its memory or speed."""
    if by_script and name == "SLURM_ARRAY_TASK_ID":  # it picks the task's model or data
        return True
    if not by_script and _VARIABLE_OF_THE_USER.fullmatch(name):
        return False
    is_known = _VARIABLE_OF_THE_PLACE.fullmatch(name) or is_secret_name(name) or Setting(name.lower(), "").is_harmless
    return not is_known and not is_carried(name)  # the fingerprint has those
