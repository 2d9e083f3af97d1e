"""Peaks of memory against the budget, and the cap for a cache that would outgrow it.

torch's allocator gives back its cache when it runs short itself, but not when NCCL, cuBLAS or a module load does. So a
cache that goes over the budget is held under a cap, and the training gets the same cap.
"""

from __future__ import annotations

import math
from dataclasses import replace

from .. import events, facts, ranks
from ..session import Session
from .stepper import Stepper

ROOMY_SHARE = 0.93  # of the budget: tensors that need no more than this leave the allocator room to work in
CONTEXT_GROWTH = 0.005  # of the capacity, for kernels that evaluation and saving will load


class Peak(facts.Record):
    """One reading of memory. The shares are of the budget, on the tightest rank."""

    event: events.Memory  # of this rank
    held_share: float  # with the cache
    needed_share: float  # without

    @property
    def fits(self) -> bool:
        return self.held_share <= 1

    @property
    def is_only_cache(self) -> bool:
        return self.held_share > 1 >= self.needed_share


def agree_on_cap(session: Session) -> tuple[float, bool]:
    """The cap that keeps every rank within its budget, and whether the training can be given it: run.sh has one."""
    own = session.meter.cap_for(1 - session.config.headroom - CONTEXT_GROWTH)
    device = session.meter.describe(ranks.world_size())
    card_bytes = device.card_bytes or 0
    # The largest of a negated number is the smallest of the number.
    lowest, cannot, largest, smallest = ranks.largest(
        session, -own, not device.cap_by_variable, card_bytes, -card_bytes
    )
    return math.floor(-lowest * 10_000) / 10_000, not cannot and largest == -smallest  # rounded as it is written


def hold_cache(stepper: Stepper) -> None:
    """Caps the current setting."""
    setting = stepper.current
    setting.cap, can_be_given = agree_on_cap(stepper.session)
    if can_be_given:
        setting.training_cap = setting.cap
    stepper.switch(setting)


def read(stepper: Stepper, phase: str, projected_bytes: int = 0) -> Peak:
    """The most since the last reading. `projected_bytes` are tensors that the whole job would add."""
    session = stepper.session
    setting = stepper.current
    usage = session.meter.peak(phase, setting.index)
    budget = (usage.capacity_bytes or math.inf) * (1 - session.config.headroom)
    needed = usage.allocated_bytes + usage.context_bytes
    held = usage.held_bytes
    if setting.runs_uncapped:  # what is held then only tells the card's size
        held = needed
    total = needed + projected_bytes
    if projected_bytes and setting.training_cap:  # they must fit under the cap, which lies this far below the budget
        total += int(CONTEXT_GROWTH * (usage.capacity_bytes or 0))
    if setting.cap is not None or total > budget:  # the cache would give way to them
        projected_bytes = max(total - held, 0)
    held_share, setting.needed_share = ranks.largest(session, (held + projected_bytes) / budget, total / budget)
    event = replace(
        usage,
        held_bytes=held,
        projected_bytes=projected_bytes,
        host_bytes=session.heartbeat.peak_host_bytes(),
        cache_held=setting.cap is not None,
        cap=setting.training_cap,
    )
    return Peak(event=event, held_share=held_share, needed_share=setting.needed_share)


def measure(stepper: Stepper, phase: str, projected_bytes: int = 0, is_final: bool = False) -> Peak:
    """Reports the peak since the last reading, unless a cap could mend it."""
    peak = read(stepper, phase, projected_bytes)
    if peak.is_only_cache and not is_final:
        stepper.current.has_overflowed = True
    else:
        stepper.session.emit(peak.event)
    return peak
