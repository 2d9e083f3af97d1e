"""What the runner asks of the probe. It reaches each process as a JSON file, which a variable names."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field

from .facts import Record

FORMAT = 1  # of the config and of the events
CONFIG_VARIABLE = "AUTOFIT_PROBE_PLAN"
WHITEOUT = ".wh."  # before a name in a layer of the Python redirection: the user's file of that name is deleted
ROOM_FILE = "scratch_room"  # in the probe's folder: the bytes that a scratch held in memory may still take


@dataclass(frozen=True)
class SweepPoint:
    """One setting of a sweep: what can change on a loaded model. None leaves it as the job was configured."""

    micro_batch: int | None = None
    checkpointing: bool | None = None
    accumulation: int | None = None  # batches that a rank fetches for an update; the launch may run another number
    every: int = 1  # with checkpointing, one layer in so many has it


class Confinement(Record):
    """Where a trial's writes go. All paths are real ones, and the nearest writable or protected one decides."""

    tier: str = "python"
    home: str = ""  # folder that outlives the trial, for its layers and for prepared data
    kept: list[str] = field(default_factory=list)  # trees of files that earlier trials made
    protected: list[str] = field(default_factory=list)  # the working folder, and what the job's settings name
    writable: list[str] = field(default_factory=list)  # takes real writes; each node works out its own
    node_layer: int = 0  # the layer of the Python redirection for this node's own disks; all nodes share layer 0
    mount_layers: dict[str, int] = field(default_factory=dict)  # which of the two, by mount point

    @property
    def layers(self) -> str:
        """Holds a numbered folder for each layer, with the writes in `upper` and a link `root` to what they cover."""
        return os.path.join(self.home, "layers")

    def shadow(self, layer: int = 0) -> str:
        """A layer of the Python redirection. Each covers /."""
        return os.path.join(self.layers, str(layer), "upper")


class ProbeConfig(Record):
    """What one trial is to measure, and where its files go."""

    records: str  # folder for the record files
    scratch: str  # folder for the trial's saves and temporary files
    scan_cache: str  # file that keeps the sample lengths between trials
    owner_pid: int
    settings: list[SweepPoint] = field(default_factory=lambda: [SweepPoint()])  # lightest first
    outputs: list[str] = field(default_factory=list)  # where the job is known to save
    has_other_tasks: bool = False  # other autofit processes have started some of the ranks
    timed: bool = True
    whole_job: bool = False  # also evaluate and save
    confirms: bool = False  # the result will rest on this launch, so nothing in it is spared
    resumes: str = ""  # a checkpoint's real path: the trial only watches the job go on from it
    checks_loop: bool = False  # begin with the updates that show how the loop trains
    shrinks_check: bool = True  # give those updates shortened samples or batches
    has_caches: bool = False  # an earlier trial has prepared the data
    memory_limit_bytes: int | None = None
    headroom: float = 0.05
    held_before_bytes: dict[str, int] = field(default_factory=dict)  # by card UUID, before the launch
    cutoff: int | None = None
    hurry_after: float | None = None  # epoch time after which optional measurements are dropped
    sandbox: Confinement = field(default_factory=Confinement)

    def save(self, path: str) -> None:
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"format": FORMAT, **asdict(self)}, file, indent=1)

    @classmethod
    def load(cls, path: str) -> ProbeConfig:
        with open(path, encoding="utf-8") as file:
            data = json.load(file)
        if data.pop("format") != FORMAT:
            raise ValueError(f"{path} was written for another version of the probe")
        data["sandbox"] = Confinement(**data["sandbox"])
        data["settings"] = [SweepPoint(**setting) for setting in data["settings"]]
        return cls(**data)
