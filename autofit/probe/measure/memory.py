"""Peaks of memory against the budget, and the cap for a cache that would outgrow it.

torch's allocator gives back its cache when it runs short itself, but not when NCCL, cuBLAS or a module load does. So a
cache that goes over the budget is held under a cap, and the training gets the same cap.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from .. import events, ranks
from ..session import Session
from .meters import Usage

ROOMY_SHARE = 0.93  # of the budget: tensors that need no more than this leave the allocator room to work in
CONTEXT_GROWTH = 0.005  # of the capacity, for kernels that evaluation and saving will load


@dataclass(frozen=True, kw_only=True)
class Peak:
    """One reading of memory. The shares are of the budget, on the tightest rank."""

    phase: str
    usage: Usage
    projected_bytes: int
    held_share: float  # with the cache
    needed_share: float  # without

    @property
    def fits(self) -> bool:
        return self.held_share <= 1

    @property
    def is_only_cache(self) -> bool:
        return self.held_share > 1 >= self.needed_share

    @property
    def is_roomy(self) -> bool:
        return self.needed_share <= ROOMY_SHARE


class Memory:
    """Reads and reports the peaks, and keeps each setting's cap."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._meter = session.meter
        self._setting = 0
        self._caps: dict[int, float] = {}  # by setting, as a share of the card
        self._can_cap = True  # the training, and not only the trial
        self._is_left_to_fill = False
        self.needed_shares: dict[int, float] = {}  # by setting
        self.has_overflowed = False  # the cache alone went over the budget, after the worst step had fitted

    @property
    def cap(self) -> float | None:
        """That the training would get."""
        return self._caps.get(self._setting) if self._can_cap else None

    def switch(self, setting: int) -> None:
        self._setting = setting
        self._meter.hold_cache(None if self._is_left_to_fill else self._caps.get(setting))

    def hold_cache(self) -> None:
        """One cap for all ranks, since run.sh has only one."""
        session = self._session
        own = self._meter.cap_for(1 - session.config.headroom - CONTEXT_GROWTH)
        device = self._meter.describe(ranks.world_size())
        card_bytes = device.card_bytes or 0
        # The largest of a negated number is the smallest of the number.
        lowest, cannot, largest, smallest = ranks.largest(
            session, -own, not device.cap_by_variable, card_bytes, -card_bytes
        )
        self._caps[self._setting] = math.floor(-lowest * 10_000) / 10_000  # as it is written
        self._can_cap = not cannot and largest == -smallest
        self.switch(self._setting)

    def release_unless_training_is_capped(self) -> bool:
        """Whether the cap is gone. The rest of the job must then pass with the card as full as it will be."""
        if self._setting in self._caps and not self._can_cap and not self._is_left_to_fill:
            self._is_left_to_fill = True
            self.switch(self._setting)
            return True
        return False

    def read(self, phase: str, projected_bytes: int = 0) -> Peak:
        """The most since the last reading. `projected_bytes` are tensors that the whole job would add."""
        usage = self._meter.peak()
        budget = (usage.capacity_bytes or math.inf) * (1 - self._session.config.headroom)
        needed = usage.allocated_bytes + usage.context_bytes
        if self._is_left_to_fill:  # what is held then only tells the card's size
            usage = replace(usage, held_bytes=needed)
        total = needed + projected_bytes
        if projected_bytes and self.cap:  # they must fit under the cap, which lies this far below the budget
            total += int(CONTEXT_GROWTH * (usage.capacity_bytes or 0))
        if self._setting in self._caps or total > budget:  # the cache would give way to them
            projected_bytes = max(total - usage.held_bytes, 0)
        held, needs = ranks.largest(self._session, (usage.held_bytes + projected_bytes) / budget, total / budget)
        self.needed_shares[self._setting] = needs
        return Peak(phase=phase, usage=usage, projected_bytes=projected_bytes, held_share=held, needed_share=needs)

    def report(self, peak: Peak) -> None:
        event = events.Memory(
            setting=self._setting,
            phase=peak.phase,
            cache_held=self._setting in self._caps,
            cap=self.cap,
            projected_bytes=peak.projected_bytes,
            host_bytes=self._session.heartbeat.peak_host_bytes(),
            **vars(peak.usage),
        )
        self._session.emit(event)

    def measure(self, phase: str, projected_bytes: int = 0, is_final: bool = False) -> float:
        """Reports the peak since the last reading, unless a cap could mend it. Gives its share of the budget."""
        peak = self.read(phase, projected_bytes)
        if peak.is_only_cache and not is_final:
            self.has_overflowed = True
        else:
            self.report(peak)
        return peak.held_share
