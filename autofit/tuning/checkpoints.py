"""Checkpoints that the job may resume from, and what they tell of the config that wrote them."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

from autofit.core.candidate import Candidate
from autofit.engines import ENGINES, engine_of, shards_weights

_NAME = re.compile(r"(checkpoint|step|epoch|global_step)[-_]?(\d+)")


def is_one(folder: Path) -> bool:
    return bool(_NAME.fullmatch(folder.name))


def latest_in(folder: Path, of_trainer: bool) -> Path | None:
    names = [name for name in os.listdir(folder) if _NAME.fullmatch(name)] if os.path.isdir(folder) else []
    if of_trainer:  # it writes its state last: a job that ran out of memory while saving has nothing to resume
        names = [name for name in names if (folder / name / "trainer_state.json").exists()]
    return folder / max(names, key=lambda name: int(re.sub(r"\D", "", name))) if names else None


def _micro_batch(checkpoint: Path) -> int | None:
    try:
        return int(json.loads((checkpoint / "trainer_state.json").read_bytes())["train_batch_size"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _sharding(checkpoint: Path) -> str | None:
    """One of its engine's values. ZeRO-1 and ZeRO-2 leave the same names, and so do FSDP's strategies."""
    return next(filter(None, (engine.sharding_in(checkpoint) for engine in ENGINES)), None)


def written_by(checkpoint: Path, given: Candidate, recorded: Candidate | None, update: int) -> Candidate:
    """`recorded` is what autofit last wrote for this output folder, but the checkpoint itself has the last word."""
    size, sharding = _micro_batch(checkpoint), _sharding(checkpoint)

    def agrees(candidate: Candidate) -> bool:
        found = candidate.replace(sharding=sharding or candidate.sharding)
        return engine_of(found) is engine_of(candidate) and shards_weights(found) == shards_weights(candidate)

    known = [candidate for candidate in (recorded, given) if candidate and agrees(candidate)]
    writer = next((c for c in known if size in (None, c.micro_batch)), next(iter(known), None))
    writer = writer or given.replace(sharding=sharding, offload="none")
    size = size or writer.micro_batch
    # A user who has since changed the global batch has chosen a new split.
    size = size if update % size == 0 else given.micro_batch
    return writer.replace(micro_batch=size, accumulation=max(update // size, 1))
