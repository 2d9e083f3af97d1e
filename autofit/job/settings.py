"""A job's settings, sorted by their usual names into outputs, inputs and what cannot change memory or speed."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from autofit.job.document import Document
from autofit.job.places import KeyPlace, Place
from autofit.job.words import canonical

_OUTPUT = re.compile(
    r"o|out|outdir|output|logdir|save_to|(out|output|save|log|logging|results?|exp|experiment|run|work|project)"
    r"(_\w+)?_(dir|folder|path|file)"
)
# People use these for the model to load and for the one to save alike.
_MAYBE_OUTPUT = re.compile(r"(model|checkpoints?|ckpt)_(dir|folder|path)")
# What the job fills by itself as it runs.
_DERIVED = re.compile(r"cache|tmp|temp_|^(dataset_prepared|tokenized)_path$|^(checkpoints?|ckpt)_(dir|folder)$")
_VOLATILE = re.compile(
    r"(run|exp|experiment|project|job)_name|project|(\w+_)?seed|lr|(\w+_)?learning_rate|min_lr|lr_scheduler\w*|"
    r"warmup\w*|num_warmup_steps|(max|max_train|num_train|num|train|total)_steps|steps|(num_|num_train_|max_)?epochs|"
    r"(auto_)?resume\w*|overwrite_output_dir|report_to|logging_\w+|log_level|disable_tqdm|(save|eval)_steps|"
    r"save_total_limit|(saves|evals)_per_epoch|plot_loss|(hub|wandb|mlflow|swanlab|comet)_\w+|push_to_hub|weight_decay|"
    r"adam_(beta\d|epsilon)|main_process_(ip|port)|master_(addr|port)|rdzv_(id|endpoint)"
)


@dataclass(frozen=True)
class Setting:
    label: str
    value: Any
    place: Place | None = None

    @property
    def name(self) -> str:
        return canonical(re.split(r"[.: ]", self.label)[-1])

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
        return self.is_output or (self.is_volatile and self.name.endswith("_name") and self._is_text)

    @property
    def names_checkpoint(self) -> bool:
        return self.name.startswith("resume") and self._is_text

    @property
    def is_input(self) -> bool:
        """Whether what it names on disk is part of the job."""
        return not self.is_volatile and not _DERIVED.search(self.name)

    @property
    def is_volatile(self) -> bool:
        return bool(_OUTPUT.fullmatch(self.name) or _VOLATILE.fullmatch(self.name))


def in_files(documents: Iterable[Document]) -> Iterator[Setting]:
    for document in documents:
        for keys, mapping in list(document.mappings()):
            for key, value in list(mapping.items()):
                if not isinstance(value, dict) or not isinstance(key, str):
                    path = (*keys, str(key))
                    yield Setting(f"{document.path.name}: {'.'.join(path)}", value, KeyPlace(document, path))
