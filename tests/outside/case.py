"""What a case says: a job, the memory that it gets, and what autofit must answer."""

from dataclasses import dataclass, field
from typing import Literal

from tests.outside.sources import Source

TORCHRUN = "torchrun --standalone --nproc-per-node 2"


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    script: Source
    beside: dict[str, Source] = field(default_factory=dict)  # what the script imports, by its path in the project
    written: dict[str, str] = field(default_factory=dict)  # the user's own files: path in the project, and text
    inputs: dict[str, str]  # path in the project: a folder that inputs.py writes
    launcher: str = "python"
    arguments: str
    updates: int  # that the job makes alone
    pins: dict[str, str] = field(default_factory=dict)

    gpus: int = 0  # emulated; none means the CPU
    cudnn: bool = True  # off for a model with batch norm, which the emulator has only in torch's own kernels
    memory_bytes: int  # of each GPU, or the CPU's --memory-limit
    fits: bool = False  # as given
    counts_tensors: bool = True  # on the CPU, to hold the limit against a count that is not autofit's

    status: str = "vetted"
    knobs: dict[str, object] = field(default_factory=dict)  # that the winner must have, besides the pinned ones
    checked: tuple[str, ...] = ()  # that the result must list
    # The rest are regular expressions, but for `split`.
    reason: tuple[str, ...] = ()
    split: Literal["changes", "stays", "either"] = "either"
    split_stays_because: str | None = None
    losses_differ_because: str | None = None  # the note that must be there if they do

    @property
    def script_name(self) -> str:
        return self.script.path.rpartition("/")[2]

    @property
    def command(self) -> str:
        return f"{self.launcher} {self.script_name} {self.arguments}"
