"""Checkpoints that the job may resume from, and what they tell of the config that wrote them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from autofit.core.candidate import Candidate
from autofit.core.topology import Topology
from autofit.engines import ENGINES, engine_of, shards_weights
from autofit.store.files import read_json

_NAME = re.compile(r"(checkpoint|step|epoch|global_step)[-_]?(\d+)")


def find(named: Sequence[str], outputs: Sequence[Path], of_trainer: bool) -> Path | None:
    """A setting may name a checkpoint, or the folder that holds them. Without one, a job looks in its output."""
    for name in filter(os.path.exists, named):
        path = Path(os.path.abspath(os.path.expanduser(name)))
        if _NAME.fullmatch(path.name) or path.is_file():
            return path
        return _latest_in(path, of_trainer) or path
    for folder in outputs:
        if latest := _latest_in(folder, of_trainer):
            return latest
    return None


def _latest_in(folder: Path, of_trainer: bool) -> Path | None:
    names = [name for name in os.listdir(folder) if _NAME.fullmatch(name)] if os.path.isdir(folder) else []
    if of_trainer:  # it writes its state last: a job that ran out of memory while saving has nothing to resume
        names = [name for name in names if (folder / name / "trainer_state.json").exists()]
    return folder / max(names, key=lambda name: int(re.sub(r"\D", "", name))) if names else None


def written_by(
    checkpoint: Path, given: Candidate, recorded: Candidate, topology: Topology, global_batch: int
) -> Candidate:
    """`recorded` is what autofit last wrote for this output folder, but the checkpoint itself has the last word."""
    micro_batch = read_json(checkpoint / "trainer_state.json", lambda state: int(state["train_batch_size"]))
    # ZeRO-1 and ZeRO-2 leave the same names, and so do FSDP's strategies, so this is only one of its engine's values.
    shardings = [sharding for engine in ENGINES if (sharding := engine.sharding_in(checkpoint))]

    def agrees(candidate: Candidate) -> bool:
        found = candidate.replace(sharding=shardings[0]) if shardings else candidate
        return engine_of(found) is engine_of(candidate) and shards_weights(found) == shards_weights(candidate)

    known = list(filter(agrees, (recorded, given))) or [given.replace(sharding=shardings[0], offload="none")]
    writer = next((candidate for candidate in known if candidate.micro_batch == micro_batch), known[0])
    micro_batch = micro_batch or writer.micro_batch
    samples_per_rank = topology.under(writer).samples_per_rank(global_batch) or given.samples_per_rank
    if samples_per_rank % micro_batch:  # a user who has since changed the global batch has chosen a new split
        micro_batch = given.micro_batch
    return writer.replace(micro_batch=micro_batch, accumulation=max(samples_per_rank // micro_batch, 1))
