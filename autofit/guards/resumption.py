"""Whether a job that was told to resume goes on with the same training, by how its first update began."""

import math
from dataclasses import dataclass
from enum import Enum

from autofit.core.candidate import Candidate
from autofit.probe.events import Resumed

_SKIPPED_SHARE = 0.5  # of the updates: fp16 overflow skips some, and the optimizer does not count those


class Lapse(Enum):
    IGNORED = "ignored"  # it starts anew, and no other checkpoint would change that
    STATE = "state"  # more than the place in the data would be lost
    DATA = "data"  # all is restored but the place in the data


@dataclass(frozen=True, kw_only=True)
class Saved:
    """What a checkpoint says of itself. Only Trainer's say more than the update."""

    update: int | None = None
    last_update: int | None = None
    epoch: float | None = None  # with the share of its batches that were done
    micro_batch: int | None = None


@dataclass(frozen=True, kw_only=True)
class Finding:
    update: int | None = None
    lapse: Lapse | None = None
    reason: str = ""
    may_follow_split: bool = False  # under the micro-batch that wrote the checkpoint, it might go on
    unchecked: tuple[str, ...] = ()


def check(seen: Resumed, saved: Saved, candidate: Candidate, rate_follows_updates: bool) -> Finding:
    update = next((n for n in (seen.update, seen.optimizer_steps, saved.update) if n is not None), None)

    def lapse(kind: Lapse, reason: str, may_follow_split: bool = False) -> Finding:
        return Finding(update=update, lapse=kind, reason=reason, may_follow_split=may_follow_split)

    if seen.update == 0 or (seen.update is None and not seen.has_opened):
        return lapse(Lapse.IGNORED, "it starts again from the first update")
    if seen.update is not None and saved.update not in (None, seen.update):
        return lapse(Lapse.STATE, f"it starts after update {seen.update}, and not after {saved.update}")
    if seen.is_over:
        return Finding(update=update)
    if seen.micro_batch not in (None, candidate.micro_batch):
        return lapse(Lapse.STATE, f"it takes the micro-batch of {seen.micro_batch} from the checkpoint", True)
    if seen.last_update and saved.last_update not in (None, seen.last_update):
        reason = f"it would end after {seen.last_update} updates, and not after {saved.last_update}"
        return lapse(Lapse.STATE, reason, True)
    if seen.last_update and update and update >= seen.last_update:
        return lapse(Lapse.STATE, "it makes one more update after the last")
    is_behind = bool(update and seen.optimizer_steps is not None and seen.optimizer_steps < update * _SKIPPED_SHARE)
    if is_behind or seen.optimizer_steps == 0 or (seen.has_state and not seen.had_state):
        return lapse(Lapse.STATE, "the optimizer starts without its state")
    if not update:  # as under SGD
        if seen.schedule_steps == 0:
            return lapse(Lapse.STATE, "the learning rate's schedule starts again")
        if seen.counters and not (seen.counters.get("epoch", max(seen.counters.values())) or seen.batch):
            return lapse(Lapse.STATE, f"its loop counts from the start again ({_listed(seen.counters)})")
        return Finding(unchecked=("the update and the place in the data: its optimizer does not count updates",))
    epoch_updates = math.ceil(seen.epoch_batches / candidate.accumulation) if seen.epoch_batches else math.inf
    if seen.schedule_steps == 0 and (rate_follows_updates or update >= epoch_updates):
        return lapse(Lapse.STATE, "the learning rate's schedule starts again")
    if seen.counters and not _counts_on(seen, update, candidate.accumulation):
        return lapse(
            Lapse.STATE, f"its loop counts from the start again ({_listed(seen.counters)} after update {update})"
        )
    if seen.batch is None:
        return Finding(update=update, unchecked=("the place in the data: the script makes its own batches",))
    if saved.epoch is not None and seen.epoch_after is not None:
        elsewhere = _trainer_is_elsewhere(seen, saved, candidate)
        unchecked: tuple[str, ...] = ()
    else:
        elsewhere = _loop_is_elsewhere(seen, update, candidate.accumulation)
        unchecked = ("whether the rest of the epoch is shuffled as it was",) if seen.batch else ()
    if elsewhere:  # a loop that skips nothing does so under any split
        return lapse(Lapse.DATA, elsewhere, seen.batch > 0)
    # Some versions of Trainer and accelerate lose the epoch's number when they skip batches.
    if seen.batch and seen.epoch_after and seen.shuffle_epoch not in (None, epoch := math.ceil(seen.epoch_after) - 1):
        reason = f"it shuffles the rest of epoch {epoch} as epoch {seen.shuffle_epoch}, so some samples would repeat"
        return lapse(Lapse.DATA, reason)
    return Finding(update=update, unchecked=unchecked)


def _listed(counters: dict[str, int]) -> str:
    return ", ".join(f"{name} is {value}" for name, value in list(counters.items())[:3])


def _epoch_lengths(batches: int, accumulation: int) -> set[float]:
    """In updates. A loop makes a short update of an epoch's last batches, drops them, or carries them over."""
    return {math.ceil(batches / accumulation), max(batches // accumulation, 1), batches / accumulation}


def _counts_on(seen: Resumed, update: int, accumulation: int) -> bool:
    """A count may start at 0 or at 1."""
    if "epoch" in seen.counters and seen.epoch_batches:
        epochs = {int(update // length) for length in _epoch_lengths(seen.epoch_batches, accumulation)}
        return any(0 <= seen.counters["epoch"] - epoch <= 1 for epoch in epochs)
    return any(count > 1 for count in seen.counters.values()) or update <= 1


def _loop_is_elsewhere(seen: Resumed, update: int, accumulation: int) -> str | None:
    assert seen.batch is not None
    lengths = _epoch_lengths(seen.epoch_batches, accumulation) if seen.epoch_batches else {math.inf}
    places = sorted({round(update % length * accumulation) for length in lengths})
    if any(0 <= seen.batch - place <= 1 for place in places):  # a loop may fetch one batch ahead
        return None
    return f"it goes on at batch {seen.batch} of the epoch, and not at batch {places[-1]}"


def _trainer_is_elsewhere(seen: Resumed, saved: Saved, candidate: Candidate) -> str | None:
    """The checkpoint has its place as a share of an epoch's batches, which were counted under its own micro-batch."""
    assert seen.batch is not None and seen.epoch_after is not None and saved.epoch is not None and seen.update
    epoch = math.ceil(seen.epoch_after) - 1
    if seen.epoch_batches is None:
        is_there = saved.epoch < 1 and epoch == 0 and seen.batch == seen.update * candidate.accumulation
        return None if is_there else "it does not go on at the same place in the stream"
    scale = candidate.micro_batch / (saved.micro_batch or candidate.micro_batch)
    near = round(seen.epoch_batches * scale)
    lengths = {seen.epoch_batches} if scale == 1 else {max(near - 1, 1), max(near, 1), near + 1}
    if not any(math.isclose(epoch + seen.batch * scale / length, saved.epoch, abs_tol=1e-9) for length in lengths):
        return f"it goes on at epoch {epoch + seen.batch / seen.epoch_batches:.3f}, and not at {saved.epoch:.3f}"
    return None
